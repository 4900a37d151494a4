"""Products of two activations. Those with weights are convolutions, in contraction.py."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from compiler.primitives.base import Partials, Primitive, Tensor, TensorType
from compiler.sizes import Shape, Size, most_elements


class ProductSizes(NamedTuple):
    batch: Shape
    rows: Size
    terms: Size
    columns: Size


@dataclass(frozen=True)
class BatchedProduct(Primitive):
    """left [*batch, M, K] and right [*batch, K, N] give [*batch, M, N].

    An operand that it transposes has its last two axes the other way round. Nothing broadcasts.
    """

    transposes_left: bool
    transposes_right: bool

    takes_epilogue: ClassVar[bool] = True

    def sizes(self, left: Shape, right: Shape) -> ProductSizes:
        rows, terms = reversed(left[-2:]) if self.transposes_left else left[-2:]
        right_terms, columns = reversed(right[-2:]) if self.transposes_right else right[-2:]
        assert (left[:-2], terms) == (right[:-2], right_terms), f"{self} of {left} and {right}"
        return ProductSizes(left[:-2], rows, terms, columns)

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        batch, rows, _, columns = self.sizes(operands[0].shape, operands[1].shape)
        return (TensorType((*batch, rows, columns)),)

    def gradient(self, adjoint: Tensor, results: Sequence[Tensor], *operands: Tensor) -> Partials:
        left, right = operands
        return (
            BatchedProduct(self.transposes_right, True)(right, adjoint)
            if self.transposes_left
            else BatchedProduct(False, not self.transposes_right)(adjoint, right),
            BatchedProduct(True, self.transposes_left)(adjoint, left)
            if self.transposes_right
            else BatchedProduct(not self.transposes_left, False)(left, adjoint),
        )

    def flops(self, *operands: TensorType) -> int:
        batch, *matrix = self.sizes(operands[0].shape, operands[1].shape)
        return 2 * most_elements((*batch, *matrix))
