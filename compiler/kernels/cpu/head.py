"""Pools a wide head's scores by an online softmax, one chunk of classes after another.

Scores are [classes, rows] here, with the rows that count in the lanes of a vector. So the softmax
never looks across lanes, and both products read the weights as they lie, one number at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from compiler.kernels.cpu.head_blocks import HeadBlocks
from compiler.kernels.cpu.matrix import Matrix, copy_transposed
from compiler.kernels.cpu.team import Team, Worker
from compiler.optimise.graph import Value
from compiler.sizes import largest, most_elements
from compiler.tir.builder import (
    Index,
    Interval,
    between,
    blocks,
    ceil_divide,
    divide,
    equal,
    let,
    loop,
    minimum,
    round_up,
    when,
)
from compiler.tir.memory import Lanes, Variable, vectors
from compiler.tir.vector import LOWEST, Vec

# Staging a weight waits for memory, which so many vectors of rows make a small part of its work.
_VECTORS_IN_BLOCK = 64
_NEGLIGIBLE = 1e-30  # beside a part's peak. It stands in for a total of 0, which has no mean


def pool_scores(team: Team) -> None:
    """Threads share parts and rows, and write no result together, so their number changes none."""
    with team.subroutine() as worker:
        _Pooling(worker).run()


class _Strip(NamedTuple):
    """As many rows as a tile is wide."""

    first: Index  # among those that count
    rows: Index
    place: Index  # in the block


class _Pooling(HeadBlocks):
    def __init__(self, worker: Worker) -> None:
        super().__init__(worker, worker.team.anchor.operands)
        self.written = [one for one in worker.team.anchor.results if one in worker.kernel.writes]
        self.pooled, self.peaks, self.best, *means = worker.team.anchor.results
        self.means = {
            value: range(start, start + filter.inputs)
            for value, start, filter in zip(means, self.starts, self.head.filters, strict=True)
            if value in self.written
        }
        wanted = [input for own in self.means.values() for input in own]
        self.mixed_inputs = range(wanted[0], wanted[-1] + 1) if wanted else range(0)
        self.block = round_up(min(self.most_rows, _VECTORS_IN_BLOCK * self.lanes), self.width)
        self.by_row = self.matrix("by_row", self.width, round_up(self.inputs, self.lanes))
        scores = worker.scratch("scores", self.with_room(self.chunk) * self.width)
        self.scores = Matrix(scores, self.width)
        self.peak, self.total, self.picked = (
            worker.scratch(name, self.block) for name in ("peak", "total", "picked")
        )
        self.choice = worker.scratch("choice", self.block, "int32")

    def run(self) -> None:
        head, lanes = self.head, self.lanes
        self._clear_rows_left_out()
        parts, row_vectors = self.worker.share_grid(head.parts, ceil_divide(self.counted, lanes))
        start, stop = (minimum(edge * lanes, self.counted) for edge in row_vectors)
        for block in blocks(start, stop, self.block):
            for strip in self._strips_of(*block):
                self._stage(strip)
            for part in between(*parts, "part"):
                for strip in self._strips_of(*block):
                    self._begin(strip)
                for first, count in self.chunks(part, Interval(0, head.part // head.granule)):
                    self._take_chunk(block, first, count)
                for strip in self._strips_of(*block):
                    self._store_scores(strip, part)
                    self._store_means(strip, part)

    def _clear_rows_left_out(self) -> None:
        worker, labels = self.worker, self.operands.labels
        for row in between(*worker.share(worker.count(labels.shape)), "row"):
            for _ in when(((worker.pointer(labels) + row).load() < 0).expr):
                for value in self.written:
                    size = most_elements(value.shape[len(labels.shape) :])
                    (worker.pointer(value) + row * size).clear(size, self.lanes)

    def _strips_of(self, first: Index, rows: Index) -> Iterator[_Strip]:
        for place, count in blocks(0, rows, self.width):
            yield _Strip(first + place, count, place)

    def _across(self, name: str, strip: _Strip, inputs: int) -> Matrix:
        """The strip's own [inputs, rows]."""
        room = self.with_room(inputs)
        return Matrix(self.worker.scratch(name, room * self.block) + strip.place * room, self.width)

    def _inputs(self, strip: _Strip) -> Matrix:
        return self._across("inputs", strip, self.inputs)

    def _mixed(self, strip: _Strip) -> Matrix:
        """The weights so far, each times its exponential."""
        return self._across("mixed", strip, len(self.mixed_inputs))

    def _vectors(self, strip: _Strip) -> Iterator[Lanes]:
        for vector in loop(ceil_divide(strip.rows, self.lanes), "vector"):
            yield Lanes(let(vector * self.lanes), self.lanes)

    def _stage(self, strip: _Strip) -> None:
        self.stage_inputs(self.by_row, strip.first, strip.rows)
        square = self.lanes, self.lanes
        copy_transposed(self.by_row, self._inputs(strip), strip.rows, self.inputs, square)
        self.summed_down(self._inputs(strip), self.inputs, self.width)

    def _begin(self, strip: _Strip) -> None:
        for lanes in self._vectors(strip):
            self.peak.store(LOWEST, lanes + strip.place)
            for running in (self.total, self.picked, self.choice):
                running.store(0, lanes + strip.place)
        if self.means:
            self._mixed(strip).start.clear(len(self.mixed_inputs) * self.width, self.lanes)

    def _take_chunk(self, block: tuple[Index, Index], first: Index, count: Index) -> None:
        mixed = len(self.mixed_inputs)
        if self.means:
            own = self.weights.below(self.mixed_inputs.start)
            values = self.summed_along(own, (mixed, count), (mixed, self.chunk))
        keys = self.summed_down(self.weights, self.inputs, count).transposed
        for strip in self._strips_of(*block):
            size = count, self.inputs, strip.rows
            self.multiply(keys, self._inputs(strip), self.scores, size, (self.chunk, self.inputs))
            for lanes in self._vectors(strip):
                peak = self._raise_peak(strip, lanes, first, count)
                self._exponentiate(strip, lanes, first, count, peak)
            if self.means:
                shares, size = (
                    self.summed_down(self.scores, count, self.width),
                    (mixed, count, strip.rows),
                )
                most = mixed, self.head.part
                self.multiply(values, shares, self._mixed(strip), size, most, accumulate=True)

    def _raise_peak(self, strip: _Strip, lanes: Lanes, first: Index, count: Index) -> Vec:
        """Add the bias, and scale the sums so far to suit the highest score, which it gives."""
        own = lanes + strip.place
        before = self.peak.load(own)
        peak, choice = Variable(before, "peak"), Variable(self.choice.load(own), "choice")
        for column in loop(count, "class"):
            score = self.scores.at(column).load(lanes)
            if bias := self.operands.bias:
                score = (score + (self.worker.pointer(bias) + first + column).load()).shared()
                self.scores.at(column).store(score, lanes)
            choice.set((score > peak.current).select(Vec.index(first + column), choice.current))
            peak.set(peak.current.at_least(score))
        self.peak.store(peak.current, own)
        self.choice.store(choice.current, own)
        factor = (before - peak.current).exp().shared()
        self.total.store(self.total.load(own) * factor, own)
        for _ in when(bool(self.means) and (factor.fold(Vec.at_most) < 1).expr):
            for input in loop(len(self.mixed_inputs), "input"):
                sums = self._mixed(strip).at(input)
                sums.store(sums.load(lanes) * factor, lanes)
        return peak.current.shared()

    def _exponentiate(
        self, strip: _Strip, lanes: Lanes, first: Index, count: Index, peak: Vec
    ) -> None:
        """The label's score is set aside, and counts as 0 among the others."""
        own, labels = lanes + strip.place, self.labels.load(lanes + strip.first)
        picked = Variable(self.picked.load(own), "picked")
        total = Variable(Vec.constant(0, width=self.lanes), "total")
        for column in loop(count, "class"):
            score = self.scores.at(column).load(lanes)
            is_label = labels.equals(Vec.index(first + column))
            picked.set(is_label.select(score, picked.current))
            share = is_label.select(0, (score - peak).exp()).shared()
            self.scores.at(column).store(share, lanes)
            total.add(share)
        self.picked.store(picked.current, own)
        self.total.add(total.current, own)

    def _store_scores(self, strip: _Strip, part: Index) -> None:
        for row in loop(strip.rows, "row"):
            rank, place = let(strip.first + row), let(strip.place + row)
            store = partial(self._store, rank)
            store(self.pooled, 1 + part, self._total(place).log())
            store(self.peaks, 1 + part, (self.peak + place).load())
            store(self.best, part, (self.choice + place).load())
            label = (self.labels + rank).load().expr
            for _ in when(equal(divide(label, self.head.part)[0], part)):
                store(self.pooled, 0, 0)
                store(self.peaks, 0, (self.picked + place).load())

    def _store(self, rank: Index, value: Value, column: Index, number: Vec | float) -> None:
        if value in self.written:
            (self.row(value, rank, largest(value.type.columns)) + column).store(number)

    def _total(self, place: Index) -> Vec:
        return (self.total + place).load().at_least(_NEGLIGIBLE)

    def _store_means(self, strip: _Strip, part: Index) -> None:
        if not self.means:
            return
        square = self.lanes, self.lanes
        copy_transposed(self._mixed(strip), self.by_row, len(self.mixed_inputs), strip.rows, square)
        for row in loop(strip.rows, "row"):
            scale = (1 / self._total(strip.place + row)).shared()
            for value, inputs in self.means.items():
                sums = self.by_row.at(row) + (inputs.start - self.mixed_inputs.start)
                out = self.row(value, strip.first + row, self.head.parts * len(inputs))
                for lanes in vectors(len(inputs), self.lanes):
                    (out + part * len(inputs)).store(sums.load(lanes) * scale, lanes)
