"""The arithmetic of a kernel at one place: a row, and one vector of columns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from compiler.kernels.frame import Frame
from compiler.optimise.graph import Value
from compiler.optimise.kernel import Kernel
from compiler.primitives.base import Gather, Leaf, padded_to
from compiler.primitives.elementwise import Elementwise
from compiler.sizes import Shape
from compiler.tir import builder
from compiler.tir.builder import Index, ravel, unravel
from compiler.tir.cursor import Cursor
from compiler.tir.memory import Lanes
from compiler.tir.scalars import compute
from compiler.tir.vector import Vec, shuffle


class Point(Cursor):
    """Gives any of the kernel's values at this place, computing or loading each once."""

    frame: Frame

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
                elements = [self[operand] for operand in op.operands]
                results = [self.frame.rounded(compute(op.primitive.expression, elements))]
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
        self.shape, self.dtype = value.shape, value.type.dtype
        self.extents = [frame.size(size) for size in value.shape]

    def row(self, row: Index, lanes: Lanes) -> Vec:
        point = Point(self.frame, self.value.shape, builder.let(row, "row"), lanes)
        return point[self.value].widened(lanes.width)

    def at(self, position: Sequence[Index], lanes: Lanes) -> Vec:
        return self.row(ravel(position, self.extents[:-1]), lanes)

    def flat(self, index: Index) -> Vec:
        return (self.frame.pointer(self.value) + index).load()

    def along(self, axis: int, position: Sequence[Index], lanes: Lanes) -> Vec:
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
