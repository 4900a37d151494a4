"""Between PyTorch's layout of a weight and the panels that products read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from compiler.primitives.base import Gather, Partials, Tensor, TensorType
from compiler.primitives.contraction import Filter
from compiler.primitives.movement import AddRows, crop, pad, reshape, transpose
from compiler.primitives.widening import widen_terms
from compiler.sizes import Shape

if TYPE_CHECKING:
    from compiler.tir.builder import Index
    from compiler.tir.cursor import Cursor, Readable
    from compiler.tir.vector import Vec


@dataclass(frozen=True)
class Panels:
    filter: Filter
    is_transposed: bool = False  # the weight is [inputs, outputs], not [outputs, inputs, taps...]

    def __str__(self) -> str:
        return str(self.filter)


def pack(weight: Tensor, panels: Panels) -> Tensor:
    filter = panels.filter
    if panels.is_transposed:
        padded = pad(weight, 1, filter.panels * filter.panel)
        cut = reshape(padded, [filter.inputs, filter.panels, filter.panel])
        return transpose(cut, [1, 0, 2])
    grouped = reshape(weight, [filter.groups, filter.outputs, filter.inputs * filter.taps])
    padded = pad(grouped, 1, filter.panels * filter.panel)
    cut = reshape(padded, [filter.shape[0], filter.panel, filter.inputs, filter.taps])
    return reshape(transpose(cut, [0, 3, 2, 1]), filter.shape)


def unpack(packed: Tensor, panels: Panels, shape: Shape) -> Tensor:
    filter, padded = panels.filter, panels.filter.panels * panels.filter.panel
    if panels.is_transposed:
        joined = reshape(transpose(packed, [1, 0, 2]), [filter.inputs, padded])
    else:
        cut = reshape(packed, [filter.shape[0], filter.taps, filter.inputs, filter.panel])
        rows = transpose(cut, [0, 3, 2, 1])
        joined = reshape(rows, [filter.groups, padded, filter.inputs * filter.taps])
    return reshape(crop(joined, 1, 0, filter.outputs), shape)


@dataclass(frozen=True)
class TakePanelRows(Gather):
    """(a table [outputs, inputs] in panels, indices [...]) to [..., inputs], as `TakeRows`."""

    panels: Panels

    fused_operands: ClassVar[int] = 0

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType((*operands[1].shape, self.panels.filter.inputs)),)

    def gradient(self, adjoint: Tensor, results: Sequence[Tensor], *operands: Tensor) -> Partials:
        return (pack(AddRows(self.panels.filter.outputs)(adjoint, operands[1]), self.panels),)

    def element(self, at: Cursor, *operands: Readable) -> tuple[Vec, ...]:
        table, indices = operands
        filter = self.panels.filter
        panel, column = at.divide(indices.flat(at.row).expr, filter.panel)
        if filter.storage == "f32":
            return (table.along(1, [panel, 0, column], at.lanes),)

        def weight(input: Index) -> Vec:
            def load(word: Index) -> Vec:
                return table.flat(at.ravel([panel, word, column], table.extents))

            return widen_terms(filter.words, load, input)[0]

        return (at.lane_by_lane(weight),)


@dataclass(frozen=True)
class Widen(Gather):
    """Words `filter.type` to float32 `filter.shape`."""

    filter: Filter

    fused_operands: ClassVar[int] = 0

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(self.filter.shape),)

    def element(self, at: Cursor, *operands: Readable) -> tuple[Vec, ...]:
        (stored,), (panel, term) = operands, at.position
        return (*widen_terms(self.filter.words, lambda n: stored.at([panel, n], at.lanes), term),)


def widen(stored: Tensor, filter: Filter) -> Tensor:
    """For a use that cannot read the words itself."""
    return stored if filter.storage == "f32" else Widen(filter)(stored)
