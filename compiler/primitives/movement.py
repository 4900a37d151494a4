"""Primitives that only move elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

from compiler.primitives.base import Gather, Partials, Primitive, Tensor, TensorType
from compiler.primitives.elementwise import Coordinate
from compiler.sizes import Shape, Size, most_elements, with_axis

if TYPE_CHECKING:
    from compiler.tir.cursor import Cursor, Readable
    from compiler.tir.vector import Vec

_MOST_PIECES = 32  # that one kernel joins: it tries each piece for each element


@dataclass(frozen=True)
class Reshape(Primitive):
    """Another view of the same memory."""

    shape: Shape

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (replace(operands[0], shape=self.shape),)

    def gradient(self, adjoint: Tensor, results: Sequence[Tensor], *operands: Tensor) -> Partials:
        return (reshape(adjoint, operands[0].shape),)


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    return x if x.shape == tuple(shape) else Reshape(tuple(shape))(x)


@dataclass(frozen=True)
class Transpose(Gather):
    axes: tuple[int, ...]

    fused_operands: ClassVar[int] = 0

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (replace(operands[0], shape=tuple(operands[0].shape[axis] for axis in self.axes)),)

    def gradient(self, adjoint: Tensor, results: Sequence[Tensor], *operands: Tensor) -> Partials:
        return (transpose(adjoint, [self.axes.index(axis) for axis in range(len(self.axes))]),)

    def element(self, at: Cursor, *operands: Readable) -> tuple[Vec, ...]:
        (x,) = operands
        position = (*at.position, 0)
        source = [position[self.axes.index(axis)] for axis in range(len(self.axes))]
        return (x.along(self.axes[-1], source, at.lanes),)


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    moved = [axis for axis in axes if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, [x.shape[axis] for axis in axes])
    return Transpose(tuple(axes))(x)


@dataclass(frozen=True)
class Slice(Gather):
    axis: int
    start: Size
    size: Size

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (replace(operands[0], shape=with_axis(operands[0].shape, self.axis, self.size)),)

    def gradient(self, adjoint: Tensor, results: Sequence[Tensor], *operands: Tensor) -> Partials:
        return (Place(self.axis, (self.start,), operands[0].shape[self.axis])(adjoint),)

    def element(self, at: Cursor, *operands: Readable) -> tuple[Vec, ...]:
        return (operands[0].at(*at.moved(self.axis, at.size(self.start))),)


@dataclass(frozen=True)
class Place(Gather):
    """Lays its operands along an axis at the given starts, with zeros elsewhere."""

    axis: int
    starts: tuple[Size, ...]
    size: Size

    fused_operands: ClassVar[int] = 8

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (replace(operands[0], shape=with_axis(operands[0].shape, self.axis, self.size)),)

    def gradient(self, adjoint: Tensor, results: Sequence[Tensor], *operands: Tensor) -> Partials:
        pieces = zip(self.starts, operands, strict=True)
        return [Slice(self.axis, start, x.shape[self.axis])(adjoint) for start, x in pieces]

    def element(self, at: Cursor, *operands: Readable) -> tuple[Vec, ...]:
        placed = at.variable(0, operands[0].dtype)
        for start, x in zip(self.starts, operands, strict=True):
            position, lanes = at.moved(self.axis, 0 - at.size(start))
            extent = x.extents[self.axis]
            if self.axis < len(position):
                for _ in at.within([position[self.axis]], [extent]):
                    placed.set(x.at(position, lanes))
                continue
            for _ in at.within([lanes.start + lanes.width - 1], [extent + lanes.width - 1]):
                lanes = lanes.only((lanes.columns >= 0) & (lanes.columns < at.number(extent)))
                placed.add(lanes.filled(x.at(position, lanes), 0))
        return (placed.current,)


def concatenate(pieces: Sequence[Tensor], axis: int) -> Tensor:
    if len(pieces) > _MOST_PIECES:
        firsts = range(0, len(pieces), _MOST_PIECES)
        return concatenate([concatenate(pieces[n : n + _MOST_PIECES], axis) for n in firsts], axis)
    starts: list[Size] = [0]
    for piece in pieces:
        starts.append(starts[-1] + piece.shape[axis])
    return Place(axis, tuple(starts[:-1]), starts[-1])(*pieces)


@dataclass(frozen=True)
class TakeRows(Gather):
    """table[indices]. The runtime has checked every index."""

    fused_operands: ClassVar[int] = 0

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        table, indices = operands
        return (TensorType((*indices.shape, table.columns)),)

    def gradient(self, adjoint: Tensor, results: Sequence[Tensor], *operands: Tensor) -> Partials:
        table, indices = operands
        return (AddRows(table.shape[0])(adjoint, indices),)

    def element(self, at: Cursor, *operands: Readable) -> tuple[Vec, ...]:
        table, indices = operands
        return (table.at([indices.flat(at.row).expr], at.lanes),)


@dataclass(frozen=True)
class AddRows(Primitive):
    """A table of zeros to which each row is added at its index."""

    count: Size

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType((self.count, operands[0].columns)),)


def take_for_each(table: Tensor, batch: Size, start: Size, count: Size, step: int = 1) -> Tensor:
    """Of a table [rows, ...], the rows that each sample's own sizes select: [batch, count, ...]."""
    rows, rest = table.shape[0], table.shape[1:]
    indices = table.beside(Coordinate((batch, count), start=start, step=step))
    taken = TakeRows()(reshape(table, [rows, most_elements(rest)]), indices)
    return reshape(taken, [batch, count, *rest])


def crop(x: Tensor, axis: int, start: Size, size: Size) -> Tensor:
    return x if size == x.shape[axis] else Slice(axis, start, size)(x)


def pad(x: Tensor, axis: int, size: Size) -> Tensor:
    """With zeros at the end."""
    return x if size == x.shape[axis] else Place(axis, (0,), size)(x)


def take_every(x: Tensor, axis: int, start: Size, count: Size, step: int) -> Tensor:
    """The axis is cut into runs of `step`, and each gives the element at one place."""
    if step == 1 or count == 1:
        return crop(x, axis, start, count)
    if not isinstance(start, int):
        x, start = crop(x, axis, start, x.shape[axis] - start), 0  # type: ignore[operator]
    before, runs, after = x.shape[:axis], (x.shape[axis] + step - 1) // step, x.shape[axis + 1 :]
    cut = reshape(pad(x, axis, runs * step), [*before, runs, step, *after])
    if after:
        taken = crop(crop(cut, axis, start // step, count), axis + 1, start % step, 1)
    else:
        by_place = transpose(cut, [*range(axis), axis + 1, axis])
        taken = crop(crop(by_place, axis, start % step, 1), axis + 1, start // step, count)
    return reshape(taken, [*before, count, *after])
