"""Recurrences. Samples are independent, so threads share those, and in crews their units too."""

from __future__ import annotations

from collections.abc import Iterator

from compiler.kernels.cpu.crews import Crews
from compiler.kernels.cpu.matrix import Matrix, copy_rows
from compiler.kernels.cpu.products import Factor, form_for
from compiler.kernels.cpu.team import Team, Worker, part_of
from compiler.kernels.cpu.tile import Form, Rows, lone_or_many, multiply
from compiler.kernels.cpu.weights import Panels
from compiler.kernels.recurrence import Cells, Units
from compiler.kernels.samples import Sample
from compiler.kernels.tiling import FLOAT_BYTES, even_block, row_tile
from compiler.sizes import is_ragged, largest
from compiler.tir.builder import (
    Index,
    Interval,
    between,
    blocks,
    both,
    branch,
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
from compiler.tir.memory import Lanes, Variable, cover
from compiler.tir.vector import Vec

_MOST_IN_BLOCK = 32  # samples
_LEAST_FULL_TILE = 4  # rows, with which a tile keeps the multipliers busy


def recur(team: Team) -> None:
    team.most_tasks = 1  # each would read all the weights at every step
    rounds = (lambda call: steps.crews.rounds(call)) if team.may_take_rounds else None
    with team.subroutine(rounds=rounds) as worker:
        steps: _Steps = _Steps(worker, Cells(team))
        steps.run()


class _Steps:
    """The loop of both directions: multiply the state by the weights, then run the cells."""

    def __init__(self, worker: Worker, cells: Cells) -> None:
        self.worker, self.cells = worker, cells
        # A few new positions would not repay rounding the weights.
        form = Form.COLUMNS if cells.recurrence.caches else form_for(worker.target, cells.units)
        self.panels = panels = Panels(worker, cells.weights, cells.filter, cells.is_backward, form)
        batch, time, _ = worker.kernel.domain
        self.is_ragged = is_ragged(time)
        self._choose_blocks(largest(batch))
        self.crews = Crews(
            worker.target,
            batch,
            time,
            self.block,
            self.tile,
            len(panels.columns),
            cells.units,
            panels.channels.inputs,
            panels.count,
            panels.size * FLOAT_BYTES,
        )
        self._join_crew()
        self.state = self._crews_matrix("state", self._pitch(panels.channels.inputs))
        self.products = self._crews_matrix("products", self._pitch(panels.count * panels.outputs))
        self.carry = self._crews_matrix("carry", cells.units)
        if self.is_ragged:
            self.order = worker.partial("order", self.block, "int32")
        self.cached = []  # what a lone sample carries from call to call, and where it waits
        if cells.recurrence.caches:
            cache = worker.pointer(cells.anchor.operands[-1])
            self.cached = [(self.state.start, cache), (self.carry.start, cache + cells.units)]

    def _choose_blocks(self, batch: int) -> None:
        """The tile suits a half and a quarter of the batch too, unless those are very few."""
        target, panels, usual = self.worker.target, self.panels, batch
        for _ in range(2):
            usual = -(-usual // 2) if usual >= 2 * _LEAST_FULL_TILE else usual
        usual = even_block(usual, _MOST_IN_BLOCK)
        (self.tile,) = row_tile(target, len(panels.columns), (usual,), (12,))
        # Few samples at once keep their state in L1, and many hide the wait for distant weights.
        is_distant = panels.count * panels.size * FLOAT_BYTES > target.l2
        most = _MOST_IN_BLOCK if is_distant else round_up(usual, self.tile)
        self.block = even_block(batch, most, self.tile)

    def _join_crew(self) -> None:
        worker = self.worker
        self.round: Index = 0
        self.crew_size: Index = 1
        if worker.team.may_take_rounds:
            self.round, chosen = worker.round, worker.partial("crew_size", 1, "int32")
            for _ in when(equal(self.round, 0)):
                chosen.store(Vec.index(self.crews.size(worker)))
            self.crew_size = chosen.load().expr
        self.crew, self.member = divide(worker.thread, self.crew_size)

    def _pitch(self, columns: int) -> int:
        """An odd number of vectors apart, rows never crowd into the same sets of the cache."""
        return round_up(columns, 2 * self.worker.lanes) + self.worker.lanes

    def _crews_matrix(self, name: str, pitch: int) -> Matrix:
        """A row for each sample, in the memory of the crew's first thread."""
        own = self.worker.partial(name, self.block * pitch)
        return Matrix(self.worker.of_thread(own, self.worker.thread - self.member), pitch)

    def _own(self, count: int) -> Interval:
        return part_of(Interval(0, count), self.member, self.crew_size)

    def run(self) -> None:
        samples, panels, is_first = (
            self._share(),
            self._own(self.panels.count),
            equal(self.round, 0),
        )
        packed = choose(both(is_first, samples.first < samples.last), panels.last - panels.first, 0)
        self.weights = self.panels.prepare(panels.first, packed, self.panels.count, lasts=True)
        earlier = self.worker.size(self.worker.team.primitive.position) if self.cached else 0
        for first, count in blocks(*samples, self.block):
            for _ in when(is_first):
                self._begin(first, count, earlier)
            steps = self.cells.steps(self._sample(first, 0))
            for step, is_for_products in self._half_steps(steps):
                unfinished = self._unfinished(first, count, step)
                if is_for_products:
                    for _ in when(earlier + step > 0):
                        self._multiply(unfinished, panels)
                    continue
                for place in loop(unfinished, "sample"):
                    self._run_cells(place, self.cells.row(self._sample(first, place), step))
                for _ in when(bool(self.cached) and equal(step + 1, steps)):
                    for own, cached in self.cached:
                        for lanes in self._own_units():
                            cached.store(own.load(lanes), lanes)

    def _share(self) -> Interval:
        """Of the samples. Outside crews, a ragged one goes with the thread of its first step."""
        worker, rows = self.worker, self.worker.kernel.domain[:2]
        batch = worker.size(rows[0])
        crews = maximum(self.crews.count(worker, self.crew_size), 1)
        share = [minimum(edge, batch) for edge in part_of(Interval(0, batch), self.crew, crews)]
        for number, edge in enumerate(worker.share(worker.count(rows)) if self.is_ragged else ()):
            before = Sample.holding(worker, rows, maximum(edge - 1, 0)).number
            by_steps = choose(edge > 0, before + 1, 0)
            share[number] = choose(equal(self.crew_size, 1), by_steps, share[number])
        return Interval(*map(let, share))

    def _begin(self, first: Index, count: Index, earlier: Index) -> None:
        for _ in when(self.is_ragged):
            self._put_longest_first(first, count)
        for _ in when(equal(self.member, 0)):
            for matrix in self.state, self.products, self.carry:
                matrix.start.clear(count * matrix.row, self.worker.lanes)
            for _ in when(earlier > 0):
                for own, cached in self.cached:
                    copy_rows(
                        Matrix(cached, 0), Matrix(own, 0), 1, self.cells.units, self.worker.lanes
                    )

    def _half_steps(self, steps: Index) -> Iterator[tuple[Index, bool]]:
        """Loop over this round's, and branch on whether each is a step's products or its cells."""
        is_alone = equal(self.crew_size, 1)
        last = let(choose(is_alone, 2 * steps, minimum(self.round, 2 * steps)))
        for number in between(minimum(maximum(self.round - 1, 0), last), last, "half_step"):
            step, half = divide(number, 2)
            for is_for_products in branch(equal(half, 0)):
                yield step, is_for_products

    def _sample(self, first: Index, place: Index) -> Sample:
        own = (self.order + place).load().expr if self.is_ragged else place
        return Sample(self.worker, let(first + own, "sample"))

    def _put_longest_first(self, first: Index, count: Index) -> None:
        """Then the unfinished samples are always a block's first, and its product has no gaps."""
        for own in loop(count, "sample"):
            place = Variable(Vec.index(0), "place")
            steps = self.cells.steps(Sample(self.worker, first + own))
            for other in loop(count, "other"):
                theirs = self.cells.steps(Sample(self.worker, first + other))
                place.add(Vec.index(choose(theirs + choose(other < own, 1, 0) > steps, 1, 0)))
            (self.order + place.current.expr).store(Vec.index(own))

    def _unfinished(self, first: Index, count: Index, step: Index) -> Index:
        """How many of a block's samples have that step."""
        if not self.is_ragged:
            return count
        unfinished = Variable(Vec.index(0), "unfinished")
        for own in loop(count, "sample"):
            steps = self.cells.steps(Sample(self.worker, first + own))
            unfinished.add(Vec.index(choose(steps > step, 1, 0)))
        return let(unfinished.current.expr, "unfinished")

    def _own_units(self) -> Iterator[Lanes]:
        lanes = self.worker.lanes
        whole, rest = divide(self.cells.units, lanes)
        first, last = self._own(whole + (rest > 0))
        for vector in between(minimum(first, whole), minimum(last, whole), "vector"):
            yield Lanes(let(vector * lanes, "unit"), lanes)
        for _ in when(rest > 0 and both(first <= whole, last > whole)):
            yield from cover(rest, lanes, whole * lanes)

    def _run_cells(self, sample: Index, row: Index) -> None:
        """`sample` counts from the start of its block."""
        worker, cells = self.worker, self.cells
        state, carry, own = (one.at(sample) for one in (self.state, self.carry, self.products))
        for lanes in self._own_units():
            products = [(own + first).load(lanes) for first in cells.product_starts]
            given = cells.load_given(worker, row, lanes)
            cells.run(worker, Units(row, lanes, state, carry), given, products)

    def _multiply(self, count: Index, own_panels: Interval) -> None:
        panels, left = self.panels, self._left_factor(count)
        for rows in lone_or_many(Rows(count, self.tile, left.row, self.products.row)):
            for panel in between(*own_panels, "panel"):
                weights = self.weights + panel * panels.size
                out = self.products.start + panel * panels.outputs
                depth, columns = [panels.depth], panels.columns
                multiply(left.start, weights, out, [rows], depth, columns, form=panels.form)

    def _left_factor(self, count: Index) -> Matrix:
        if self.panels.form is not Form.PAIRS:
            return self.state
        pitch = self._pitch(self.panels.depth.extent)
        pairs = Matrix(self.worker.scratch("pairs", (self.block + 1) * pitch), pitch)
        factor, size = Factor(Form.PAIRS, pairs, None), (count, self.panels.channels.inputs)
        factor.fill(size, self.worker.lanes, lambda row, lanes: self.state.at(row).load(lanes))
        return pairs
