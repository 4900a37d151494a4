"""The arithmetic of a kernel at one place: a row, and one vector of columns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from math import prod

from compiler.kernels.frame import Frame
from compiler.kernels.samples import Sample
from compiler.optimise.graph import Value, needed
from compiler.optimise.kernel import Kernel
from compiler.primitives.base import Gather, Leaf, padded_to
from compiler.primitives.elementwise import Elementwise
from compiler.sizes import Shape, Size, is_ragged
from compiler.tir import builder
from compiler.tir.builder import Index, divide, equal, ravel, unravel
from compiler.tir.cursor import Cursor, Sizes
from compiler.tir.memory import Lanes, Pointer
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
        sample: Sample | None = None,
        position: list[Index] | None = None,
    ) -> None:
        """Giving the row's `sample` saves a search for it, if the shape is ragged.

        Giving its `position` saves dividing it up.
        """
        super().__init__(frame, shape, row, lanes)
        self.known, self._sample, self._position = dict(known or {}), sample, position

    @property
    def sample(self) -> Sample:
        return self._sample or Sample.holding(self.frame, self.shape[:-1], self.row)

    def size(self, size: Size) -> Index:
        return self.sample.size(size) if is_ragged(size) else self.frame.size(size)

    def count(self, shape: Shape) -> Index:
        return self.sample.count(shape) if is_ragged(*shape) else self.frame.count(shape)

    @property
    def position(self) -> list[Index]:
        if self._position:
            return [*self._position]
        if not is_ragged(*(rows := self.shape[:-1])):
            return super().position
        sample = self.sample
        own = unravel(self.row - sample.start(rows), [*map(sample.size, rows[1:])])
        return [sample.number, *own]

    def __getitem__(self, value: Value) -> Vec:
        if value not in self.known:
            self._compute(value)
        return self.known[value]

    def store(self, values: Sequence[Value]) -> None:
        # A result may overwrite an operand of another, so compute all before storing any.
        for value, vector in [(value, self[value]) for value in values]:
            self._row_pointer(value).store(vector, self.lanes)

    def _compute(self, value: Value) -> None:
        op = value.op
        if not op or value not in self.frame.kernel.computed:
            pointer = self._row_pointer(value)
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
                if any(is_ragged(*value.shape) for value in (*op.operands, *op.results)):
                    self._sample = self.sample
                operands = (Operand(self.frame, one, self._sample) for one in op.operands)
                results = list(op.primitive.element(self, *operands))
            case _:
                raise AssertionError(f"the kernel's loops must supply {op.primitive.name}")
        self.known |= {
            value: result.shared() for value, result in zip(op.results, results, strict=True)
        }

    def _row_pointer(self, value: Value) -> Pointer:
        frame, part = self.frame, value.part
        if not part:
            return frame.pointer(value) + self._row_offset(value)
        row = _broadcast(frame, self.row, self.shape[:-1], padded_to(value.shape, len(self.shape)))
        if part.run:
            run, row = divide(row, part.run[0])
            row += run * part.run[1]
        row += frame.size(part.row)
        row = divide(row, part.wrap)[1] if part.wrap else row
        return frame.root_pointer(value) + (row * part.pitch + frame.size(part.column))

    def _row_offset(self, value: Value) -> Index:
        """Where this row starts in a tensor that may be broadcast along any axes."""
        *own, columns = padded = padded_to(value.shape, len(self.shape))
        if all(size == 1 for size in own) or equal(self.row, 0) is True:
            return 0
        rows = self.shape[:-1]
        if not is_ragged(*self.shape) or ((*own,) == rows and not is_ragged(columns)):
            return _broadcast(self.frame, self.row, rows, own) * self.frame.size(columns)
        sample = self.sample
        within = _broadcast(sample, self.row - sample.start(rows), rows[1:], own[1:])
        return within * sample.size(columns) + (0 if own[0] == 1 else sample.start(padded))


def _broadcast(sizes: Sizes, row: Index, rows: Shape, own: Sequence[Size]) -> Index:
    """The same row in a tensor whose `own` axes are those of `rows`, or 1."""
    axes = (axis for axis, size in enumerate(rows) if size != 1)
    runs = [
        (is_own, sizes.count(tuple(rows[axis] for axis in run)))
        for is_own, run in groupby(axes, lambda axis: own[axis] != 1)
    ]
    found: Index = 0
    for (is_own, extent), place in zip(runs, unravel(row, [e for _, e in runs]), strict=True):
        found = found * extent + place if is_own else found
    return found


class Operand:
    """An operand of a heavy primitive, with its prologue applied.

    It is readable anywhere, or if it is ragged and has a `sample`, anywhere in that.
    """

    def __init__(self, frame: Frame, value: Value, sample: Sample | None = None) -> None:
        self.frame, self.value = frame, value
        self.shape, self.dtype = value.shape, value.type.dtype
        self.sample = sample if is_ragged(*self.shape) else None

    @property
    def extents(self) -> list[Index]:
        return [*map((self.sample or self.frame).size, self.shape)]

    def row(self, row: Index, lanes: Lanes) -> Vec:
        point = Point(self.frame, self.shape, builder.let(row, "row"), lanes, sample=self.sample)
        return point[self.value].widened(lanes.width)

    def row_at(self, position: Sequence[Index]) -> Index:
        return self._ravel(position, self.shape[:-1])

    def at(self, position: Sequence[Index], lanes: Lanes) -> Vec:
        return self.row(self.row_at(position), lanes)

    def flat(self, index: Index) -> Vec:
        return (self.frame.pointer(self.value) + index).load()

    def along(self, axis: int, position: Sequence[Index], lanes: Lanes) -> Vec:
        if axis == len(position) - 1:
            return self.at(position[:-1], lanes)
        first, extents = builder.let(self._ravel(position, self.shape), "first"), self.extents
        stride = prod(extents[axis + 1 :])
        places = [lanes.start + lane for lane in range(lanes.width)]
        if lanes.mask is not None:
            places = [builder.minimum(place, extents[axis] - 1) for place in places]
        return shuffle([self.flat(first + place * stride) for place in places], range(lanes.width))

    def _ravel(self, position: Sequence[Index], shape: Shape) -> Index:
        if not self.sample:
            return ravel(position, [*map(self.frame.size, shape)])
        return self.sample.start(shape) + ravel(position[1:], [*map(self.sample.size, shape[1:])])


def ignores_rows(kernel: Kernel, values: Iterable[Value], shape: Shape) -> bool:
    """Whether the values can be computed along a run of columns that spills into later rows."""
    values = list(values)
    if any(isinstance(op.primitive, Gather) for op in needed(kernel.ops, values)):
        return False
    if any(value.is_scattered for value in (*values, *kernel.sources(values))):
        return False
    for source in kernel.sources(values):
        if source in kernel.computed:
            if source.op and source.op.primitive.depends_on_place:
                return False
        elif source.type.elements > 1 and source.shape != shape:
            return False
    return True
