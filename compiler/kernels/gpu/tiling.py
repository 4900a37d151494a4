"""The shape of a block's tile of a product, chosen by a model of its cost in cycles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import NamedTuple

from compiler.kernels.gpu import tensor_cores
from compiler.kernels.gpu.block import SHARED_FLOATS, THREADS, WARP, tiles
from compiler.kernels.gpu.columns import EXCHANGE_FLOATS
from compiler.kernels.gpu.run import LONGEST_RUN
from compiler.targets import Target

_MOST_SHARED = SHARED_FLOATS - EXCHANGE_FLOATS - THREADS
_MOST_FETCHED = 48  # registers that hold the next turn's operands
_SPLITS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256

# Cycles of one multiprocessor, estimated for an H100 from its data sheet and from instruction
# counts in the compiled kernels. None is fitted to timings.
_MMA = 6.4  # for one of a scheduler's tensor-core instructions
_SHARED_LOAD = 12  # for one of a scheduler's 16-byte loads, while the others' compete
_SPLIT = 8  # to load a pair of operands and split them
_ADDRESSING = 20  # to find, load and stage a run
_FLOATS_FROM_L2 = 10  # in each cycle
_LATENCY = 600  # of a load from L2
_LAUNCH = 3000
_WARPS_FOR_SCHEDULER = THREADS // WARP // 4
_RESIDENT_BLOCKS = 2


class Layout(NamedTuple):
    """How one side of a product lies in memory, and what reading it takes."""

    runs_along_terms: bool  # whether adjacent terms, or else places, are adjacent in memory
    length: int  # of a run
    tensors: int = 1  # that the prologue loads for each element
    operations: int = 0  # of the prologue


class Problem(NamedTuple):
    """`copies` products of [rows, depth] by [depth, columns]."""

    copies: int
    rows: int
    columns: int
    depth: int
    left: Layout
    right: Layout
    may_split: bool = False  # whether blocks may split each sum, for a second launch to add up


@dataclass(frozen=True)
class Tile:
    """When the tile has too few sums for all threads, `slices` of them split each sum's terms."""

    rows: int
    columns: int
    depth: int  # terms that are staged at once
    thread_rows: int  # whose operands a thread loads from shared memory
    thread_columns: int
    on_tensor_cores: bool

    @property
    def sums(self) -> int:
        """In each thread."""
        return self.thread_rows * self.thread_columns * (2 if self.on_tensor_cores else 1)

    @property
    def slices(self) -> int:
        return THREADS * self.sums // (self.rows * self.columns)

    @property
    def step(self) -> int:
        """Terms that a slice multiplies at once."""
        return tensor_cores.TERMS if self.on_tensor_cores else LONGEST_RUN

    def staged_shape(self, places: int, layout: Layout) -> tuple[int, int, int]:
        """A side's lines in shared memory, their length, and a pitch that spreads over banks."""
        if layout.runs_along_terms:
            return places, self.depth, self.depth + self.step
        return self.depth, places, places + LONGEST_RUN

    def shared_floats(self, left: Layout, right: Layout) -> int:
        """For the operands or, after them, the sums."""
        shapes = self.staged_shape(self.rows, left), self.staged_shape(self.columns, right)
        operands = sum(lines * pitch for lines, _, pitch in shapes)
        return max(operands, self.slices * self.rows * (self.columns + LONGEST_RUN))


def candidates(target: Target, left: Layout, right: Layout) -> Iterator[Tile]:
    in_thread = [(4, 4, False), (8, 4, False)]
    if target.has_fast_tf32:
        in_thread = [(rows, columns, True) for rows in (2, 4) for columns in (1, 2, 4)]
    sizes = product((16, 32, 64, 128, 256), (8, 16, 32, 64), (16, 32, 64, 128, 256), in_thread)
    for rows, columns, depth, own in sizes:
        tile = Tile(rows, columns, depth, *own)
        spread = tensor_cores.PLACES if tile.on_tensor_cores else 1
        holds_warp = rows >= tile.thread_rows * spread and columns >= tile.thread_columns * spread
        is_whole = 0 < tile.slices * tile.step <= depth
        fills_threads = min(rows, depth) * columns >= THREADS
        fetched = depth * (rows * left.tensors + columns * right.tensors) // THREADS
        # The least depth is allowed whatever the prologues load.
        fits = fetched <= _MOST_FETCHED or max(rows, columns, depth) <= 32
        fits = fits and tile.shared_floats(left, right) <= _MOST_SHARED
        if holds_warp and is_whole and fills_threads and fits:
            yield tile


def _multiplying(tile: Tile) -> float:
    """One turn's products, which either the arithmetic or the supply of operands limits."""
    loads = tile.thread_rows + tile.thread_columns
    if tile.on_tensor_cores:
        step = max(tile.sums / 4 * 3 * _MMA, loads * _SPLIT + tile.sums)
    else:
        step = max(tile.sums * tile.step + loads, loads * _SHARED_LOAD)
    return tile.depth // tile.slices // tile.step * step * _WARPS_FOR_SCHEDULER


def cycles(target: Target, problem: Problem, tile: Tile, splits: int) -> float:
    sides = (tile.rows * tile.depth, problem.left), (tile.columns * tile.depth, problem.right)
    multiplying = _multiplying(tile)
    staging = _WARPS_FOR_SCHEDULER * sum(
        floats / THREADS * (_ADDRESSING / side.length + side.operations + 1)
        for floats, side in sides
    )
    traffic = sum(floats * side.tensors for floats, side in sides) / _FLOATS_FROM_L2

    blocks = tiles(problem.rows, tile.rows) * tiles(problem.columns, tile.columns)
    queued = tiles(problem.copies * splits * blocks, target.processors)
    waves = tiles(queued, _RESIDENT_BLOCKS)
    if_busy = queued * max(multiplying + staging, traffic)
    if_waiting = waves * (max(_LATENCY + traffic, multiplying) + staging)
    turns = tiles(tiles(problem.depth, splits), tile.depth)

    elements = tile.rows * tile.columns
    epilogue = waves * (2 + tiles(elements, 2 * LONGEST_RUN * THREADS)) * _LATENCY
    exchange = queued * 2 * elements * tile.slices / WARP
    copies = splits * problem.copies * problem.rows * problem.columns / target.processors
    adding_up = _LAUNCH + 2 * copies / _FLOATS_FROM_L2 if splits > 1 else 0
    return turns * max(if_busy, if_waiting) + waves * multiplying + epilogue + exchange + adding_up


@cache
def choose_tile(target: Target, problem: Problem) -> tuple[Tile, int]:
    """Also gives how many blocks should split each sum."""
    shapes = candidates(target, problem.left, problem.right)
    choices = product(shapes, _SPLITS if problem.may_split else (1,))
    return min(choices, key=lambda choice: cycles(target, problem, *choice))
