"""An embedding's gradient row by row: its indices are sorted, so that equal ones lie together."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from compiler.primitives.base import Primitive, TensorType
from compiler.sizes import Size


@dataclass(frozen=True)
class SortByDigit(Primitive):
    """One pass of a radix sort: indices [...], and the last pass's order if any, give an order.

    An order has the indices' shape, and lists their flat places. The sort is stable.
    """

    shift: int
    bits: int

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(operands[0].shape, "int32"),)


@dataclass(frozen=True)
class AddSortedRows(Primitive):
    """The sum of one or more `AddRows`, each given as rows [..., D], indices [...] and their order.

    Its kernel makes one row of the table at a time, and so can leave out those that change nothing.
    """

    count: Size

    takes_epilogue: ClassVar[bool] = True

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType((self.count, operands[0].columns)),)

    def flops(self, *operands: TensorType) -> int:
        return sum(rows.elements for rows in operands[::3])
