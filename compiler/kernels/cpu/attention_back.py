"""Attention's gradients. Keys and values are held, and the queries of all their heads pass by.

Threads share heads of keys. If those are too few, each head's keys and queries are cut into parts,
and in round r part p of the keys meets part p + r of the queries. So every pair meets once, and no
two threads add to one adjoint in a round: nothing is computed twice, and no thread keeps a copy.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from compiler.kernels.attention import Part
from compiler.kernels.cpu.attention_blocks import Blocks, Span, Strip
from compiler.kernels.cpu.matrix import Matrix
from compiler.kernels.cpu.products import Factor, scratch_matrix
from compiler.kernels.cpu.team import Team, Worker, cheapest
from compiler.kernels.cpu.units import Units
from compiler.kernels.frame import CallSizes
from compiler.sizes import is_ragged
from compiler.tir import bfloat
from compiler.tir.builder import (
    Condition,
    Index,
    Interval,
    between,
    blocks,
    both,
    ceil_divide,
    choose,
    divide,
    equal,
    let,
    loop,
    maximum,
    minimum,
    round_up,
    when,
)
from compiler.tir.memory import Lanes, Pointer, Variable, vectors
from compiler.tir.vector import Vec

# Holding a key and storing its adjoints takes as long as meeting this many queries, in a profile.
_COST_OF_HOLDING = 24


def attend_back(team: Team) -> None:
    rounds = partial(_parts, team) if team.may_take_rounds else None
    with team.subroutine(rounds=rounds) as worker:
        _Backward(worker).run(*((rounds(worker), worker.round) if rounds else (1, 0)))


def _parts(team: Team, call: CallSizes) -> Index:
    """Of each head: as many as leave the busiest thread the least work."""
    shape = team.anchor.operands[0].shape
    heads, queries = call.longest(shape[0]) * team.primitive.kv_heads, call.longest(shape[1])

    def cost(parts: Index) -> Vec:
        # Shares of unequal heads may be a whole part too long.
        most = ceil_divide(heads * parts, call.threads) + is_ragged(shape[1])
        return Vec.index(most * (ceil_divide(queries, parts) + _COST_OF_HOLDING))

    return cheapest(minimum(call.threads, ceil_divide(queries, _COST_OF_HOLDING)), cost)


class _Chunk(NamedTuple):
    """Some queries of one head, staged."""

    head: Index
    first: Index
    queries: Factor
    adjoints: Factor  # over the softmax's totals, so that the weights need not be
    sums: Matrix  # the queries' adjoints


class _Backward(Blocks):
    def __init__(self, worker: Worker) -> None:
        super().__init__(worker, holds_keys=True, held_matrices=5)
        self.mixed, self.adjoint = (Part(value) for value in self.operands[-2:])
        self.for_queries, self.for_keys, self.for_values = self.parts(self.results)
        self.wants_scores = self.is_wanted(self.for_queries) or self.is_wanted(self.for_keys)
        # For each query of a chunk: its highest score, and the mean of its weights' adjoints.
        self.peaks, self.means = (worker.scratch(name, self.chunk) for name in ("peaks", "means"))

    def seen_by(self, first: Index, count: Index) -> Interval:
        return self.queries_seeing(first, count)

    def run(self, parts: Index, round: Index) -> None:
        units = Units(self.worker, (self.batch, self.attention.kv_heads), self.lengths[:1])
        for run in units.runs(self.worker.share(units.count), self.most_queries):
            self.turn_to(run.sample)
            # A query's adjoint that is made in one go need not be cleared first.
            visits = let(parts * ceil_divide(self.keys, self.block), "visits")
            self.is_only_visit, self.is_first_round = equal(visits, 1), equal(round, 0)
            first, last = (
                ceil_divide(edge * parts, self.queries)
                for edge in (run.first, run.first + run.count)
            )
            for part in between(first, last, "part"):
                keys = self._part(part, parts, self.keys)
                queries = self._part(divide(part + round, parts)[1], parts, self.queries)
                for _ in when(
                    both(self.is_wanted(self.for_queries), self.is_first_round, visits > 1)
                ):
                    self._clear_queries(run.image, queries)
                for span in self.spans(keys, self.keys):
                    for block in blocks(*span, self.block):
                        self._run_block(run.image, Span(*block), queries)

    def _part(self, part: Index, parts: Index, length: Index) -> Interval:
        strips = ceil_divide(length, self.width)
        return Interval(*(let(divide(edge * strips, parts)[0]) for edge in (part, part + 1)))

    def _clear_queries(self, kv_head: Index, part: Interval) -> None:
        out = self.matrix(self.for_queries, kv_head * self.group)
        for span in self.spans(part, self.queries):
            for row in between(*span, "row"):
                out.at(row).clear(self.group * self.size, self.lanes)

    def _held_results(self) -> list[tuple[str, Part, Vec]]:
        """With the name of their sums, and what those must be multiplied by."""
        keys = "key_sums", self.for_keys, self.unless_keys_are_lone(math.log(2))
        values = "value_sums", self.for_values, Vec.constant(1)
        return [one for one in (keys, values) if self.is_wanted(one[1])]

    def _held_keys(self, strip: Strip) -> Factor:
        wants_rows = self.is_wanted(self.for_queries)
        keys = self.factor("keys", self.block, along=True, down=wants_rows)
        return keys.below(strip.place)

    def _run_block(self, kv_head: Index, block: Span, queries: Interval) -> None:
        for strip in self.strips(block):
            held = [("held_keys", self.k, self._held_keys(strip))]
            if self.wants_scores:
                held.append(("held_values", self.v, self.factor("values", self.width, along=True)))
            for name, part, staged in held:
                self.stage(staged, self.matrix(part, kv_head, strip.first), strip.count)
                self.hold(name, strip, staged)
            for name, *_ in self._held_results():
                sums = self.held_sums(name, strip)
                sums.start.clear(self.width * sums.row, self.lanes)
        results = (result for _, result, _ in self._held_results())
        self.prefetch_after("held", kv_head, block, self.k, self.v, *results)
        for head, span in self._chunks(kv_head, block, queries):
            chunk = self._stage_chunk(head, span)
            wanted = filter(self.is_wanted, [self.for_queries])
            self.prefetch_after("passing", head, span, self.q, self.adjoint, self.mixed, *wanted)
            for strip, met in self.meetings(block, span):
                self._meet(chunk, strip, met)
            if self.is_wanted(self.for_queries):
                out = self.matrix(self.for_queries, head, span.first)
                scale = self.unless_keys_are_lone(self.attention.scale)
                self._add(chunk.sums, out, span.count, scale, self.is_only_visit)
        for strip in self.strips(block):
            for name, result, scale in self._held_results():
                out = self.matrix(result, kv_head, strip.first)
                self._add(self.held_sums(name, strip), out, strip.count, scale, self.is_first_round)

    def _chunks(self, kv_head: Index, block: Span, part: Interval) -> Iterator[tuple[Index, Span]]:
        seen = self.queries_seeing(*block)
        for head in between(kv_head * self.group, (kv_head + 1) * self.group, "head"):
            for span in self.spans(part, self.queries):
                first = let(maximum(span.first, seen.first), "first")
                last = maximum(minimum(span.last, seen.last), first)
                for chunk in blocks(first, last, self.chunk):
                    yield head, Span(*chunk)

    def _stage_chunk(self, head: Index, span: Span) -> _Chunk:
        rows, (first, count) = self.chunk_rows, span
        queries = self.factor("queries", rows, along=True, down=self.is_wanted(self.for_keys))
        adjoints = self.factor("adjoints", rows, along=True, down=self.is_wanted(self.for_values))
        peaks, shares = self.softmax_of(head, first)
        own, mixed = (self.matrix(part, head, first) for part in (self.adjoint, self.mixed))
        source = self.matrix(self.q, head, first)
        self.stage(queries, source, count, lambda _: Vec.constant(self.query_scale))
        self.stage(adjoints, own, count, lambda row: (shares + row).load())
        for row in loop(ceil_divide(count, self.step) * self.step, "row"):
            query = let(minimum(row, count - 1), "query")
            (self.peaks + row).store((peaks + query).load())
            if self.wants_scores:
                mean = self._mean(own.at(query), (shares + query).load(), mixed.at(query))
                (self.means + row).store(mean)
        sums = self.sums("query_sums", rows)
        if self.is_wanted(self.for_queries):
            sums.start.clear(count * sums.row, self.lanes)
        return _Chunk(head, first, queries, adjoints, sums)

    def _mean(self, adjoint: Pointer, share: Vec, mixed: Pointer) -> Vec:
        """The adjoint is rounded as the products round it, so what all values share cancels."""
        total = Variable(Vec.constant(0, width=self.lanes), "total")
        for own in vectors(self.size, self.lanes):
            lanes = own.widened(self.lanes)
            term = adjoint.load(lanes) * share
            total.add((bfloat.rounded(term) if self.step > 1 else term) * mixed.load(lanes))
        return total.current.fold(Vec.__add__)

    def _meet(self, chunk: _Chunk, strip: Strip, met: Span) -> None:
        row = let(met.first - chunk.first, "row")
        weights, slopes = self._through_softmax(chunk, strip, met, row)
        size = strip.count, met.count
        if self.is_wanted(self.for_values):
            sums = self.held_sums("value_sums", strip)
            self.to_held(weights.down().transposed, chunk.adjoints.down(row), sums, size, True)
        if self.is_wanted(self.for_keys):
            sums = self.held_sums("key_sums", strip)
            self.to_held(slopes.down().transposed, chunk.queries.down(row), sums, size, True)
        if self.is_wanted(self.for_queries):
            # A last tile would add stray products to the rows of queries that this strip misses.
            for spare in loop(self.to_passing.spare if self.attention.window else 0, "row"):
                slopes.along(met.count + spare).start.clear(slopes.along().row, self.lanes)
            keys, size = self._held_keys(strip).down(), (met.count, strip.count)
            self.to_passing(slopes.along(), keys, chunk.sums.below(row), size, True)

    def _through_softmax(
        self, chunk: _Chunk, strip: Strip, met: Span, first: Index
    ) -> tuple[Factor, Factor]:
        """The weights after dropout, and the adjoints of the scores."""
        keys, values = (self.across(name, strip) for name in ("held_keys", "held_values"))
        scores = self.compare("scores", chunk.queries.along(first), keys, met.count)
        self.mask(scores, strip, met)
        weights = slopes = Factor(self.form, None, scores)
        if self.wants_scores:
            raw = self.compare("slopes", chunk.adjoints.along(first), values, met.count)
            slopes = Factor(self.form, self._paired_slopes(), raw)

        def weight_and_slope(row: Index, lanes: Lanes) -> tuple[Vec, Vec]:
            peak, mean = ((one + first + row).load() for one in (self.peaks, self.means))
            weight = self.weight(scores.at(row).load(lanes) - peak)
            slope = raw.at(row).load(lanes) if self.wants_scores else weight
            if not self.attention.dropout:
                return weight, ((slope - mean) * weight).shared()
            kept = self.kept(chunk.head, strip, met.first + row, lanes)
            return weight * kept, ((slope * kept - mean) * weight).shared()

        for rows in weights.steps(met.count):
            made = [[weight_and_slope(row, lanes) for lanes in self.strip_lanes] for row in rows]
            for number, out in enumerate([weights, slopes][: 1 + self.wants_scores]):
                out.store(rows[0], self.strip_lanes, [[one[number] for one in row] for row in made])
        # An odd last key is paired with itself.
        for _ in when(self.wants_scores and self.step > 1 and divide(strip.count, 2)[1] > 0):
            for row in loop(met.count, "row"):
                word = slopes.along(row).start + divide(strip.count, 2)[0]
                word.store(word.load().masked_bits(0xFFFF))
        return weights, slopes

    def _paired_slopes(self) -> Matrix | None:
        if self.step == 1:
            return None
        words = round_up(self.width // 2, self.lanes)
        return scratch_matrix(self.worker, "paired_slopes", self.chunk_rows, words)

    def _add(self, sums: Matrix, out: Matrix, rows: Index, scale: Vec, is_first: Condition) -> None:
        kept_bits = Vec.index(let(choose(is_first, 0, -1)))
        for row in loop(rows, "row"):
            for lanes in vectors(self.size, self.lanes):
                earlier = out.at(row).load(lanes).masked_bits(kept_bits)
                out.at(row).store(sums.at(row).load(lanes) * scale + earlier, lanes)
