"""Runs: adjacent elements of a row that one instruction loads or stores."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from compiler.kernels.frame import Frame
from compiler.kernels.gpu.block import or_zero
from compiler.kernels.point import Point
from compiler.kernels.samples import Sample
from compiler.optimise.graph import Value
from compiler.primitives.elementwise import Elementwise
from compiler.sizes import Shape, Size
from compiler.tir.builder import Condition, Index, divide, let
from compiler.tir.memory import Lanes, Pointer
from compiler.tir.vector import Vec, shuffle

LONGEST_RUN = 4

# A run whose loads are in flight. Calling it waits for them, and gives its elements.
Fetched = Callable[[], Sequence[Vec]]


def run_length(columns: Size, most: int = LONGEST_RUN) -> int:
    """The longest that keeps every run of rows of this size aligned."""
    if not isinstance(columns, int):
        return 1
    return max(run for run in (1, 2, 4) if run <= max(most, 1) and columns % run == 0)


def load_run(start: Pointer, length: int) -> list[Vec]:
    return _elements(start.load(Lanes(0, length)), length)


def fetch_run(start: Pointer, length: int, is_real: Condition = True) -> Fetched:
    """Zeros unless it is real."""
    elements = load_run(replace(start, offset=_aligned(start.offset, length)), length)
    return lambda: [or_zero(is_real, element) for element in elements]


def fetch_operand(
    frame: Frame,
    value: Value,
    row: Index,
    column: Index,
    length: int,
    is_real: Condition = True,
    sample: Sample | None = None,
) -> Fetched:
    """With its prologue applied."""
    run = Run(frame, value.shape, row, column, length, sample=sample)
    run.fetch([value])
    return lambda: [or_zero(is_real, element) for element in run[value]]


def store_run(start: Pointer, elements: Sequence[Vec]) -> None:
    start.store(_vector(elements), Lanes(0, len(elements)))


def _aligned(index: Index, length: int) -> Index:
    """The same multiple of the length, written so that TVM sees that and makes one wide load."""
    return let(divide(index, length)[0]) * length


def _elements(vector: Vec, length: int) -> list[Vec]:
    """A scalar stands for all of them."""
    return [shuffle([vector], [lane % vector.width]) for lane in range(length)]


def _vector(elements: Sequence[Vec]) -> Vec:
    return shuffle(elements, range(len(elements)))


class Run:
    """Gives any of the kernel's values for a run. A GPU's arithmetic is scalar."""

    def __init__(
        self,
        frame: Frame,
        shape: Shape,
        row: Index,
        column: Index,
        length: int,
        known: Mapping[Value, Sequence[Vec]] | None = None,
        sample: Sample | None = None,
    ) -> None:
        self._frame, self._shape, self._row = frame, shape, let(row, "row")
        self._sample = sample
        self._lanes = Lanes(_aligned(column, length), length)
        self._points = [self._point(Lanes(self._lanes.start + lane, 1)) for lane in range(length)]
        for value, elements in (known or {}).items():
            self.learn(value, elements)

    def __getitem__(self, value: Value) -> list[Vec]:
        self.fetch([value])
        return [point[value] for point in self._points]

    def fetch(self, values: Iterable[Value]) -> None:
        """Load what the values are computed from, and compute nothing yet."""
        for value in values:
            if value in self._points[0].known:
                continue
            if value.op and value in self._frame.kernel.computed:
                self.fetch(value.op.operands if isinstance(value.op.primitive, Elementwise) else ())
            elif value.type.dtype == "float32":
                self.learn(value, _elements(self._point(self._lanes)[value], self._lanes.width))

    def store(self, values: Sequence[Value]) -> None:
        # A result may overwrite an operand of another, so compute all before storing any.
        for value, elements in [(value, self[value]) for value in values]:
            if value.type.dtype == "float32":
                self._point(self._lanes, {value: _vector(elements)}).store([value])
            else:
                for point in self._points:
                    point.store([value])

    def _point(self, lanes: Lanes, known: Mapping[Value, Vec] | None = None) -> Point:
        return Point(self._frame, self._shape, self._row, lanes, known, self._sample)

    def learn(self, value: Value, elements: Sequence[Vec]) -> None:
        for point, element in zip(self._points, elements, strict=True):
            point.known[value] = element
