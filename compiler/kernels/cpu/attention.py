"""Attention, one head of one sample at a time, for a block of queries at a time.

Scores exist only in scratch memory, and a block skips the keys that none of its queries sees.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from compiler.kernels.attention import Heads, Part
from compiler.kernels.cpu.matrix import Matrix, Product, copy_rows, copy_transposed
from compiler.kernels.cpu.prefetch import LINE_FLOATS, is_distant
from compiler.kernels.cpu.team import Team, Worker
from compiler.kernels.cpu.units import Units
from compiler.kernels.tiling import FLOAT_BYTES, even_block, shares_cache_sets
from compiler.tir.builder import (
    Index,
    between,
    ceil_divide,
    divide,
    grid,
    let,
    loop,
    minimum,
    round_up,
    when,
)
from compiler.tir.memory import Lanes, Variable, vector_width
from compiler.tir.summation import Sum
from compiler.tir.vector import Vec


class _Queries(NamedTuple):
    """A block of one head's queries. Column 0 of its scores is for the first key that it sees."""

    head: Index
    first: Index
    rows: Index
    first_key: Index
    keys: Index


class _Blocks(Heads):
    """What the forward and backward kernels share."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self.worker = worker
        # A block's scores take half of L1, within sizes that fill one to three tall tiles.
        fitting = worker.target.l1 // 2 // (self.most_seen(1, 1) * FLOAT_BYTES)
        most = min(max(fitting, 12), 36)
        self.block = even_block(self.most_queries, most, min(4, self.most_queries))
        self.widest = self.most_seen(self.block, worker.lanes)
        step = 2 * worker.lanes if self.attention.causal else None
        self.by_key = Product(worker, self.block, self.size, self.widest, step)
        self.by_feature = Product(worker, self.block, self.widest, self.size)
        self.key_lanes = self.by_key.lanes[0].width
        self.per_row = worker.scratch("per_row", self.block)
        self.q, self.k, self.v = self.parts(self.operands)
        worker.team.may_overread(
            12 * max(self.q.pitch, self.by_key.columns) + self.by_feature.columns
        )

    def matrix(self, part: Part, head: Index) -> Matrix:
        return Matrix(self.start(part, head), part.pitch)

    def rows_of(self, part: Part, block: _Queries) -> Matrix:
        return self.matrix(part, block.head).below(block.first)

    def transposed(self, name: str, source: Matrix) -> Matrix:
        """Keys or values as [D, S]."""
        width = vector_width(self.size, self.worker.lanes)
        pitch = round_up(self.most_keys, self.by_key.panel)
        pitch += self.worker.lanes * shares_cache_sets(pitch)
        out = Matrix(self.worker.scratch(name, round_up(self.size, width) * pitch), pitch)
        copy_transposed(source, out, self.keys, self.size, (self.key_lanes, width))
        return out

    def close_rows(self, name: str, source: Matrix) -> Matrix:
        """Keys or values as [S, D], copied if they would evict one another and are read often."""
        is_reread = self.most_queries * self.group > 2 * self.block
        if not (is_reread and shares_cache_sets(source.row)):
            return source
        out = self.by_feature.matrix(name, self.most_keys)
        copy_rows(source, out, self.keys, self.size, self.worker.lanes)
        return out

    def prefetch_next(self, head: Index, *parts: Part) -> None:
        """A short sample's heads are too little work to hide the wait for their own rows."""
        for part in (one for one in parts if is_distant(self.worker, one.value)):
            rows, matrix = let(self.sample.size(part.value.shape[1])), self.matrix(part, head + 1)
            for _ in when(rows <= 2 * self.block):
                for row, line in grid([rows, -(-self.size // LINE_FLOATS)]):
                    (matrix.at(row) + line * LINE_FLOATS).prefetch()

    def units(self, queries: int | None) -> Units:
        """Of so many queries, or all, in all the heads that share one head of keys."""
        images = self.batch, self.attention.kv_heads
        return Units(self.worker, images, self.lengths[:1], queries)

    def each(self, kv_head: Index, first: Index, count: Index) -> Iterator[_Queries]:
        """Loop over some blocks of all heads that share those keys, the earlier queries first."""
        is_even = isinstance(self.queries, int) and self.queries % self.block == 0
        for number in between(first * self.group, (first + count) * self.group, "block"):
            block, member = divide(number, self.group)
            first = let(block * self.block, "first")
            rows = self.block if is_even else let(minimum(self.block, self.queries - first), "rows")
            seen = self.keys_seen(first, rows, self.key_lanes)
            head, keys = let(kv_head * self.group + member), let(seen.last - seen.first, "keys")
            yield _Queries(head, first, rows, seen.first, keys)

    def key_vectors(self, block: _Queries) -> Iterator[Lanes]:
        for vector in loop(ceil_divide(block.keys, self.key_lanes), "vector"):
            yield Lanes(vector * self.key_lanes, self.key_lanes)

    def sum_over_keys(self) -> Sum:
        return Sum(self.widest // self.key_lanes, self.key_lanes)

    def kept(self, block: _Queries, row: Index, lanes: Lanes) -> Vec:
        query, keys = block.first + row, lanes + block.first_key
        return self.dropout_factor(block.head, query, keys)

    def compare(self, block: _Queries, left: Part, right: Matrix, name: str) -> Matrix:
        """The block's rows of `left`, times the columns of [D, S] that it sees."""
        out, size = self.by_key.matrix(name), (block.rows, self.size, block.keys)
        self.by_key(self.rows_of(left, block), right.from_corner(0, block.first_key), out, size)
        return out

    def probabilities(self, block: _Queries, keys: Matrix, drops: bool = False) -> Matrix:
        scores, per_row = self.compare(block, self.q, keys, "scores"), self.per_row
        # Each pass takes all rows before the next begins, so that their latencies overlap.
        for row in loop(block.rows, "row"):
            visible = self.keys_seen(block.first + row)
            peak = Variable(Vec.constant(-math.inf, width=self.key_lanes), "peak")
            for lanes in self.key_vectors(block):
                is_seen = self.is_among(lanes + block.first_key, visible)
                score = is_seen.select(scores.at(row).load(lanes), -math.inf).shared()
                scores.at(row).store(score, lanes)
                peak.set(peak.current.at_least(score))
            (per_row + row).store(peak.current.fold(Vec.at_least))
        for row in loop(block.rows, "row"):
            highest = (per_row + row).load()
            total = self.sum_over_keys()
            for lanes in self.key_vectors(block):
                exponent = (scores.at(row).load(lanes) - highest) * self.attention.scale
                weight = exponent.exp().shared()
                scores.at(row).store(weight, lanes)
                total.add(weight)
            (per_row + row).store(1 / total.across_lanes())
        for row in loop(block.rows, "row"):
            share = (per_row + row).load()
            for lanes in self.key_vectors(block):
                weight = scores.at(row).load(lanes) * share
                scores.at(row).store(
                    weight * self.kept(block, row, lanes) if drops else weight, lanes
                )
        return scores

    def mix(self, block: _Queries, weights: Matrix, source: Matrix, out: Part) -> None:
        """The block's weights, times the rows of [S, D] that it sees."""
        mixed, size = self.by_feature.matrix("mixed"), (block.rows, block.keys, self.size)
        self.by_feature(weights, source.below(block.first_key), mixed, size)
        copy_rows(mixed, self.rows_of(out, block), block.rows, self.size, self.worker.lanes)


def attend(team: Team) -> None:
    with team.subroutine() as worker:
        attend_in_blocks(worker)


def attend_in_blocks(worker: Worker) -> None:
    """Threads share blocks of queries, so even one head of one sample keeps several busy."""
    blocks = _Blocks(worker)
    drops = blocks.attention.dropout > 0
    units = blocks.units(blocks.block)
    for run in units.runs(worker.share(units.count), blocks.most_queries):
        blocks.turn_to(run.sample)
        keys, values = (blocks.matrix(part, run.image) for part in (blocks.k, blocks.v))
        keys_across = blocks.transposed("keys", keys)
        values = blocks.close_rows("value_rows", values)
        blocks.prefetch_next(run.image, blocks.q, blocks.k, blocks.v)
        for block in blocks.each(run.image, run.first, run.count):
            weights = blocks.probabilities(block, keys_across, drops)
            blocks.mix(block, weights, values, Part(blocks.results[0]))


def attend_back(team: Team) -> None:
    """Threads share heads of keys, so that one thread adds up all of a key's adjoint."""
    with team.subroutine() as worker:
        blocks = _Blocks(worker)
        units, adjoint = blocks.units(None), Part(blocks.operands[-1])
        for_queries, for_keys, for_values = blocks.parts(blocks.results)
        for sample, kv_head, *_ in units.runs(worker.share(units.count), 1):
            blocks.turn_to(sample)
            keys, values = (blocks.matrix(part, kv_head) for part in (blocks.k, blocks.v))
            keys_across = blocks.transposed("keys", keys)
            values_across = blocks.transposed("values", values)
            keys = blocks.close_rows("key_rows", keys)
            blocks.prefetch_next(kv_head, blocks.q, blocks.k, blocks.v, adjoint)
            key_sums = _KeySums(blocks, "key_sums", for_keys)
            value_sums = _KeySums(blocks, "value_sums", for_values)
            for block in blocks.each(kv_head, 0, ceil_divide(blocks.queries, blocks.block)):
                weights = blocks.probabilities(block, keys_across)
                slopes = blocks.compare(block, adjoint, values_across, "slopes")
                dropped = _through_softmax(blocks, block, weights, slopes)
                if blocks.is_wanted(for_queries):
                    blocks.mix(block, slopes, keys, for_queries)
                key_sums.add(block, slopes, blocks.q)
                value_sums.add(block, dropped, adjoint)
            key_sums.store(kv_head)
            value_sums.store(kv_head)


class _KeySums:
    """The adjoint of one head of keys or values, from zero. It does nothing if that is unwanted."""

    def __init__(self, blocks: _Blocks, name: str, result: Part) -> None:
        self.blocks, self.result, self.lanes = blocks, result, blocks.worker.lanes
        self.is_wanted = blocks.is_wanted(result)
        terms = blocks.most_queries * blocks.group
        self.product = Product(blocks.worker, blocks.widest, terms, blocks.size)
        if self.is_wanted:
            self.sums = self.product.matrix(name, blocks.most_keys + self.product.tile - 1)
            self.sums.start.clear(blocks.keys * self.sums.row, self.lanes)

    def add(self, block: _Queries, by_key: Matrix, by_feature: Part) -> None:
        if not self.is_wanted:
            return
        sums, tile = self.sums.below(block.first_key), self.product.tile
        right, size = self.blocks.rows_of(by_feature, block), self.blocks.size
        self.product(
            by_key.transposed, right, sums, (block.keys, block.rows, size), accumulate=True
        )
        # A ragged tile added stray products to the rows of keys that no query has seen yet.
        spoiled = ceil_divide(block.keys, tile) * tile - block.keys
        sums.at(block.keys).clear(spoiled * sums.row, self.lanes)

    def store(self, kv_head: Index) -> None:
        if self.is_wanted:
            out = self.blocks.matrix(self.result, kv_head)
            copy_rows(self.sums, out, self.blocks.keys, self.blocks.size, self.lanes)


def _through_softmax(blocks: _Blocks, block: _Queries, weights: Matrix, slopes: Matrix) -> Matrix:
    """Turn the adjoints of the weights after dropout into those of the unscaled scores.

    Gives those weights.
    """
    drops, per_row = blocks.attention.dropout > 0, blocks.per_row
    dropped = blocks.by_key.matrix("dropped") if drops else weights
    for row in loop(block.rows, "row"):
        total = blocks.sum_over_keys()
        for lanes in blocks.key_vectors(block):
            weight, slope = weights.at(row).load(lanes), slopes.at(row).load(lanes)
            if drops:
                factor = blocks.kept(block, row, lanes)
                slope = (slope * factor).shared()
                slopes.at(row).store(slope, lanes)
                dropped.at(row).store(weight * factor, lanes)
            total.add(weight * slope)
        (per_row + row).store(total.across_lanes())
    for row in loop(block.rows, "row"):
        mean = (per_row + row).load()
        for lanes in blocks.key_vectors(block):
            centred = (slopes.at(row).load(lanes) - mean) * blocks.attention.scale
            slopes.at(row).store(centred * weights.at(row).load(lanes), lanes)
    return dropped
