"""Sums and their kin. Those along rows or columns ride in whichever kernel makes their operand."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, ClassVar

from compiler.primitives.base import Gather, Partials, Primitive, Tensor, TensorType, padded_to
from compiler.primitives.elementwise import Formula, broadcast_to, count_between, divide, multiply
from compiler.primitives.movement import Reshape, reshape
from compiler.scalar import functions
from compiler.scalar.expression import Scalar, where
from compiler.sizes import Shape, is_ragged, largest

if TYPE_CHECKING:
    from compiler.tir.builder import Index
    from compiler.tir.cursor import Cursor, Readable
    from compiler.tir.vector import Vec

_LONGEST_BY_LINES = 256  # additions in a row, beyond which float32 would lose too much
_RUN = 16


@dataclass(frozen=True)
class _Summing(Primitive):
    def gradient(self, adjoint: Tensor, results: Sequence[Tensor], *operands: Tensor) -> Partials:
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
    identity = -math.inf

    def combine(self, left: Vec, right: Vec) -> Vec:
        return left.at_least(right)


@dataclass(frozen=True)
class RowMaxOrNan(RowMax):
    """`RowMax` may pass over a NaN, which is quicker, and harmless where the row is read again."""

    def combine(self, left: Vec, right: Vec) -> Vec:
        left, right = left.shared(), right.shared()
        return ((left < right) | right.is_nan()).select(right, left)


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
    """Each column's mean and biased variance. The gradient of `batch_norm` accounts for both."""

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

    def element(self, at: Cursor, *operands: Readable) -> tuple[Vec, ...]:
        (x,) = operands
        before, after = at.position[: self.first], at.position[self.last :]
        *lines, line_length = map(largest, x.shape[self.first : self.last])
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

    def _long_sum(self, at: Cursor, x: Readable, start: Sequence[Index]) -> Vec:
        """Short runs are summed in float32, so that a slow float64 unit has little to do."""
        shape = x.shape
        first_row, stride = x.row_at(start), at.count(shape[self.last : -1])
        total = at.variable(0, "float64")
        for first, count in at.blocks(0, at.count(shape[self.first : self.last]), _RUN):
            run = at.variable(0)
            for (term,) in at.grid([count]):
                run.add(x.row(first_row + (first + term) * stride, at.lanes))
            total.add(run.current.astype("float64"))
        return total.current.astype("float32")


@dataclass(frozen=True)
class AxisMax(Gather):
    """The greatest over the axes from `first` up to `last`, as `AxisSum` has them."""

    first: int
    last: int

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return AxisSum(self.first, self.last).infer(*operands)

    def flops(self, *operands: TensorType) -> int:
        return operands[0].elements

    def element(self, at: Cursor, *operands: Readable) -> tuple[Vec, ...]:
        (x,) = operands
        before, after = at.position[: self.first], at.position[self.last :]
        peak = at.variable(-math.inf)
        for place in at.grid(x.extents[self.first : self.last]):
            term = x.at((*before, *place, *after), at.lanes)
            peak.set(RowMaxOrNan().combine(peak.current, term))
        return (peak.current,)


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """Sum over the axes that `shape` would broadcast along."""
    kept = padded_to(shape, len(x.shape))
    if x.shape != kept and all(size == 1 for size in kept[:-1]):
        return reshape(ColumnSum()(x) if kept[-1] == x.shape[-1] else Total()(x), shape)
    return _reduce_to(x, shape, AxisSum, RowSum())


def mean_to(x: Tensor, shape: Shape) -> Tensor:
    return divide(sum_to(x, shape), count_between(x, shape))


def _reduce_to(
    x: Tensor, shape: Shape, over_axes: type[AxisSum | AxisMax], over_rows: RowReduction
) -> Tensor:
    kept = padded_to(shape, len(x.shape))
    if is_ragged(*x.shape) and kept[0] == 1:  # samples line up only once each is reduced
        x = _reduce_to(x, (x.shape[0], *kept[1:]), over_axes, over_rows)
    for is_reduced, run in groupby(range(len(kept) - 1), lambda axis: kept[axis] == 1):
        axes = list(run)
        if is_reduced and any(x.shape[axis] != 1 for axis in axes):
            x = over_axes(axes[0], axes[-1] + 1)(x)
    return reshape(x if kept == x.shape else over_rows(x), shape)


@Formula
def _is_peak(x: Scalar, peak: Scalar) -> Scalar:
    return where(x.equals(peak), 1, 0)


@Formula
def _standing_for(value: Scalar, differentiated: Scalar) -> Scalar:
    return value


_standing_for.gradient(lambda adjoint, result, value, differentiated: (None, adjoint))


def max_to(x: Tensor, shape: Shape) -> Tensor:
    """Its gradient is that of the mean of the greatest elements, so ties share it evenly."""
    x = Reshape(x.shape)(x)  # a view is in memory, so both readers see the same bits
    peak = _reduce_to(x, shape, AxisMax, RowMaxOrNan())
    is_peak = _is_peak(x, peak)
    share = divide(sum_to(multiply(x, is_peak), shape), sum_to(is_peak, shape))
    return _standing_for(peak, share)


@Formula
def _shift(peak: Scalar) -> Scalar:
    return where(abs(peak) < math.inf, functions.detach(peak), 0)


@Formula
def exp_below(x: Scalar, peak: Scalar) -> Scalar:
    return functions.bounded_exp(x - peak)


@Formula
def _log_above(total: Scalar, peak: Scalar) -> Scalar:
    return functions.log(total) + functions.detach(peak)


def log_sum_exp_to(x: Tensor, shape: Shape) -> Tensor:
    peak = _reduce_to(x, shape, AxisMax, RowMax())
    return _log_above(sum_to(exp_below(x, _shift(peak)), shape), peak)
