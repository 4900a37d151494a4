"""What a kernel reads when it works on a band of lines, or on a tile of channels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING, ClassVar

from compiler.primitives.base import Gather, TensorType
from compiler.primitives.contraction import Filter
from compiler.primitives.widening import widen_terms
from compiler.sizes import Size, largest, with_axis

if TYPE_CHECKING:
    from compiler.tir.builder import Index
    from compiler.tir.cursor import Cursor, Readable
    from compiler.tir.vector import Vec


def _rows_in_line(at: Cursor) -> int:
    return prod(map(largest, at.shape[2:-1]))


@dataclass(frozen=True)
class TakeLines(Gather):
    """x [1, height, ...] to [1, count, ...]. Unlike `Slice`, it needs no division by `count`."""

    first: Size
    count: Size

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (replace(operands[0], shape=with_axis(operands[0].shape, 1, self.count)),)

    def element(self, at: Cursor, *operands: Readable) -> tuple[Vec, ...]:
        return (operands[0].row(at.row + at.size(self.first) * _rows_in_line(at), at.lanes),)


@dataclass(frozen=True)
class PadLines(Gather):
    """x [1, count, ...] is an image's lines from `first` on. Those outside it are never read."""

    first: Size
    height: int
    filler: float

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return operands

    def element(self, at: Cursor, *operands: Readable) -> tuple[Vec, ...]:
        padded, rows = at.variable(self.filler), _rows_in_line(at)
        for _ in at.within([at.row + at.size(self.first) * rows], [self.height * rows]):
            padded.set(operands[0].row(at.row, at.lanes))
        return (padded.current,)


@dataclass(frozen=True)
class TakeFilter(Gather):
    """Weights `whole.type` to the float32 weights of some of its inputs and outputs."""

    whole: Filter
    taken: Filter
    first_input: Size
    first_output: Size

    fused_operands: ClassVar[int] = 0

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (self.taken.type,)

    def element(self, at: Cursor, *operands: Readable) -> tuple[Vec, ...]:
        (stored,), (panel, term), whole, taken = operands, at.position, self.whole, self.taken
        tap, input = at.divide(term, taken.inputs) if taken.taps > 1 else (0, term)
        term = tap * whole.inputs + input + at.size(self.first_input)
        if (taken.panel, self.first_output) == (whole.panel, 0):
            return (*widen_terms(whole.words, lambda n: stored.at([panel, n], at.lanes), term),)

        def weight(column: Index) -> Vec:
            output = at.size(self.first_output) + panel * taken.panel + column
            # The last panel's spare columns repeat others, and their sums are never stored.
            own_panel, own_column = at.divide(at.divide(output, whole.outputs)[1], whole.panel)

            def load(word: Index) -> Vec:
                return stored.flat(at.ravel([own_panel, word, own_column], stored.extents))

            return widen_terms(whole.words, load, term)[0]

        return (at.lane_by_lane(weight),)
