"""A wide head's scores, pooled as they are made, so that [rows, classes] is never stored.

A cross-entropy does not change if classes other than the label are merged by their log-sum-exp.
So each row's scores are pooled into a few groups: the label alone, and then the other classes in
each *part*, which is a range that one thread can take.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Generic, NamedTuple

from compiler.primitives.base import Gather, Operand, Partials, Primitive, Tensor, TensorType
from compiler.primitives.contraction import Filter
from compiler.primitives.elementwise import Formula, multiply
from compiler.primitives.movement import crop, reshape
from compiler.primitives.panels import Panels, TakePanelRows
from compiler.primitives.reduction import sum_to
from compiler.scalar.expression import Scalar, where

if TYPE_CHECKING:
    from compiler.tir.cursor import Cursor, Readable
    from compiler.tir.vector import Vec


class HeadOperands(NamedTuple, Generic[Operand]):
    labels: Operand  # [rows...]. A row whose label is negative is left out
    inputs: Sequence[Operand]  # [rows..., inputs], for each filter
    weights: Sequence[Operand]  # `filter.type`, for each
    bias: Operand | None  # [classes]

    @property
    def flat(self) -> list[Operand]:
        return [self.labels, *self.inputs, *self.weights, *([self.bias] if self.bias else [])]


@dataclass(frozen=True)
class Head:
    """Its scores are a sum of products, as of a dense layer and its adapter, and perhaps a bias."""

    filters: tuple[Filter, ...]
    most_parts: int

    @property
    def classes(self) -> int:
        return self.filters[0].outputs

    @property
    def granule(self) -> int:
        """The fewest classes that are whole panels of every filter."""
        return math.lcm(*(filter.panel for filter in self.filters))

    @property
    def part(self) -> int:
        """The classes in each but the last."""
        return -(-self.classes // (self.granule * self.most_parts)) * self.granule

    @property
    def parts(self) -> int:
        return -(-self.classes // self.part)

    def operands(self, flat: Sequence[Operand]) -> HeadOperands[Operand]:
        (labels, *rest), count = flat, len(self.filters)
        bias = next(iter(rest[2 * count :]), None)
        return HeadOperands(labels, rest[:count], rest[count : 2 * count], bias)

    def flops(self, labels: TensorType, filters: Sequence[Filter]) -> int:
        return 2 * labels.elements * self.classes * sum(filter.inputs for filter in filters)

    def __str__(self) -> str:
        return f"{' + '.join(map(str, self.filters))}, parts={self.parts}"


@Formula
def class_or_first(label: Scalar) -> Scalar:
    """For looking up a row of a table, even where the label is left out."""
    return where(label < 0, 0, label)


@Formula
def _add_product(total: Scalar, left: Scalar, right: Scalar) -> Scalar:
    return left * right + total


@dataclass(frozen=True)
class PoolScores(Primitive):
    """`HeadOperands` give these, which are all zeros for a row that is left out:

    - pooled [rows..., 1 + parts]: the log-sum-exp of each group's scores, less its peak;
    - peaks [rows..., 1 + parts]: the label's score, and each part's highest. They count as
      constants, and are kept apart since a huge one would swallow the rest;
    - best [rows..., parts]: the first class that has each part's highest score;
    - for each filter, means [rows..., parts, inputs]: the slopes of those log-sum-exps. They are
      the classes' weights, averaged by their softmax, as in attention whose keys are its values.
    """

    head: Head

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        rows, parts = operands[0].shape, self.head.parts
        means = (TensorType((*rows, parts, filter.inputs)) for filter in self.head.filters)
        by_group = TensorType((*rows, 1 + parts))
        return by_group, by_group, TensorType((*rows, parts), "int32"), *means

    def gradient(self, adjoint: Tensor, results: Sequence[Tensor], *operands: Tensor) -> Partials:
        head, (pooled, peaks, _, *means) = self.head, results
        labels, inputs, weights, bias = head.operands(operands)
        rows = labels.shape
        of_label = crop(adjoint, len(rows), 0, 1)
        of_parts = reshape(crop(adjoint, len(rows), 1, head.parts), [*rows, head.parts, 1])
        for_inputs = []
        for filter, x, own, mean in zip(head.filters, inputs, weights, means, strict=True):
            mixed = reshape(sum_to(multiply(of_parts, mean), (*rows, 1, filter.inputs)), x.shape)
            label_row = TakePanelRows(Panels(filter))(own, class_or_first(labels))
            for_inputs.append(_add_product(mixed, of_label, label_row))
        # These come last, so that the weights' updates can ride on them. Each costs a pass.
        passes = [
            PoolScoresBack(head, number).results(adjoint, pooled, peaks, *operands)
            for number in range(len(weights))
        ]
        needed = (one for one, own in zip(passes, weights, strict=True) if own.needs_gradient)
        for_bias = [next(needed, passes[0])[1]] if bias else []
        return None, *for_inputs, *(one[0] for one in passes), *for_bias

    def flops(self, *operands: TensorType) -> int:
        """With the means, which only training needs."""
        return 2 * self.head.flops(operands[0], self.head.filters)


@dataclass(frozen=True)
class PoolScoresBack(Primitive):
    """The adjoint of pooled, pooled, peaks and `HeadOperands` give two gradients: `filter.shape`
    for one filter's weights, and [classes] for the bias. It computes the scores again.
    """

    head: Head
    number: int  # of the filter

    takes_epilogue: ClassVar[bool] = True

    @property
    def filter(self) -> Filter:
        return self.head.filters[self.number]

    def read_in_place(self, operands: Sequence[Operand]) -> Sequence[Operand]:
        return [self.head.operands(operands[3:]).weights[self.number]]

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return TensorType(self.filter.shape), TensorType((self.head.classes,))

    def flops(self, *operands: TensorType) -> int:
        return self.head.flops(operands[3], [*self.head.filters, self.filter])


@dataclass(frozen=True)
class BestClass(Gather):
    """Peaks and best, as `PoolScores` gives them, to [rows..., 1]: the first of the best."""

    fused_operands: ClassVar[int] = 0

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType((*operands[0].shape[:-1], 1), "int32"),)

    def element(self, at: Cursor, *operands: Readable) -> tuple[Vec, ...]:
        peaks, classes = operands
        parts = at.size(classes.shape[-1])
        highest, best = at.variable(-math.inf), at.variable(0, "int32")
        for (part,) in at.grid([parts]):
            peak = peaks.flat(at.row * (1 + parts) + 1 + part)
            own = classes.flat(at.row * parts + part)
            best.set((peak > highest.current).select(own, best.current))
            highest.set(highest.current.at_least(peak))
        return (best.current,)
