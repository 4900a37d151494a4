"""Attention. A block takes a band of one head's queries, or of its keys.

Scores pass through scratch memory, and a causal band skips the tiles that it cannot see.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple

from compiler.kernels.gpu.block import THREADS, Block, Grids, clamped, or_zero, power_of_two, tiles
from compiler.kernels.gpu.matrix import Matrix
from compiler.kernels.gpu.product import Terms, multiply
from compiler.kernels.gpu.run import fetch_run, run_length, store_run
from compiler.kernels.gpu.sweep import reduce_row
from compiler.kernels.gpu.tiling import Layout, Tile
from compiler.optimise.graph import Value
from compiler.primitives.reduction import RowMax, RowReduction, RowSum
from compiler.sizes import largest
from compiler.targets import Target
from compiler.tir.builder import (
    Condition,
    Index,
    both,
    branch,
    ceil_divide,
    choose,
    divide,
    equal,
    expression,
    let,
    loop,
    maximum,
    minimum,
    when,
)
from compiler.tir.vector import Vec

_BAND = 32
_LANES = THREADS // _BAND  # threads for each query's softmax


def _tile(target: Target, columns: int, depth: int) -> Tile:
    """For a band's rows of a product, with all threads at work."""
    columns, depth = (max(power_of_two(size, 2 * _BAND), _BAND) for size in (columns, depth))
    in_thread = (2, columns // 16, True) if target.has_fast_tf32 else (4, 4, False)
    return Tile(_BAND, columns, depth, *in_thread)


class _Band:
    """What the forward and backward kernels share."""

    def __init__(self, block: Block) -> None:
        self.block, attention = block, block.grids.primitive
        packed = block.grids.anchor.operands[0]
        batch, time, columns = packed.shape
        self.is_causal, self.width = attention.causal, largest(columns) // 3
        self.size = self.width // attention.heads
        self.scale = self.size**-0.5
        self.sample, self.head, band = block.place[:3]
        self.most_time, self.pairs = largest(time), largest(batch) * attention.heads
        self.pair = self.sample * attention.heads + self.head
        self.time, self.first = let(block.size(time)), let(band * _BAND)
        self.is_needed = both(self.sample < block.size(batch), self.first < self.time)
        self.key_run = run_length(time)
        self.to_keys = _tile(block.target, self.most_time, self.size)
        self.to_features = _tile(block.target, self.size, self.most_time)
        layouts = [Layout(along_terms, 1) for along_terms in (False, True)]
        shapes = product((self.to_keys, self.to_features), layouts, layouts)
        block.shared("tile", max(tile.shared_floats(*sides) for tile, *sides in shapes))
        self.queries, self.keys, self.values = self.parts(packed)
        # The keys that any query of the band sees.
        self.seen = let(minimum(self.first + _BAND, self.time)) if self.is_causal else self.time

    def parts(self, value: Value) -> list[Matrix]:
        columns = largest(value.type.columns)
        start = self.block.pointer(value) + (
            self.sample * self.time * columns + self.head * self.size
        )
        firsts, length = range(0, columns, self.width), run_length(self.size)
        return [Matrix((start + first).shared(), columns, length) for first in firsts]

    def square(self, name: str) -> Matrix:
        """A number for each query and key."""
        area = self.most_time**2
        start = self.block.scratch(name, self.pairs * area) + self.pair * area
        return Matrix(start.shared(), self.most_time, self.key_run)

    def compare(self, left: Matrix, right: Matrix, out: Matrix) -> None:
        """The band's rows of left @ right.T: [time, size] twice, to [time, keys seen]."""
        self._multiply(self.to_keys, left, right, out, self.seen, 0, self.size)

    def mix(self, left: Matrix, right: Matrix, out: Matrix, first: Index, last: Index) -> None:
        """The band's rows of left @ right, [time, time] by [time, size], over a range of terms."""
        self._multiply(self.to_features, left, right.transposed, out, self.size, first, last)

    def _multiply(
        self,
        tile: Tile,
        left: Matrix,
        right: Matrix,
        out: Matrix,
        columns: Index,
        first: Index,
        last: Index,
    ) -> None:
        # Turns that start part of the way in may overrun an extent that is a whole number of them.
        # One that is known only at run time is always checked.
        extent = last if isinstance(first, int) else let(maximum(last, first))
        terms = Terms(first, ceil_divide(last - first, tile.depth), extent)
        for strip in loop(ceil_divide(columns, tile.columns), "strip"):
            factors = left.rows(self.first, self.time), right.rows(strip * tile.columns, columns)
            multiply(self.block, tile, *factors, terms, out.length).store(out.at)

    def own_query(self) -> _Query:
        row, is_own = clamped(self.first + divide(self.block.thread, _LANES)[0], self.time, _BAND)
        visible = let(row + 1 if self.is_causal else self.time)
        return _Query(
            self, row, visible, let(choose(is_own, divide(self.seen, self.key_run)[0], 0))
        )

    def probabilities(self) -> Matrix:
        """The other threads may read them after a barrier."""
        scores = self.square("scores")
        self.compare(self.queries, self.keys, scores)
        self.block.barrier()
        query = self.own_query()

        def visible_scores(run: Index) -> list[Vec]:
            return [
                Vec(query.sees(run, lane), "bool", 1).select(score, -math.inf)
                for lane, score in enumerate(query.load(scores, run))
            ]

        peak = query.reduce(RowMax(), visible_scores)

        def weights(run: Index) -> list[Vec]:
            return [
                or_zero(query.sees(run, lane), ((score - peak) * self.scale).exp())
                for lane, score in enumerate(query.load(scores, run))
            ]

        share = (1 / query.reduce(RowSum(), weights)).shared()
        query.fill(scores, lambda run: [weight * share for weight in weights(run)])
        return scores


class _Query(NamedTuple):
    """The row of the squares that a group of threads works on."""

    band: _Band
    row: Index
    visible: Index  # keys
    runs: Index  # that the band's products read, or none if the row is beyond the end

    def sees(self, run: Index, lane: int) -> Condition:
        return expression(run * self.band.key_run + lane) < self.visible

    def load(self, square: Matrix, run: Index) -> Sequence[Vec]:
        return fetch_run(square.at(self.row, run * square.length), square.length)()

    def reduce(self, reduction: RowReduction, terms: Callable[[Index], Sequence[Vec]]) -> Vec:
        most_runs = self.band.most_time // self.band.key_run
        return reduce_row(self.band.block, reduction, _LANES, self.runs, most_runs, terms)

    def fill(self, square: Matrix, elements: Callable[[Index], Sequence[Vec]]) -> None:
        for run in self.band.block.strided(self.runs, _LANES):
            store_run(square.at(self.row, run * square.length), elements(run))


@contextmanager
def _bands(grids: Grids, *more: int) -> Iterator[_Band]:
    batch, time, _ = map(largest, grids.anchor.operands[0].shape)
    with grids.subroutine([batch, grids.primitive.heads, tiles(time, _BAND), *more]) as block:
        band = _Band(block)
        for _ in when(band.is_needed):
            yield band


def attend(grids: Grids) -> None:
    with _bands(grids) as band:
        weights = band.probabilities()
        band.block.barrier()
        (out,) = band.parts(grids.anchor.results[0])
        band.mix(weights, band.values, out, 0, band.seen)


def attend_back(grids: Grids) -> None:
    adjoint, result = grids.anchor.operands[1], grids.anchor.results[0]
    with _bands(grids) as band:
        slopes = band.square("slopes")
        band.compare(band.parts(adjoint)[0], band.values, slopes)
        _through_softmax(band, band.probabilities(), slopes)
        band.block.barrier()
        band.mix(slopes, band.keys, band.parts(result)[0], 0, band.seen)
    with _bands(grids, 2) as band:
        _, key_sums, value_sums = band.parts(result)
        for is_for_keys in branch(equal(band.block.place[-1], 0)):
            left = band.square("slopes" if is_for_keys else "scores").transposed
            right = band.queries if is_for_keys else band.parts(adjoint)[0]
            out = key_sums if is_for_keys else value_sums
            band.mix(left, right, out, band.first if band.is_causal else 0, band.time)


def _through_softmax(band: _Band, weights: Matrix, slopes: Matrix) -> None:
    """Turn the probabilities' adjoints into those of the unscaled scores."""
    query = band.own_query()

    def weighted(run: Index, shift: Vec | float = 0) -> list[Vec]:
        pairs = zip(query.load(slopes, run), query.load(weights, run), strict=True)
        return [(slope - shift) * weight for slope, weight in pairs]

    mean = query.reduce(RowSum(), weighted)
    query.fill(slopes, lambda run: [one * band.scale for one in weighted(run, mean)])
