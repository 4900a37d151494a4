"""Attention over a cache of keys and values, which it first extends.

Several queries go through the usual blocks. A lone one is bound by reading the cache, so threads
share its keys, each streams its own once for all heads, and their partial softmaxes are merged.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from compiler.kernels.attention import Heads, Part
from compiler.kernels.cpu.attention import attend_in_blocks
from compiler.kernels.cpu.matrix import Matrix, copy_rows
from compiler.kernels.cpu.prefetch import LINE_FLOATS
from compiler.kernels.cpu.team import Team, Worker
from compiler.kernels.cpu.tile import Depth, Form, Rows, multiply
from compiler.kernels.samples import Sample
from compiler.kernels.tiling import most_rows
from compiler.tir.builder import (
    Index,
    Interval,
    between,
    blocks,
    both,
    branch,
    ceil_divide,
    equal,
    let,
    loop,
    minimum,
    round_up,
    when,
)
from compiler.tir.memory import Lanes, Pointer, Variable, strips, vectors
from compiler.tir.summation import Sum
from compiler.tir.vector import Vec

_VALUES_IN_BLOCK = 16  # rows, whose lines are all used before the next block's
_FLOATS_AHEAD = 1024  # at least, of what is being read: about the memory's latency


def attend_cached(team: Team) -> None:
    team.most_tasks = 1  # most calls bring one token, however many there is room for
    with team.subroutine() as worker:
        cache = _Cache(worker)
        for is_lone in branch(equal(cache.queries, 1)):
            if is_lone:
                cache.attend_to_own_keys()
            else:
                cache.extend(worker.share(cache.queries))
    with team.subroutine() as worker:
        cache = _Cache(worker)
        for is_lone in branch(equal(cache.queries, 1)):
            if is_lone:
                cache.merge()
            else:
                attend_in_blocks(worker)


class _Cache(Heads):
    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self.worker, self.heads = worker, self.attention.heads
        self.turn_to(Sample(worker, 0))
        self.q, self.k, self.v = self.parts(self.operands)
        self.pitch = self.k.pitch
        # As many heads of one group as a tile can take, with two vectors for each.
        room = most_rows(worker.target, 2)
        self.tile = max(count for count in range(1, room + 1) if self.group % count == 0)
        self.vectors = max(n for n in (2, 4, 8) if most_rows(worker.target, n) >= self.tile)
        self.score_pitch = round_up(self.most_seen(1, 1), worker.lanes)
        # For each head, of this thread's keys: the highest score, and sums weighted relative to it.
        self.peaks = worker.partial("peaks", self.heads)
        self.totals = worker.partial("totals", self.heads)
        self.sums = worker.partial("sums", self.heads * self.size)
        worker.team.may_overread(self.vectors * self.pitch)

    def extend(self, tokens: Interval) -> None:
        for cached, (tensor, column) in zip(
            (self.k, self.v), self.worker.team.primitive.new_columns, strict=True
        ):
            new = Part(self.operands[tensor], column)
            source = Matrix(self.start(new, 0), new.pitch).below(tokens.first)
            out = Matrix(self.start(cached, 0), self.pitch).below(self.offset + tokens.first)
            copy_rows(source, out, tokens.last - tokens.first, self.pitch, self.worker.lanes)

    def attend_to_own_keys(self) -> None:
        seen = self.keys_seen(0)
        share = self.worker.share(ceil_divide(seen.last - seen.first, self.vectors))
        first, last = (let(minimum(seen.first + edge * self.vectors, seen.last)) for edge in share)
        for _ in when(both(first < last, equal(last, seen.last))):
            self.extend(Interval(0, 1))
        count = let(last - first, "keys")
        scores = self.worker.scratch("own_scores", self.heads * self.score_pitch)
        self._compare(self.start(self.k, 0) + first * self.pitch, count, scores)
        self._weigh(scores, count)
        self._mix(self.start(self.v, 0) + first * self.pitch, count, scores)

    def _tiles(self) -> Iterator[tuple[Index, Index]]:
        """Loop over the heads, giving each tile's first, and the column of its keys."""
        for kv_head in loop(self.attention.kv_heads, "kv_head"):
            for tile in loop(self.group // self.tile, "tile"):
                yield let(kv_head * self.group + tile * self.tile, "head"), kv_head * self.size

    def _prefetch(self, rows: Pointer, block: int, steps: int) -> Callable[[], None]:
        """Tiles read across a block of rows, so their `steps` fetch a later block in order."""
        lead = round_up(_FLOATS_AHEAD, block * self.pitch)
        ahead = Variable(Vec.index(lead), "ahead")
        floats = -(-block * self.pitch // (steps * self.heads // self.tile))

        def prefetch() -> None:
            for line in range(0, floats, LINE_FLOATS):
                (rows + ahead.current.expr + line).prefetch()
            ahead.add(floats)

        return prefetch

    def _compare(self, keys: Pointer, count: Index, scores: Pointer) -> None:
        width = math.gcd(self.size, self.worker.lanes)
        block, steps = min(self.vectors, width), self.size // width
        columns = [Lanes(key * self.pitch, width) for key in range(block)]
        rows = Rows(self.tile, self.tile, self.size, self.score_pitch)
        for first, _ in blocks(0, count, block):
            own = (keys + first * self.pitch).shared()
            prefetch = self._prefetch(own, block, steps)
            for head, column in self._tiles():
                multiply(
                    self.start(self.q, head),
                    own + column,
                    scores + head * self.score_pitch + first,
                    [rows],
                    [Depth(steps, width, width)],
                    columns,
                    form=Form.TERMS,
                    prefetch=prefetch,
                )

    def _weigh(self, scores: Pointer, count: Index) -> None:
        """Turn the scores into weights, of which the greatest is 1."""
        width = self.worker.lanes
        for head in loop(self.heads, "head"):
            own = (scores + head * self.score_pitch).shared()
            peak = Variable(Vec.constant(-math.inf, width=width), "peak")
            for lanes in vectors(count, width):
                peak.set(peak.current.at_least(lanes.filled(own.load(lanes), -math.inf)))
            (self.peaks + head).store(peak.current.fold(Vec.at_least))
        for head in loop(self.heads, "head"):
            own, highest = (scores + head * self.score_pitch).shared(), (self.peaks + head).load()
            total = Sum(self.score_pitch // width, width)
            for lanes in vectors(count, width):
                weight = lanes.filled(self._relative(own.load(lanes), highest), 0).shared()
                own.store(weight, Lanes(lanes.start, width))
                total.add(weight)
            (self.totals + head).store(total.across_lanes())

    def _relative(self, score: Vec, highest: Vec) -> Vec:
        return ((score - highest) * self.attention.scale).exp()

    def _mix(self, values: Pointer, count: Index, weights: Pointer) -> None:
        lanes = self.worker.lanes
        self.sums.clear(self.heads * self.size, lanes)
        steps = _VALUES_IN_BLOCK * -(-self.size // (lanes * self.vectors))
        for first, rows in blocks(0, count, _VALUES_IN_BLOCK):
            own = (values + first * self.pitch).shared()
            prefetch = self._prefetch(own, _VALUES_IN_BLOCK, steps)
            for head, column in self._tiles():
                for strip in strips(self.size, lanes, self.vectors):
                    multiply(
                        weights + head * self.score_pitch + first,
                        own + column,
                        self.sums + head * self.size,
                        [Rows(self.tile, self.tile, self.score_pitch, self.size)],
                        [Depth(rows, 1, self.pitch, _VALUES_IN_BLOCK)],
                        strip,
                        accumulate=True,
                        whole_sum=self.score_pitch,
                        prefetch=prefetch,
                    )

    def merge(self) -> None:
        worker = self.worker
        for head in between(*worker.share(self.heads), "head"):
            peak, total = Variable(Vec.constant(-math.inf)), Variable(Vec.constant(0))
            for theirs in worker.each_tasks(self.peaks + head):
                peak.set(peak.current.at_least(theirs.load()))
            out = self.start(Part(self.results[0]), head)
            out.clear(self.size, worker.lanes)
            for theirs in worker.each_tasks(self.peaks):
                factor = self._relative((theirs + head).load(), peak.current).shared()
                total.add((self.totals + theirs.offset + head).load() * factor)
                sums = self.sums + theirs.offset + head * self.size
                for lanes in vectors(self.size, worker.lanes):
                    out.add(sums.load(lanes) * factor, lanes)
            for lanes in vectors(self.size, worker.lanes):
                out.store(out.load(lanes) / total.current, lanes)
