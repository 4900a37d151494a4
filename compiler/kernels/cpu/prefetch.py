"""Fetches tensors that are too large for the caches while the multipliers are busy."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil

from compiler.kernels.cpu.matrix import Matrix
from compiler.kernels.cpu.stage import Band
from compiler.kernels.cpu.team import LINE_BYTES, Worker
from compiler.kernels.geometry import Images
from compiler.kernels.tiling import FLOAT_BYTES
from compiler.optimise.graph import Value
from compiler.sizes import largest, most_elements
from compiler.tir.builder import Condition, Index, choose, divide, loop, minimum, when
from compiler.tir.memory import Variable
from compiler.tir.vector import Vec

LINE_FLOATS = LINE_BYTES // FLOAT_BYTES
_MOST_LINES_AT_ONCE = 24  # as many misses as a Zen 3 core keeps open
_IN_FLIGHT = 4  # about as many activations pass through the caches between a write and its read


def is_distant(worker: Worker, value: Value, alike: int = 1) -> bool:
    """Whether that many like it are too much for a core's caches, on a target that can prefetch."""
    return worker.lanes > 1 and value.type.bytes * alike > worker.target.l2


def prefetch_row(worker: Worker, table: Value, row: Index) -> None:
    """For rows that indices choose, which the hardware cannot foresee."""
    columns = largest(table.type.columns)
    for line in loop(-(-columns // LINE_FLOATS), "line"):
        (worker.pointer(table) + row * columns + line * LINE_FLOATS).prefetch()


class RowPrefetch:
    """Each call fetches one more row of each matrix, until there are none left."""

    def __init__(self, matrices: Sequence[Matrix], rows: Index, columns: int) -> None:
        self.matrices, self.rows, self.columns = matrices, rows, columns
        self.row = Variable(Vec.index(0), "ahead")

    def __call__(self) -> None:
        for _ in when(self.row.current.expr < self.rows):
            for matrix in self.matrices:
                for column in range(0, self.columns, LINE_FLOATS):
                    (matrix.at(self.row.current.expr) + column).prefetch()
            self.row.add(1)


class Prefetch:
    """Called in each of about `steps` steps of a tile's sum, it creeps through the same run of
    floats in each tensor. Asking for many lines at once, between tiles, gains nothing.
    """

    def __init__(
        self,
        worker: Worker,
        values: Sequence[Value],
        start: Index,
        floats: int,
        steps: int,
        alike: int = 1,
    ) -> None:
        self.advance = -(-floats // steps)
        keeps_up = self.advance <= LINE_FLOATS
        distant = [value for value in values if keeps_up and is_distant(worker, value, alike)]
        self.tensors = [worker.pointer(value) for value in distant]
        self.place = Variable(Vec.index(start), "ahead") if distant else None

    def __call__(self) -> None:
        if self.place:
            for tensor in self.tensors:
                (tensor + self.place.current.expr).prefetch()
            self.place.add(self.advance)


def next_band(
    worker: Worker, band: Band, is_last: Condition, images: Images, lines: int, calls: float
) -> list[Prefetch]:
    """Of what the anchor's source or result touches. A step has its `lines` and makes `calls`.

    Staging and the epilogue wait for memory, which would otherwise idle during the products.
    """
    kernel, anchor, operand = worker.kernel, worker.team.anchor, images.value
    staged, is_result = set(kernel.sources(anchor.operands[:1])), operand in anchor.results
    alike = (one for one in (*kernel.reads, *kernel.writes) if one.type == operand.type)
    values = [one for one in alike if (one in staged) != is_result]
    columns = largest(operand.type.columns)
    floats = ceil(lines * most_elements(images.width) * columns / calls)
    count = -(-floats // LINE_FLOATS)
    if count * len(values) > _MOST_LINES_AT_ONCE or not is_distant(worker, operand, _IN_FLIGHT):
        return []
    # What follows a task's last band is another core's, so that one takes its own rows.
    image = images.image(worker, choose(is_last, band.image, band.image + band.images - 1))
    line = minimum((band.step + choose(is_last, 0, band.steps)) * lines, image.height)
    return [Prefetch(worker, values, image.row(line) * columns, floats, count, _IN_FLIGHT)] * count


class BlockPrefetch:
    """Called before each of about `calls` tiles, it creeps through some columns of some rows of
    what an operand is staged from. Those lie too far apart for the hardware to follow.
    """

    def __init__(
        self,
        worker: Worker,
        operand: Value,
        corner: tuple[Index, Index],
        size: tuple[int, int],
        calls: int,
        pitch: int | None = None,
    ) -> None:
        self.pitch, (rows, columns) = pitch or largest(operand.type.columns), size
        # A block that does not start with a line of the cache touches one more.
        self.in_row = -(-columns // LINE_FLOATS) + bool(
            columns % LINE_FLOATS and columns < self.pitch
        )
        self.lines, self.count = rows * self.in_row, -(-rows * self.in_row // calls)
        sources = filter({*worker.kernel.sources([operand])}.__contains__, worker.kernel.reads)
        values = [one for one in sources if one.type == operand.type and is_distant(worker, one)]
        keeps_up = self.count * len(values) <= _MOST_LINES_AT_ONCE
        start = corner[0] * self.pitch + corner[1]
        self.blocks = [(worker.pointer(one) + start).shared() for one in values if keeps_up]
        self.line = Variable(Vec.index(0), "ahead") if self.blocks else None

    def __call__(self) -> None:
        if self.line:
            for _ in loop(minimum(self.count, self.lines - self.line.current.expr), "line"):
                row, line = divide(self.line.current.expr, self.in_row)
                for block in self.blocks:
                    (block + row * self.pitch + line * LINE_FLOATS).prefetch()
                self.line.add(1)
