"""Learned tables of vectors."""

from dataclasses import dataclass

from compiler.layers.arguments import Count, Name
from compiler.layers.base import Layer
from compiler.layers.parameters import Normal, Parameter
from compiler.layers.site import Arranged, Site
from compiler.primitives.elementwise import add
from compiler.primitives.movement import Slice, TakeRows, take_for_each
from compiler.primitives.panels import TakePanelRows
from compiler.sizes import Shape, is_ragged, largest


@dataclass(frozen=True)
class Embedding(Layer):
    name = "embedding"
    count: Count
    width: Count
    weight: Name = None

    def borrowed(self) -> dict[str, str]:
        return {} if self.weight is None else {"weight": self.weight}

    def takes_indices(self, source: int) -> bool:
        return True

    def infer(self, *sources: Shape) -> Shape:
        return (*sources[0], self.width)

    def parameters(self, *sources: Shape) -> dict[str, Parameter]:
        return {"weight": Parameter((self.count, self.width), Normal())}

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        indices = sources[0].row_major().tensor
        table, panels = site.storage.stored(site.node.parameters["weight"])
        if panels and not panels.is_transposed:
            return Arranged.plain(TakePanelRows(panels)(table, indices))
        return Arranged.plain(TakeRows()(site.parameter("weight"), indices))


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
