"""The arithmetic of a kernel at one place: a row, and one vector of columns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from compiler.kernels.frame import Frame
from compiler.optimise.graph import Value
from compiler.optimise.kernel import Kernel
from compiler.primitives.base import Gather, Leaf, padded_to, with_axis
from compiler.primitives.elementwise import Elementwise
from compiler.sizes import Shape, Size
from compiler.tir import builder
from compiler.tir.builder import Index, both, ravel, unravel, when
from compiler.tir.memory import Lanes, Variable
from compiler.tir.summation import Sum
from compiler.tir.vector import Vec, shuffle


class Cursor:
    """A place in a tensor of some shape, and the means for a primitive to define its element."""

    grid = staticmethod(builder.grid)
    blocks = staticmethod(builder.blocks)
    ravel = staticmethod(builder.ravel)
    divide = staticmethod(builder.divide)
    number = staticmethod(Vec.index)
    constant = staticmethod(Vec.constant)

    def __init__(self, frame: Frame, shape: Shape, row: Index, lanes: Lanes) -> None:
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

    def variable(self, initial: float, dtype: str = "float32") -> Variable:
        return Variable(Vec.constant(initial, dtype, self.lanes.width))

    def sum(self, most_terms: int) -> Sum:
        return Sum(most_terms, self.lanes.width, "variable")

    @staticmethod
    def within(indices: Sequence[Index], extents: Sequence[Index]) -> Iterator[None]:
        pairs = zip(indices, extents, strict=True)
        return when(both(*(both(index >= 0, index < extent) for index, extent in pairs)))


class Point(Cursor):
    """Gives any of the kernel's values at this place, computing or loading each once."""

    def __init__(
        self,
        frame: Frame,
        shape: Shape,
        row: Index,
        lanes: Lanes,
        known: Mapping[Value, Vec] | None = None,
    ) -> None:
        super().__init__(frame, shape, row, lanes)
        self.known = dict(known or {})

    def __getitem__(self, value: Value) -> Vec:
        if value not in self.known:
            self._compute(value)
        return self.known[value]

    def store(self, values: Sequence[Value]) -> None:
        # A result may overwrite an operand of another, so compute all before storing any.
        for value, vector in [(value, self[value]) for value in values]:
            (self.frame.pointer(value) + self._row_offset(value)).store(vector, self.lanes)

    def _compute(self, value: Value) -> None:
        op = value.op
        if not op or value not in self.frame.kernel.computed:
            pointer = self.frame.pointer(value) + self._row_offset(value)
            is_spread = value.type.columns == 1 and value.shape != self.shape
            self.known[value] = pointer.load() if is_spread else pointer.load(self.lanes)
            return
        match op.primitive:
            case Elementwise():
                results = [
                    self.frame.rounded(op.primitive.compute(*map(self.__getitem__, op.operands)))
                ]
            case Leaf():
                results = [op.primitive.element(self)]
            case Gather():
                operands = (Operand(self.frame, operand) for operand in op.operands)
                results = list(op.primitive.element(self, *operands))
            case _:
                raise AssertionError(f"the kernel's loops must supply {op.primitive.name}")
        self.known |= {
            value: result.shared() for value, result in zip(op.results, results, strict=True)
        }

    def _row_offset(self, value: Value) -> Index:
        """Where this row starts in a tensor that may be broadcast along any axes."""
        *own, columns = padded_to(value.shape, len(self.shape))
        if all(size == 1 for size in own):
            return 0
        axes = (axis for axis, size in enumerate(self.shape[:-1]) if size != 1)
        runs = [
            (is_own, self.count(tuple(self.shape[axis] for axis in run)))
            for is_own, run in groupby(axes, lambda axis: own[axis] != 1)
        ]
        row: Index = 0
        for (is_own, extent), place in zip(
            runs, unravel(self.row, [e for _, e in runs]), strict=True
        ):
            row = row * extent + place if is_own else row
        return row * self.size(columns)


class Operand:
    """An operand of a heavy primitive, readable anywhere, with its prologue applied."""

    def __init__(self, frame: Frame, value: Value) -> None:
        self.frame, self.value = frame, value
        self.extents = [frame.size(size) for size in value.shape]

    def row(self, row: Index, lanes: Lanes) -> Vec:
        point = Point(self.frame, self.value.shape, builder.let(row, "row"), lanes)
        return point[self.value].widened(lanes.width)

    def at(self, position: Sequence[Index], lanes: Lanes) -> Vec:
        return self.row(ravel(position, self.extents[:-1]), lanes)

    def flat(self, index: Index) -> Vec:
        """One element of an operand that is in memory."""
        return (self.frame.pointer(self.value) + index).load()

    def along(self, axis: int, position: Sequence[Index], lanes: Lanes) -> Vec:
        """Of an operand that is in memory, with the lanes running along any axis."""
        if axis == len(position) - 1:
            return self.at(position[:-1], lanes)
        first = builder.let(ravel(position, self.extents), "first")
        stride = self.frame.count(self.value.shape[axis + 1 :])
        places = [lanes.start + lane for lane in range(lanes.width)]
        if lanes.mask is not None:
            places = [builder.minimum(place, self.extents[axis] - 1) for place in places]
        return shuffle([self.flat(first + place * stride) for place in places], range(lanes.width))


def ignores_rows(kernel: Kernel, values: Iterable[Value], shape: Shape) -> bool:
    """Whether the values can be computed along a run of columns that spills into later rows."""
    for source in kernel.sources(values):
        if source in kernel.computed:
            if source.op and source.op.primitive.depends_on_place:
                return False
        elif source.type.elements > 1 and source.shape != shape:
            return False
    return True
