"""Learned tables of vectors."""

from dataclasses import dataclass
from typing import Annotated

from compiler.layers.arguments import Count, Name, Refusal, any_integer
from compiler.layers.base import Layer
from compiler.layers.parameters import Normal, Parameter
from compiler.layers.site import Arranged, Site, side_by_side
from compiler.primitives.base import Tensor
from compiler.primitives.elementwise import Formula, add
from compiler.primitives.movement import Slice, TakeRows, reshape, take_for_each
from compiler.primitives.panels import TakePanelRows
from compiler.scalar.expression import Scalar, constant, where
from compiler.scalar.functions import detach
from compiler.sizes import Shape, is_ragged, largest


@Formula
def _hold_padding(row: Scalar, index: Scalar, *, padding: int) -> Scalar:
    return where(index.equals(constant(padding, "int32")), detach(row), row)


@dataclass(frozen=True)
class Embedding(Layer):
    name = "embedding"
    count: Count
    width: Count
    weight: Name = None
    padding_idx: Annotated[int | None, any_integer] = None

    def __post_init__(self) -> None:
        if self.padding_idx is not None and not -self.count <= self.padding_idx < self.count:
            message = f"`padding_idx` is {self.padding_idx}, but there are {self.count} rows"
            raise Refusal(message, argument="padding_idx")

    @property
    def padding_row(self) -> int | None:
        """It starts as zeros, and looking it up gives it no gradient."""
        return None if self.padding_idx is None else self.padding_idx % self.count

    def borrowed(self) -> dict[str, str]:
        return {} if self.weight is None else {"weight": self.weight}

    def takes_indices(self, source: int) -> bool:
        return True

    def infer(self, *sources: Shape) -> Shape:
        return (*sources[0], self.width)

    def parameters(self, *sources: Shape) -> dict[str, Parameter]:
        return {"weight": Parameter((self.count, self.width), Normal(), zero_row=self.padding_row)}

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        indices = sources[0].row_major().tensor
        table = site.node.parameters["weight"]
        parts = table.parts if table.split and table.split.axis == 1 else (table,)
        rows = side_by_side([_look_up(site, part, indices) for part in parts])
        if self.padding_row is not None and rows.needs_gradient:
            by_row = reshape(indices, (*indices.shape, 1))
            rows = _hold_padding(rows, by_row, padding=self.padding_row)
        return Arranged.plain(rows)


def _look_up(site: Site, table: Parameter, indices: Tensor) -> Tensor:
    stored, panels = site.storage.stored(table)
    if panels and not panels.is_transposed:
        return TakePanelRows(panels)(stored, indices)
    return TakeRows()(site.storage.plain(table), indices)


class PositionEmbedding(Layer):
    """A sequence shorter than the longest uses the table's first rows."""

    name = "position_embedding"

    def infer(self, *sources: Shape) -> Shape:
        (source,) = sources
        self.require_axes(source, "T, C")
        self.fixed(source, 1)
        return source

    def parameters(self, *sources: Shape) -> dict[str, Parameter]:
        return {"weight": Parameter(tuple(map(largest, sources[0])), Normal())}

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        x, table = sources[0].row_major(), site.parameter("weight")
        if is_ragged(x.shape[0]):
            table = take_for_each(table, site.batch, 0, x.shape[0])
        elif x.shape != table.shape:
            table = Slice(0, 0, x.shape[0])(table)
        return x.holding(add(x.tensor, table))
