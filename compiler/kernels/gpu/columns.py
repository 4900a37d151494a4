"""Sums down the columns: float32 within a block, and float64 from one block to the next.

Many GPUs are dozens of times slower in float64, so it is used once for each block and column.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from compiler.kernels.gpu.block import WARP, Block, Partials, add_pairwise, or_zero, tiles
from compiler.kernels.gpu.run import store_run
from compiler.kernels.gpu.running_sum import RunningSum
from compiler.kernels.sums import results_from_sums
from compiler.optimise.graph import Op, Value
from compiler.primitives.reduction import Moments, Total
from compiler.sizes import most_elements
from compiler.tir.builder import Condition, Index, both, divide, let, loop, when
from compiler.tir.memory import Variable
from compiler.tir.vector import Vec

EXCHANGE_FLOATS = 2048  # of shared memory, enough for the moments of 64 columns

# A statistic is a few numbers that sum up some rows of a column. Given a function of one part's
# statistic, this adds that up over all parts.
Statistic = Sequence[Vec]
AddUp = Callable[[Callable[[Statistic], Vec]], Vec]


class _Sums:
    """What one thread has added up for a run of columns."""

    def __init__(self, length: int, most_terms: int) -> None:
        self._sums = [RunningSum(most_terms) for _ in range(length)]

    def add(self, terms: Sequence[Vec], counts: Condition) -> None:
        for lane, term in enumerate(terms):
            self._sums[lane % len(self._sums)].add(or_zero(counts, term))

    def statistics(self) -> list[Statistic]:
        return [[own.current] for own in self._sums]

    @staticmethod
    def merge(add_up: AddUp) -> Statistic:
        return [add_up(lambda part: part[0])]

    @staticmethod
    def in_float64(statistic: Statistic) -> Sequence[Vec]:
        return [number.astype("float64").shared() for number in statistic]


class _Moments(_Sums):
    """(count, pivot, sum of distances from the pivot, sum of their squares)

    A pivot lies among its terms, so that a large mean does not swamp a small variance.
    """

    def __init__(self, length: int, most_terms: int) -> None:
        super().__init__(length, most_terms)
        self._squares = [RunningSum(most_terms) for _ in range(length)]
        self._pivots = [Variable(Vec.constant(0), "pivot") for _ in range(length)]
        self._count = Variable(Vec.constant(0), "count")

    def add(self, terms: Sequence[Vec], counts: Condition) -> None:
        parts = zip(terms, self._pivots, self._sums, self._squares, strict=True)
        for term, pivot, total, squares in parts:
            pivot.set((self._count.current > 0).select(pivot.current, or_zero(counts, term)))
            distance = or_zero(counts, term - pivot.current).shared()
            total.add(distance)
            squares.add(distance * distance)
        self._count.add(or_zero(counts, Vec.constant(1)))

    def statistics(self) -> list[Statistic]:
        parts = zip(self._pivots, self._sums, self._squares, strict=True)
        return [[self._count.current, *(one.current for one in own)] for own in parts]

    @staticmethod
    def merge(add_up: AddUp) -> Statistic:
        count = add_up(lambda part: part[0])
        mean = (add_up(lambda part: part[0] * part[1] + part[2]) / count.at_least(1)).shared()
        total = add_up(lambda part: _about(mean, part)[0])
        return [count, mean, total, add_up(lambda part: _about(mean, part)[1])]

    @staticmethod
    def in_float64(statistic: Statistic) -> Sequence[Vec]:
        return _about(0, _Sums.in_float64(statistic))


def _about(centre: Vec | float, moments: Statistic) -> list[Vec]:
    """The two sums, with the centre for their pivot."""
    count, pivot, total, squares = moments
    shift = pivot - centre
    return [total + count * shift, squares + shift * (total * 2 + count * shift)]


class Place(NamedTuple):
    """A thread's columns. Threads that lie `width` apart in a block have the same ones."""

    width: int
    column: Index
    is_own: Condition
    band: Index  # each column is divided among `bands` blocks, of which this is one
    bands: int


