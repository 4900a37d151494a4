"""What a primitive is given to define one vector of its result."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from compiler.sizes import Shape, Size, with_axis
from compiler.tir import builder
from compiler.tir.builder import Index, both, unravel, when
from compiler.tir.memory import Lanes, Variable
from compiler.tir.summation import Sum
from compiler.tir.vector import Vec, shuffle


class Sizes(Protocol):
    """Gives their values in the current call."""

    def size(self, size: Size) -> Index: ...

    def count(self, shape: Shape) -> Index: ...


class Readable(Protocol):
    """An operand that can be read anywhere."""

    shape: Shape
    dtype: str

    @property
    def extents(self) -> list[Index]: ...

    def row_at(self, position: Sequence[Index]) -> Index: ...

    def row(self, row: Index, lanes: Lanes) -> Vec: ...

    def at(self, position: Sequence[Index], lanes: Lanes) -> Vec: ...

    def flat(self, index: Index) -> Vec:
        """One element of an operand that is in memory."""

    def along(self, axis: int, position: Sequence[Index], lanes: Lanes) -> Vec:
        """Of an operand that is in memory, with the lanes running along any axis."""


class Cursor:
    """A place in a tensor of some shape, and the means for a primitive to define its element.

    Sizes that differ between samples are those of the sample that it is in.
    """

    grid = staticmethod(builder.grid)
    blocks = staticmethod(builder.blocks)
    ravel = staticmethod(builder.ravel)
    divide = staticmethod(builder.divide)
    number = staticmethod(Vec.index)
    constant = staticmethod(Vec.constant)

    def __init__(self, frame: Sizes, shape: Shape, row: Index, lanes: Lanes) -> None:
        self.frame, self.shape, self.row, self.lanes = frame, shape or (1,), row, lanes

    def size(self, size: Size) -> Index:
        return self.frame.size(size)

    def count(self, shape: Shape) -> Index:
        return self.frame.count(shape)

    @property
    def position(self) -> list[Index]:
        """On each axis but the last."""
        return unravel(self.row, [self.size(size) for size in self.shape[:-1]])

    def moved(self, axis: int, distance: Index) -> tuple[Sequence[Index], Lanes]:
        position = self.position
        if axis == len(position):
            return position, self.lanes + distance
        return with_axis(position, axis, position[axis] + distance), self.lanes

    def lane_by_lane(self, element: Callable[[Index], Vec]) -> Vec:
        """`element` is given each column. Lanes past the last are given that again."""
        last, width = self.size(self.shape[-1]) - 1, self.lanes.width
        columns = (builder.let(builder.minimum(self.lanes.start + n, last)) for n in range(width))
        return shuffle([element(column).shared() for column in columns], range(width))

    def variable(self, initial: float, dtype: str = "float32") -> Variable:
        return Variable(Vec.constant(initial, dtype, self.lanes.width))

    def sum(self, most_terms: int) -> Sum:
        return Sum(most_terms, self.lanes.width, "variable")

    @staticmethod
    def within(indices: Sequence[Index], extents: Sequence[Index]) -> Iterator[None]:
        pairs = zip(indices, extents, strict=True)
        return when(both(*(both(index >= 0, index < extent) for index, extent in pairs)))
