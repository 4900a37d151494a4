"""Sums and their kin. Those along rows or columns ride in whichever kernel makes their operand."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, ClassVar

from compiler.primitives.base import Gather, Partials, Primitive, Tensor, TensorType, padded_to
from compiler.primitives.movement import reshape
from compiler.sizes import Shape, largest

if TYPE_CHECKING:
    from compiler.kernels.point import Cursor, Operand
    from compiler.tir.builder import Index
    from compiler.tir.vector import Vec

_LONGEST_BY_LINES = 256  # additions in a row, beyond which float32 would lose too much
_RUN = 16


@dataclass(frozen=True)
class _Summing(Primitive):
    def gradient(self, adjoint: Tensor, results: Sequence[Tensor], *operands: Tensor) -> Partials:
        from compiler.primitives.elementwise import broadcast_to  # which sums in its own gradient

        return (broadcast_to(adjoint, operands[0].shape),)

    def flops(self, *operands: TensorType) -> int:
        return operands[0].elements


@dataclass(frozen=True)
class RowReduction(Primitive):
    """One number for each row."""

    identity: ClassVar[float]

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType((*operands[0].shape[:-1], 1)),)

    def combine(self, left: Vec, right: Vec) -> Vec:
        return left + right


@dataclass(frozen=True)
class RowSum(_Summing, RowReduction):
    identity = 0.0


@dataclass(frozen=True)
class RowMax(RowReduction):
    """Has no gradient: it serves as a shift that cancels."""

    identity = -math.inf

    def combine(self, left: Vec, right: Vec) -> Vec:
        return left.at_least(right)


@dataclass(frozen=True)
class ColumnReduction(Primitive):
    """Takes in every row, so its results are ready only once its kernel has finished."""


@dataclass(frozen=True)
class ColumnSum(_Summing, ColumnReduction):
    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(operands[0].shape[-1:]),)


@dataclass(frozen=True)
class Total(_Summing, ColumnReduction):
    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(()),)


@dataclass(frozen=True)
class Moments(ColumnReduction):
    """Each column's mean and biased variance. Has no gradient: `batch_norm` accounts for both."""

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(operands[0].shape[-1:]),) * 2


@dataclass(frozen=True)
class AxisSum(_Summing, Gather):
    """Sums over the axes from `first` up to `last`, short of the columns, leaving them size 1."""

    first: int
    last: int

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        shape = operands[0].shape
        ones = (1,) * (self.last - self.first)
        return (TensorType(shape[: self.first] + ones + shape[self.last :]),)

    def element(self, at: Cursor, *operands: Operand) -> tuple[Vec, ...]:
        (x,) = operands
        before, after = at.position[: self.first], at.position[self.last :]
        *lines, line_length = map(largest, x.value.shape[self.first : self.last])
        if math.prod(lines) + line_length > _LONGEST_BY_LINES:
            return (self._long_sum(at, x, (*before, *[0] * (len(lines) + 1), *after)),)
        total = at.variable(0)
        # Summing each line apart keeps rounding errors small over large images.
        for outer in at.grid(x.extents[self.first : self.last - 1]):
            line = at.variable(0)
            for inner in at.grid([x.extents[self.last - 1]]):
                line.add(x.at((*before, *outer, *inner, *after), at.lanes))
            total.add(line.current)
        return (total.current,)

    def _long_sum(self, at: Cursor, x: Operand, start: Sequence[Index]) -> Vec:
        """Short runs are summed in float32, so that a slow float64 unit has little to do."""
        shape = x.value.shape
        first_row, stride = at.ravel(start, x.extents[:-1]), at.count(shape[self.last : -1])
        total = at.variable(0, "float64")
        for first, count in at.blocks(0, at.count(shape[self.first : self.last]), _RUN):
            run = at.variable(0)
            for (term,) in at.grid([count]):
                run.add(x.row(first_row + (first + term) * stride, at.lanes))
            total.add(run.current.astype("float64"))
        return total.current.astype("float32")


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """Sum over the axes that `shape` would broadcast along."""
    kept = padded_to(shape, len(x.shape))
    if x.shape == kept:
        return reshape(x, shape)
    if all(size == 1 for size in kept[:-1]):
        return reshape(ColumnSum()(x) if kept[-1] == x.shape[-1] else Total()(x), shape)
    for is_summed, run in groupby(range(len(kept) - 1), lambda axis: kept[axis] == 1):
        axes = list(run)
        if is_summed and any(x.shape[axis] != 1 for axis in axes):
            x = AxisSum(axes[0], axes[-1] + 1)(x)
    return reshape(x if kept[-1] == x.shape[-1] else RowSum()(x), shape)