class ColumnSums:
    """One thread's part in some of a kernel's reductions."""

    def __init__(self, block: Block, ops: Sequence[Op], length: int, most_runs: int) -> None:
        self._block = block
        self._own = {op: _start(op, length, most_runs) for op in ops}

    def add(self, known: Mapping[Value, Sequence[Vec]], counts: Condition) -> None:
        for op, own in self._own.items():
            own.add(known[op.operands[0]], counts)

    def flush(self, place: Place) -> None:
        """Merge the threads' sums: a warp's by shuffles, and then the warps' in shared memory."""
        merged = {
            op: [self._across_warp(own, one, place.width) for one in own.statistics()]
            for op, own in self._own.items()
        }
        if not merged:
            return
        length = len(next(iter(merged.values())))
        floats = self._block.threads // max(place.width, WARP) * place.width * length
        numbers = max(len(run[0]) for run in merged.values())
        ops, at_once = list(merged), max(EXCHANGE_FLOATS // (floats * numbers), 1)
        for first in range(0, len(ops), at_once):
            batch = {op: merged[op] for op in ops[first : first + at_once]}
            for op, column, parts in self._exchange(batch, place, length, floats):
                own = self._own[op]
                total = own.merge(partial(_add_over, parts))
                _leave(self._block, op, column, own.in_float64(total), place)

    def _across_warp(self, own: _Sums, statistic: Statistic, width: int) -> Statistic:
        if width >= WARP:
            return statistic
        return own.merge(lambda term: self._block.fold(term(statistic), WARP // width, width))

    def _exchange(
        self, runs: dict[Op, list[Statistic]], place: Place, length: int, floats: int
    ) -> Iterator[tuple[Op, Index, list[Statistic]]]:
        """Deal the columns out to threads, each with all of its parts. A number takes `floats`."""
        block, width = self._block, place.width
        most = max(EXCHANGE_FLOATS, 4 * floats)
        exchange, starts, end = block.shared("columns", most), {}, 0
        for op, run in runs.items():
            starts[op] = range(end, end + len(run[0]) * floats, floats)
            end = starts[op].stop
        part, within_part = divide(block.thread, max(width, WARP))
        block.barrier()
        for _ in when(within_part < width):
            for op, run in runs.items():
                for start, numbers in zip(starts[op], zip(*run, strict=True), strict=True):
                    store_run(exchange + (start + (part * width + within_part) * length), numbers)
        block.barrier()
        lanes = block.threads // width
        lane, offset = divide(block.thread, width)
        for turn in loop(tiles(length, lanes), "turn"):
            within = let(turn * lanes + lane)
            for _ in when(both(within < length, place.is_own)):
                own = (exchange + (offset * length + within)).shared()
                for op in runs:
                    parts: list[Statistic] = [
                        [(own + (start + first)).load() for start in starts[op]]
                        for first in range(0, floats, width * length)
                    ]
                    yield op, place.column + within, parts


def _start(op: Op, length: int, most_runs: int) -> _Sums:
    if isinstance(op.primitive, Total):
        return _Sums(1, length * most_runs)
    return (_Moments if isinstance(op.primitive, Moments) else _Sums)(length, most_runs)


def _add_over(parts: Sequence[Statistic], term: Callable[[Statistic], Vec]) -> Vec:
    return add_pairwise([term(part) for part in parts])


def _leave(block: Block, op: Op, column: Index, sums: Sequence[Vec], place: Place) -> None:
    """Store the results, or else this block's sums for a later launch to combine."""
    if place.bands == 1:
        for value, result in zip(op.results, results_from_sums(block, op, sums), strict=True):
            if value in block.kernel.writes:
                (block.pointer(value) + column).store(result)
        return
    number, columns = block.kernel.column_reductions.index(op), most_elements(op.results[0].shape)
    scratch = block.reserve(f"partials{number}", len(sums) * place.bands * columns, "float64")
    partials = block.grids.partials[number] = Partials(scratch, place.bands, columns)
    for power, total in enumerate(sums):
        partials.at(block, power, place.band, column).store(total)
