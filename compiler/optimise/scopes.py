"""Loops around runs of kernels, and the parts of tensors that each turn works on.

A scope gives values to a few lengths, which its kernels take at run time as they do the batch
size. So a loop's code does not grow with its turns.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from compiler.optimise.graph import COPY, Op, Part, Value
from compiler.primitives.base import Primitive, TensorType
from compiler.sizes import Length, Shape, Size, largest


@dataclass(frozen=True, eq=False)
class Loop:
    counter: Length  # from 0
    turns: Size
    holds: tuple[Value, ...] = ()  # what its turns write in part, or hand on to one another


@dataclass(frozen=True)
class Span:
    """The lines from `start` up to `stop` that lie within `height`. With none, nothing runs."""

    first: Length
    count: Length
    start: Size
    stop: Size
    height: int

    @property
    def lines(self) -> Size:
        return self.count.size if self.count.limit > 1 else 1


Scope: TypeAlias = Loop | Span


def part_of(value: Value) -> Part:
    return value.part or Part(pitch=largest(value.type.columns))


def view(value: Value, shape: Shape, part: Part | None) -> Value:
    return Value(TensorType(shape, value.type.dtype), None, value.stored_as, value.root, part)


def write_to(result: Value, place: Value) -> Value:
    """Have a new op's result lie where a view does."""
    assert result.type == place.type
    result.stored_as, result.viewed, result.part = place.stored_as, place.root, place.part
    return result


class Rewrite:
    """Collects the ops of a kernel that stands for another."""

    def __init__(self) -> None:
        self.ops: list[Op] = []

    def add(self, like: Op, primitive: Primitive, operands: Sequence[Value]) -> Op:
        self.ops.append(Op(primitive, operands, like.layer, like.phase))
        return self.ops[-1]

    def through_prologue(self, like: Op, value: Value) -> Value:
        """An anchor may read its operands in place, but only `Point` can find a scattered one."""
        return self.add(like, COPY, [value]).results[0] if value.is_scattered else value
