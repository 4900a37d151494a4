"""Attention, one head of one sample at a time, for a block of queries at a time.

Scores exist only in scratch memory, and a causal block skips the keys that come after it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from compiler.kernels.cpu.matrix import Matrix, Product, copy_rows, copy_transposed
from compiler.kernels.cpu.team import Team, Worker
from compiler.kernels.tiling import FLOAT_BYTES, even_block
from compiler.optimise.graph import Value
from compiler.sizes import largest
from compiler.tir.builder import Index, between, blocks, ceil_divide, divide, let, loop, round_up
from compiler.tir.memory import Lanes, Variable, vector_width
from compiler.tir.summation import Sum
from compiler.tir.vector import Vec


class _Heads:
    """What the forward and backward kernels share."""

    def __init__(self, worker: Worker) -> None:
        self.worker, attention = worker, worker.team.primitive
        self.packed = worker.team.anchor.operands[0]
        batch, time, columns = self.packed.shape
        self.heads, self.is_causal = attention.heads, attention.causal
        self.width = largest(columns) // 3
        self.size = self.width // self.heads
        self.scale = self.size**-0.5
        self.batch, self.time, self.most_time = worker.size(batch), worker.size(time), largest(time)
        most_queries = min(max(worker.target.l1 // 2 // (self.most_time * FLOAT_BYTES), 12), 36)
        self.block = even_block(self.most_time, most_queries, min(4, self.most_time))
        step = 2 * worker.lanes if self.is_causal else None
        self.by_key = Product(worker, self.block, self.size, self.most_time, step)
        self.by_feature = Product(worker, self.block, self.most_time, self.size)
        self.key_lanes = self.by_key.lanes[0].width
        worker.team.may_overread(
            12 * max(3 * self.width, self.by_key.columns) + self.by_feature.columns
        )

    def each(self) -> Iterator[tuple[Index, Index]]:
        for task in between(*self.worker.share(self.batch * self.heads), "head"):
            yield divide(task, self.heads)

    def head(self, value: Value, sample: Index, head: Index, part: int = 0) -> Matrix:
        columns = largest(value.type.columns)
        start = sample * self.time * columns + part * self.width + head * self.size
        return Matrix((self.worker.pointer(value) + start).shared(), columns)

    def transposed(self, name: str, source: Matrix) -> Matrix:
        width = vector_width(self.size, self.worker.lanes)
        out = self.by_key.matrix(name, round_up(self.size, width))
        copy_transposed(source, out, self.time, self.size, (self.key_lanes, width))
        return out

    def query_blocks(self) -> Iterator[tuple[Index, Index, Index]]:
        """The first query, how many there are, and how many keys they see."""
        for first, count in blocks(0, self.time, self.block):
            yield first, count, let(first + count if self.is_causal else self.time, "keys")

    def key_vectors(self, keys: Index) -> Iterator[Lanes]:
        for vector in loop(ceil_divide(keys, self.key_lanes), "vector"):
            yield Lanes(vector * self.key_lanes, self.key_lanes)

    def sum_over_keys(self) -> Sum:
        return Sum(self.most_time // self.key_lanes, self.key_lanes)

    def probabilities(
        self, queries: Matrix, keys: Matrix, first: Index, count: Index, seen: Index
    ) -> Matrix:
        scores = self.by_key.matrix("scores")
        per_row = self.worker.scratch("per_row", self.block)
        self.by_key(queries.below(first), keys, scores, (count, self.size, seen))
        # Each pass takes all rows before the next begins, so that their latencies overlap.
        for row in loop(count, "row"):
            visible = Vec.index(first + row + 1 if self.is_causal else seen)
            peak = Variable(Vec.constant(-math.inf, width=self.key_lanes), "peak")
            for lanes in self.key_vectors(seen):
                score = (
                    (lanes.columns < visible).select(scores.at(row).load(lanes), -math.inf).shared()
                )
                scores.at(row).store(score, lanes)
                peak.set(peak.current.at_least(score))
            (per_row + row).store(peak.current.fold(Vec.at_least))
        for row in loop(count, "row"):
            highest = (per_row + row).load()
            total = self.sum_over_keys()
            for lanes in self.key_vectors(seen):
                weight = ((scores.at(row).load(lanes) - highest) * self.scale).exp().shared()
                scores.at(row).store(weight, lanes)
                total.add(weight)
            (per_row + row).store(1 / total.across_lanes())
        for row in loop(count, "row"):
            share = (per_row + row).load()
            for lanes in self.key_vectors(seen):
                scores.at(row).store(scores.at(row).load(lanes) * share, lanes)
        return scores

    def mix(self, weights: Matrix, source: Matrix, out: Matrix, count: Index, seen: Index) -> None:
        mixed = self.by_feature.matrix("mixed")
        self.by_feature(weights, source, mixed, (count, seen, self.size))
        copy_rows(mixed, out, count, self.size, self.worker.lanes)


def attend(team: Team) -> None:
    with team.subroutine() as worker:
        heads = _Heads(worker)
        for sample, head in heads.each():
            queries, keys, values = (
                heads.head(heads.packed, sample, head, part) for part in range(3)
            )
            out = heads.head(team.anchor.results[0], sample, head)
            keys_across = heads.transposed("keys", keys)
            for first, count, seen in heads.query_blocks():
                weights = heads.probabilities(queries, keys_across, first, count, seen)
                heads.mix(weights, values, out.below(first), count, seen)


def attend_back(team: Team) -> None:
    with team.subroutine() as worker:
        heads = _Heads(worker)
        size, time = heads.size, heads.time
        per_key = Product(worker, heads.most_time, heads.most_time, size)
        key_sums, value_sums = per_key.matrix("key_sums"), per_key.matrix("value_sums")
        slopes = heads.by_key.matrix("slopes")
        for sample, head in heads.each():
            queries, keys, values = (
                heads.head(heads.packed, sample, head, part) for part in range(3)
            )
            outs = [heads.head(team.anchor.results[0], sample, head, part) for part in range(3)]
            adjoint = heads.head(team.anchor.operands[1], sample, head)
            keys_across, values_across = (
                heads.transposed("keys", keys),
                heads.transposed("values", values),
            )
            for sums in (key_sums, value_sums):
                sums.start.clear(time * sums.row, worker.lanes)
            for first, count, seen in heads.query_blocks():
                weights = heads.probabilities(queries, keys_across, first, count, seen)
                heads.by_key(adjoint.below(first), values_across, slopes, (count, size, seen))
                _through_softmax(heads, weights, slopes, count, seen)
                heads.mix(slopes, keys, outs[0].below(first), count, seen)
                for left, right, sums in (
                    (slopes, queries, key_sums),
                    (weights, adjoint, value_sums),
                ):
                    _add_per_key(per_key, left, right.below(first), sums, (seen, count, size))
            copy_rows(key_sums, outs[1], time, size, worker.lanes)
            copy_rows(value_sums, outs[2], time, size, worker.lanes)


def _add_per_key(
    product: Product, left: Matrix, right: Matrix, sums: Matrix, size: tuple[Index, Index, Index]
) -> None:
    product(left.transposed, right, sums, size, accumulate=True)
    # A ragged tile added stray products to the rows of keys that no query has seen yet.
    seen = size[0]
    spoiled = ceil_divide(seen, product.tile) * product.tile - seen
    sums.at(seen).clear(spoiled * sums.row, product.worker.lanes)


def _through_softmax(
    heads: _Heads, weights: Matrix, slopes: Matrix, count: Index, seen: Index
) -> None:
    """Turn the probabilities' adjoints into those of the unscaled scores."""
    per_row = heads.worker.scratch("per_row", heads.block)
    for row in loop(count, "row"):
        total = heads.sum_over_keys()
        for lanes in heads.key_vectors(seen):
            total.add(weights.at(row).load(lanes) * slopes.at(row).load(lanes))
        (per_row + row).store(total.across_lanes())
    for row in loop(count, "row"):
        mean = (per_row + row).load()
        for lanes in heads.key_vectors(seen):
            centred = (slopes.at(row).load(lanes) - mean) * heads.scale
            slopes.at(row).store(centred * weights.at(row).load(lanes), lanes)
