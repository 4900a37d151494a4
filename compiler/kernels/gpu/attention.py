"""Attention. A block takes a band of one head's queries, or of its keys.

Scores pass through scratch memory, and a band skips the tiles that it cannot see.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import TypeVar

from compiler.kernels.attention import Heads, Part
from compiler.kernels.gpu.block import THREADS, Block, Grids, clamped, power_of_two, tiles
from compiler.kernels.gpu.matrix import Matrix
from compiler.kernels.gpu.product import Factor, Terms, multiply
from compiler.kernels.gpu.run import Fetched, fetch_run, run_length, store_run
from compiler.kernels.gpu.sweep import reduce_row
from compiler.kernels.gpu.tiling import Layout, Tile
from compiler.kernels.samples import Sample
from compiler.primitives.reduction import RowMax, RowReduction, RowSum
from compiler.sizes import Size, largest
from compiler.targets import Target
from compiler.tir.builder import (
    Index,
    Interval,
    both,
    ceil_divide,
    choose,
    divide,
    equal,
    let,
    loop,
    maximum,
    when,
)
from compiler.tir.memory import Lanes
from compiler.tir.summation import LONGEST_UNCUT_PRODUCT
from compiler.tir.vector import Vec

_BAND = 32
_LANES = THREADS // _BAND  # threads for each query's softmax


def _tile(target: Target, columns: int, depth: int) -> Tile:
    """For a band's rows of a product, with all threads at work."""
    columns, depth = (max(power_of_two(size, 2 * _BAND), _BAND) for size in (columns, depth))
    in_thread = (2, columns // 16, True) if target.has_fast_tf32 else (4, 4, False)
    return Tile(_BAND, columns, depth, *in_thread)


class _Band(Heads):
    """Some of a head's queries or keys, which are the rows of the block's products."""

    def __init__(self, block: Block, length: Size) -> None:
        super().__init__(block)
        self.block = block
        sample, self.head, band = block.place[:3]
        self.turn_to(Sample(block, sample))
        self.rows, self.first = let(self.sample.size(length)), let(band * _BAND)
        self.is_needed = both(sample < block.size(self.batch), self.first < self.rows)
        self.q, self.k, self.v = self.parts(self.operands)
        self.key_run = run_length(self.k.value.shape[1])
        self.widest = self.most_seen(_BAND, _BAND)
        self.to_keys = _tile(block.target, self.widest, self.size)
        self.to_features = _tile(block.target, self.size, self.widest)
        layouts = [Layout(along_terms, 1) for along_terms in (False, True)]
        shapes = product((self.to_keys, self.to_features), layouts, layouts)
        block.shared("tile", max(tile.shared_floats(*sides) for tile, *sides in shapes))

    def matrix(self, part: Part, head: Index) -> Matrix:
        return Matrix(self.start(part, head), part.pitch, run_length(self.size))

    def square(self, name: str, head: Index) -> Matrix:
        """A number for each query and key."""
        heads, area = self.attention.heads, self.most_queries * self.most_keys
        memory = self.block.scratch(name, largest(self.q.value.shape[0]) * heads * area)
        start = memory + (self.sample.number * heads + head) * area
        return Matrix(start.shared(), self.most_keys, self.key_run)

    def multiply(
        self,
        tile: Tile,
        left: Factor,
        right: Callable[[Index, Index], Factor],
        out: Matrix,
        columns: Interval,
        terms: Interval,
        most_terms: int,
    ) -> None:
        """`right` takes a first column and the end of the columns."""
        first, last = terms
        # Turns that start part of the way in may overrun an extent that is a whole number of them.
        # One that is known only at run time is always checked.
        extent = last if isinstance(first, int) else let(maximum(last, first))
        turns = ceil_divide(last - first, tile.depth)
        summed = Terms(first, turns, extent, is_long=most_terms > LONGEST_UNCUT_PRODUCT)
        for strip in loop(ceil_divide(columns.last - columns.first, tile.columns), "strip"):
            own = right(columns.first + strip * tile.columns, columns.last)
            multiply(self.block, tile, left, own, summed, out.length).store(out.at)


class _QueryBand(_Band):
    """For the softmax, each query has a group of threads, which share out its runs of keys."""

    def __init__(self, block: Block, length: Size) -> None:
        super().__init__(block, length)
        self.kv_head, _ = divide(self.head, self.group)
        self.seen = seen = self.keys_seen(self.first, _BAND, _BAND)
        query = self.first + divide(block.thread, _LANES)[0]
        self.query, is_own = clamped(query, self.queries, _BAND)
        self.is_first_of_query = both(is_own, equal(divide(block.thread, _LANES)[1], 0))
        self.runs = let(choose(is_own, divide(seen.last - seen.first, self.key_run)[0], 0))

    def compare(self, left: Part, right: Part, name: str) -> Matrix:
        """[T, D] by the transpose of [S, D]."""
        out, terms = self.square(name, self.head), Interval(0, self.size)
        rows = self.matrix(left, self.head).rows(self.first, self.rows)
        columns = self.matrix(right, self.kv_head).rows
        self.multiply(self.to_keys, rows, columns, out, self.seen, terms, self.size)
        return out

    def mix(self, weights: Matrix, right: Part, result: Part) -> None:
        """[T, S] by [S, D], once every thread has written its weights."""
        self.block.barrier()
        rows, out = weights.rows(self.first, self.rows), self.matrix(result, self.head)
        columns, features = self.matrix(right, self.kv_head).transposed.rows, Interval(0, self.size)
        self.multiply(self.to_features, rows, columns, out, features, self.seen, self.widest)

    def probabilities(self, is_forward: bool) -> Matrix:
        """Forward, they are those after dropout."""
        scores = self.compare(self.q, self.k, "scores")
        self.block.barrier()

        def visible_scores(run: Index) -> list[Vec]:
            pairs = zip(self._keys(run), self.load(scores, run), strict=True)
            query = Vec.index(self.query)
            return [self.sees(query, key.columns).select(score, -math.inf) for key, score in pairs]

        def weights(run: Index) -> list[Vec]:
            return [((score - peak) * self.attention.scale).exp() for score in visible_scores(run)]

        if is_forward:
            peak = self.reduce(RowMax(), visible_scores)
            share = (1 / self.reduce(RowSum(), weights)).shared()
            for _ in when(self.saves_softmax and self.is_first_of_query):
                for saved, number in zip(
                    self.softmax_of(self.head, self.query), (peak, share), strict=True
                ):
                    saved.store(number)
        else:
            peak, share = (saved.load() for saved in self.softmax_of(self.head, self.query))

        def shares(run: Index) -> Sequence[Vec]:
            normalised = [weight * share for weight in weights(run)]
            return self.dropped(normalised, run) if is_forward else normalised

        self.fill(scores, shares)
        return scores

    def through_softmax(self, weights: Matrix, slopes: Matrix) -> None:
        """Turn the adjoints of the weights after dropout into those of the unscaled scores."""
        mixed, adjoint = (self.matrix(Part(value), self.head) for value in self.operands[-2:])

        def terms(feature: Index) -> list[Vec]:
            return [mixed.at(self.query, feature).load() * adjoint.at(self.query, feature).load()]

        mean = reduce_row(self.block, RowSum(), _LANES, self.size, self.size, terms)
        scale = self.unless_keys_are_lone(self.attention.scale)

        def weighted(run: Index) -> list[Vec]:
            pairs = zip(
                self.dropped(self.load(slopes, run), run), self.load(weights, run), strict=True
            )
            return [(slope - mean) * weight * scale for slope, weight in pairs]

        self.fill(slopes, weighted)

    def dropped(self, elements: Sequence[Vec], run: Index) -> Sequence[Vec]:
        if not self.attention.dropout:
            return elements
        return [
            element * self.dropout_factor(self.head, Vec.index(self.query), key.columns)
            for element, key in zip(elements, self._keys(run), strict=True)
        ]

    def load(self, square: Matrix, run: Index) -> Sequence[Vec]:
        return fetch_run(square.at(self.query, self._keys(run)[0].start), self.key_run)()

    def reduce(self, reduction: RowReduction, terms: Callable[[Index], Sequence[Vec]]) -> Vec:
        most_runs = tiles(self.widest, self.key_run)
        return reduce_row(self.block, reduction, _LANES, self.runs, most_runs, terms)

    def fill(self, square: Matrix, elements: Callable[[Index], Sequence[Vec]]) -> None:
        for run in self.block.strided(self.runs, _LANES):
            store_run(square.at(self.query, self._keys(run)[0].start), elements(run))

    def _keys(self, run: Index) -> list[Lanes]:
        first = (divide(self.seen.first, self.key_run)[0] + run) * self.key_run
        return [Lanes(first + lane, 1) for lane in range(self.key_run)]


class _KeyBand(_Band):
    """Its head is one of the keys' heads."""

    def add_up(self, square: str, right: Part, result: Part) -> None:
        """The transpose of [T, S] by [T, D], summed over the heads that share these keys."""
        first_head, area = self.head * self.group, self.most_queries * self.most_keys
        rows = self._by_member(self.square(square, first_head), area)(self.first, self.rows)
        columns = self._by_member(self.matrix(right, first_head), self.size)
        first, last = self.queries_seeing(self.first, _BAND)
        out, terms = self.matrix(result, self.head), Interval(first * self.group, last * self.group)
        most_terms = self.most_queries * self.group
        self.multiply(
            self.to_features, rows, columns, out, Interval(0, self.size), terms, most_terms
        )

    def _by_member(self, matrix: Matrix, head_stride: int) -> Callable[[Index, Index], Factor]:
        """As a factor whose terms are each query of each head in the group."""

        def fetch(column: Index, term: Index, length: int) -> Fetched:
            query, member = divide(term, self.group)
            return fetch_run(matrix.at(query, column) + member * head_stride, length)

        return lambda first, extent: Factor(fetch, first, extent, Layout(False, matrix.length))


Band = TypeVar("Band", bound=_Band)


@contextmanager
def _bands(grids: Grids, kind: type[Band], heads: int, length: Size, *more: int) -> Iterator[Band]:
    batch = largest(grids.anchor.operands[0].shape[0])
    with grids.subroutine([batch, heads, tiles(largest(length), _BAND), *more]) as block:
        band = kind(block, length)
        for _ in when(band.is_needed):
            yield band


def attend(grids: Grids) -> None:
    with _bands(grids, _QueryBand, grids.primitive.heads, grids.kernel.domain[1]) as band:
        weights, result = band.probabilities(is_forward=True), Part(band.results[0])
        if band.is_wanted(result):
            band.mix(weights, band.v, result)


def attend_back(grids: Grids) -> None:
    attention, adjoint = grids.primitive, Part(grids.anchor.operands[-1])
    with _bands(grids, _QueryBand, attention.heads, grids.kernel.domain[1]) as band:
        for_queries, for_keys, for_values = band.parts(band.results)
        slopes = band.compare(adjoint, band.v, "slopes")
        weights = band.probabilities(is_forward=False)
        band.through_softmax(weights, slopes)
        if attention.dropout:
            band.fill(weights, lambda run: band.dropped(band.load(weights, run), run))
        if band.is_wanted(for_queries):
            band.mix(slopes, band.k, for_queries)
    sums = [("slopes", band.q, for_keys), ("scores", adjoint, for_values)]
    if wanted := [own for own in sums if band.is_wanted(own[-1])]:
        length = band.k.value.shape[1]
        with _bands(grids, _KeyBand, attention.kv_heads, length, len(wanted)) as keys:
            for number, own in enumerate(wanted):
                for _ in when(equal(keys.block.place[-1], number)):
                    keys.add_up(*own)
