"""Attention. Queries are held, in the lanes of a vector, so their online softmax stays in its lane.

Threads share strips of queries, and their number changes no bit of the result.
"""

from __future__ import annotations

from compiler.kernels.attention import Part
from compiler.kernels.cpu.attention_blocks import Blocks, Span, Strip
from compiler.kernels.cpu.matrix import Matrix
from compiler.kernels.cpu.products import Factor
from compiler.kernels.cpu.team import Team, Worker
from compiler.kernels.cpu.units import Units
from compiler.tir.builder import Index, Interval, blocks, divide, let, loop, when
from compiler.tir.memory import Lanes, Variable, vectors
from compiler.tir.vector import LOWEST, Vec


def attend(team: Team) -> None:
    with team.subroutine() as worker:
        attend_in_blocks(worker)


def attend_in_blocks(worker: Worker) -> None:
    _Forward(worker).run()


class _Forward(Blocks):
    def __init__(self, worker: Worker) -> None:
        super().__init__(worker, holds_keys=False, held_matrices=2)
        # For each held query: its highest score so far, and the sum of weights relative to that.
        self.peaks = worker.scratch("held_peaks", self.block)
        self.totals = worker.scratch("held_totals", self.block)
        self.factors = worker.scratch("factors", self.width)
        self.result = Part(self.results[0])
        self.mixes = self.is_wanted(self.result)  # recomputation may want only the softmax

    def seen_by(self, first: Index, count: Index) -> Interval:
        return self.keys_seen(first, count)

    def run(self) -> None:
        units = Units(self.worker, (self.batch, self.attention.heads), self.lengths[:1], self.width)
        # Keys are staged again for each block, so a task gets at least a whole one.
        least = self.block if units.is_ragged else self.block // self.width
        share = self.worker.threads_grid(units.count, 1)[0]
        for run in units.runs(self.worker.cut(Interval(0, 1), share, least)[1], self.most_queries):
            self.turn_to(run.sample)
            for span in self.spans(Interval(run.first, run.first + run.count), self.queries):
                for block in blocks(*span, self.block):
                    self._run_block(run.image, Span(*block))

    def _run_block(self, head: Index, block: Span) -> None:
        queries = self.factor("queries", self.width, along=True)
        keys = self.factor("keys", self.chunk_rows, along=True)
        values = self.factor("values", self.chunk, down=True)
        for strip in self.strips(block):
            source = self.matrix(self.q, head, strip.first)
            self.stage(queries, source, strip.count, lambda _: Vec.constant(self.query_scale))
            self.hold("held_queries", strip, queries)
            for lanes in self.strip_lanes:
                self.peaks.store(LOWEST, lanes + strip.place)
                self.totals.store(0, lanes + strip.place)
        self.prefetch_after("held", head, block, self.q, *filter(self.is_wanted, [self.result]))
        kv_head = divide(head, self.group)[0]
        for first, count in blocks(*self.keys_seen(*block, multiple=self.chunk), self.chunk):
            for out, part in (keys, self.k), (values, self.v):
                self.stage(out, self.matrix(part, kv_head, first), count)
            self.prefetch_after("passing", kv_head, Span(first, count), self.k, self.v)
            for strip, met in self.meetings(block, Span(first, count)):
                row = met.first - first
                self._meet(head, strip, met, keys.along(row), values.down(row))
        for strip in self.strips(block):
            self._store(head, strip)

    def _meet(self, head: Index, strip: Strip, met: Span, keys: Matrix, values: Matrix) -> None:
        scores = self.compare("scores", keys, self.across("held_queries", strip), met.count)
        self.mask(scores, strip, met)
        weights = self._weigh(head, strip, met, scores, self._raise_peaks(strip, met, scores))
        if self.mixes:
            self._mix(strip, met, weights, values)

    def _mix(self, strip: Strip, met: Span, weights: Matrix, values: Matrix) -> None:
        sums = self.held_sums("mixed", strip)
        continues = met.first > self.keys_seen(strip.first).first
        for _ in when(continues):
            self._scale(strip, sums)
        self.to_held(weights.transposed, values, sums, (strip.count, met.count), continues)

    def _scale(self, strip: Strip, out: Matrix) -> None:
        """Store each query's sums times its factor."""
        sums = self.held_sums("mixed", strip)
        for row in loop(strip.count, "row"):
            factor = (self.factors + row).load()
            for lanes in vectors(self.size, self.lanes):
                out.at(row).store(sums.at(row).load(lanes) * factor, lanes)

    def _raise_peaks(self, strip: Strip, met: Span, scores: Matrix) -> list[Vec]:
        """Gives them, and leaves the factors by which the sums so far must shrink."""
        before = [self.peaks.load(lanes + strip.place) for lanes in self.strip_lanes]
        peaks = [Variable(one, "peak") for one in before]
        for row in loop(met.count, "row"):
            for lanes, peak in zip(self.strip_lanes, peaks, strict=True):
                peak.set(peak.current.at_least(scores.at(row).load(lanes)))
        for lanes, earlier, peak in zip(self.strip_lanes, before, peaks, strict=True):
            self.peaks.store(peak.current, lanes + strip.place)
            self.factors.store((earlier - peak.current).exp2_of_negative(), lanes)
        return [peak.current.shared() for peak in peaks]

    def _weigh(
        self, head: Index, strip: Strip, met: Span, scores: Matrix, peaks: list[Vec]
    ) -> Matrix:
        weights = Factor(self.form, None, scores)
        totals = [Variable(Vec.constant(0, width=peak.width), "total") for peak in peaks]

        def weigh(row: Index, lanes: Lanes, peak: Vec, total: Variable) -> Vec:
            weight = self.weight(scores.at(row).load(lanes) - peak)
            total.add(weight)
            if not self.attention.dropout:
                return weight
            return weight * self.kept(head, strip, met.first + row, lanes)

        for rows in weights.steps(met.count):
            each = list(zip(self.strip_lanes, peaks, totals, strict=True))
            made = [[weigh(row, *own) for own in each] for row in rows]
            weights.store(rows[0], self.strip_lanes, made)
        for lanes, total in zip(self.strip_lanes, totals, strict=True):
            earlier = self.totals.load(lanes + strip.place) * self.factors.load(lanes)
            self.totals.store(earlier + total.current, lanes + strip.place)
        return weights.down()

    def _store(self, head: Index, strip: Strip) -> None:
        for lanes in self.strip_lanes:
            self.factors.store(1 / self.totals.load(lanes + strip.place), lanes)
        if self.mixes:
            self._scale(strip, self.matrix(self.result, head, strip.first))
        if self.saves_softmax:
            peaks, shares = self.softmax_of(head, strip.first)
            for lanes in vectors(let(strip.count), self.strip_lanes[0].width):
                peaks.store(self.peaks.load(lanes + strip.place), lanes)
                shares.store(self.factors.load(lanes), lanes)
