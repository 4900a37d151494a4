"""Attention and recurrence for a few more positions of one sample, going on from a cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from compiler.primitives.attention import Attention, Columns
from compiler.primitives.base import TensorType
from compiler.primitives.recurrence import Recur
from compiler.sizes import Size, largest


@dataclass(frozen=True)
class AttendCached(Attention):
    """Takes the new positions' q, k and v, then all keys and all values, each [1, S, kv_heads * D].

    Gives [1, T, heads * D], and both caches with k and v in their rows from `position` on.
    """

    position: Size = 0  # of the first query

    caches: ClassVar[int] = 2

    @property
    def new_columns(self) -> tuple[Columns, Columns]:
        """Of k and v."""
        return super().columns[1:]

    @property
    def columns(self) -> tuple[Columns, Columns, Columns]:
        return Columns(0), Columns(self.tensors), Columns(self.tensors + 1)

    @property
    def first_query(self) -> Size:
        return self.position

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        mixed = TensorType((*operands[0].shape[:2], self.heads * self.head_size))
        return mixed, *operands[-self.caches :]

    def flops(self, *operands: TensorType) -> int:
        keys = largest(operands[-1].shape[1])
        return 4 * self.infer(*operands)[0].elements * min(keys, self.window or keys)


@dataclass(frozen=True)
class RecurCached(Recur):
    """Also takes and gives the hidden state and the carry, [2, H]. At position 0 both are zeros."""

    position: Size

    caches: ClassVar[int] = 1

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return *super().infer(*operands), operands[-1]
