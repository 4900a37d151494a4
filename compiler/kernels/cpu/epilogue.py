"""The end of every kernel: elementwise work, stores, and sums down the columns.

A block of rows is summed in registers, in float32 unless the tensor is small or the block is
long, and blocks are added up in float64.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import pairwise
from math import prod

from compiler.kernels.cpu.team import Team, Worker
from compiler.kernels.point import Point
from compiler.kernels.sums import results_from_sums
from compiler.optimise.graph import Op
from compiler.primitives.reduction import Moments, Total
from compiler.sizes import largest
from compiler.tir.builder import Index, between, divide, grid, when
from compiler.tir.memory import Lanes, Pointer, Variable, cover
from compiler.tir.vector import Vec

# The place of one element of a block, from its coordinates in the block and its columns.
Locator = Callable[[Sequence[Index], Lanes], Point]

SHORT_BLOCK_ROWS = 256  # bounds the rounding error of a block's float32 sums
_LONGEST_FLOAT32_BLOCK = 1024  # where the caches, and not rounding, decide a block's size
# In elements. The errors of a few blocks do not average out, and on so little float64 is cheap.
SMALL_MOMENTS, _SMALL_SUM = 32768, 8192


class Epilogue:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.kernel = worker.kernel
        for op in self.kernel.column_reductions:
            for totals in _totals(worker, op):
                totals.clear(_total_count(worker, op), worker.lanes)

    def finish(
        self,
        strip: Sequence[Lanes],
        extents: Sequence[Index],
        locate: Locator,
        most_rows: int = SHORT_BLOCK_ROWS,
    ) -> None:
        """Finish a block of rows, which is not empty, in some vectors' worth of columns."""
        # A narrow strip would wait for each addition to finish, so its rows take turns among sums.
        ways = max(4 // len(strip), 1) if self.worker.lanes > 1 else 1
        origin = [0] * len(extents)
        blocks = [Block(self, partial(locate, origin, lanes), most_rows, ways) for lanes in strip]
        for place in grid(extents):
            for lanes, block in zip(strip, blocks, strict=True):
                block.finish(locate(place, lanes))
        for block in blocks:
            block.close(prod(extents))


class Block:
    """The epilogue of some rows in one vector of columns, for a caller with loops of its own."""

    def __init__(
        self, epilogue: Epilogue, first: Callable[[], Point], most_rows: int, ways: int = 1
    ) -> None:
        self.worker, self.kernel = epilogue.worker, epilogue.kernel
        is_long = most_rows > _LONGEST_FLOAT32_BLOCK * ways
        self.sums = [_BlockSum(op, first(), ways, is_long) for op in self.kernel.column_reductions]

    def finish(self, point: Point) -> None:
        for block_sum in self.sums:
            block_sum.add(point)
        point.store(self.kernel.element_writes)

    def close(self, rows: Index) -> None:
        for block_sum in self.sums:
            block_sum.flush(self.worker, rows)


class _BlockSum:
    """One reduction over one block and vector."""

    def __init__(self, op: Op, origin: Point, ways: int, is_long: bool) -> None:
        self.op, self.lanes = op, origin.lanes
        most = SMALL_MOMENTS if isinstance(op.primitive, Moments) else _SMALL_SUM
        is_small = op.operands[0].type.elements <= most and origin.frame.target.lanes > 1
        self.dtype = "float64" if is_small or is_long else "float32"
        self.sums = [[origin.variable(0, self.dtype) for _ in range(ways)] for _ in op.results]
        # Squares are taken about the block's first row, so that a large mean costs no precision.
        self.pivot = origin[op.operands[0]] if isinstance(op.primitive, Moments) else None

    def add(self, point: Point) -> None:
        term = point[self.op.operands[0]]
        if self.pivot:
            term = (term - self.pivot).astype(self.dtype).shared()
            _add_in_turn(self.sums[1], term * term)
        _add_in_turn(self.sums[0], term.astype(self.dtype))

    def flush(self, worker: Worker, rows: Index) -> None:
        merged = (reduce(Vec.__add__, (way.current for way in ways)) for ways in self.sums)
        sums = [total.astype("float64").shared() for total in merged]
        lanes = self.lanes
        if self.pivot:
            pivot = self.pivot.astype("float64").shared()
            plain = (pivot * Vec.index(rows).astype("float64") + sums[0]).shared()
            sums = [plain, (plain + sums[0]) * pivot + sums[1]]
        if isinstance(self.op.primitive, Total):
            sums, lanes = [lanes.filled(sums[0], 0)], Lanes(0, lanes.width)
        for totals, block in zip(_totals(worker, self.op), sums, strict=True):
            totals.add(block, lanes)


def _add_in_turn(ways: Sequence[Variable], term: Vec) -> None:
    """Add to the first, and rotate them. The processor renames registers, so moves are free."""
    total = (ways[0].current + term).shared()
    for way, following in pairwise(ways):
        way.set(following.current)
    ways[-1].set(total)


def _total_count(worker: Worker, op: Op) -> int:
    return worker.lanes if isinstance(op.primitive, Total) else largest(op.results[0].shape[0])


def _totals(worker: Worker, op: Op) -> list[Pointer]:
    number = worker.kernel.column_reductions.index(op)
    return [
        worker.partial(f"totals{number}_{power}", _total_count(worker, op), "float64")
        for power in range(len(op.results))
    ]


def combine_reductions(team: Team) -> None:
    """The subroutine that adds up the tasks' totals."""
    kernel = team.kernel
    if not kernel.column_reductions:
        return
    with team.subroutine() as worker:
        for op in kernel.column_reductions:
            whole, rest = divide(_total_count(worker, op), worker.lanes)
            for vector in between(*worker.share(whole)):
                _combine(worker, op, Lanes(vector * worker.lanes, worker.lanes))
            for lanes in cover(rest, worker.lanes, whole * worker.lanes):
                for _ in when(worker.is_last):
                    _combine(worker, op, lanes)


def _combine(worker: Worker, op: Op, lanes: Lanes) -> None:
    sums = []
    for totals in _totals(worker, op):
        total = Variable(Vec.constant(0, "float64", lanes.width), "total")
        for theirs in worker.each_tasks(totals):
            total.add(theirs.load(lanes))
        sums.append(total.current.shared())
    if isinstance(op.primitive, Total):
        sums, lanes = [sums[0].fold(Vec.__add__)], Lanes(0, 1)
    for value, result in zip(op.results, results_from_sums(worker, op, sums), strict=True):
        if value in worker.kernel.writes:
            worker.pointer(value).store(result, lanes)
