"""Recurrences. Samples are independent, so a thread takes its own through all steps unhindered."""

from __future__ import annotations

from collections.abc import Iterator

from compiler.kernels.cpu.matrix import Matrix, copy_rows
from compiler.kernels.cpu.team import Team, Worker
from compiler.kernels.cpu.tile import Form, Rows, lone_or_many, multiply
from compiler.kernels.cpu.weights import Panels
from compiler.kernels.recurrence import Cells, Units
from compiler.kernels.samples import Sample
from compiler.kernels.tiling import even_block, row_tile
from compiler.sizes import is_ragged, largest
from compiler.tir.builder import Index, Interval, blocks, choose, let, loop, maximum, round_up, when
from compiler.tir.memory import Variable, vectors
from compiler.tir.vector import Vec


def recur(team: Team) -> None:
    team.most_tasks = 1  # each would read all the weights at every step
    with team.subroutine() as worker:
        _Steps(worker, Cells(team)).run()


class _Steps:
    """The loop of both directions: multiply the state by the weights, then run the cells."""

    def __init__(self, worker: Worker, cells: Cells) -> None:
        self.worker, self.cells = worker, cells
        panels = Panels(worker, cells.weights, cells.filter, cells.is_backward, Form.COLUMNS)
        self.panels = panels
        self.weights = panels.prepare(0, panels.count, panels.count)
        batch, time, _ = worker.kernel.domain
        self.is_ragged = is_ragged(time)
        expected = even_block(-(-largest(batch) // worker.target.threads), 32)
        (self.tile,) = row_tile(worker.target, len(panels.columns), (expected,), (12,))
        self.block = round_up(expected, self.tile)
        # An odd number of cache lines apart, rows never crowd into the same sets.
        self.state_row = round_up(panels.depth.extent, 2 * worker.lanes) + worker.lanes
        self.product_row = panels.count * panels.outputs + worker.lanes
        self.state = worker.scratch("state", self.block * self.state_row)
        self.products = worker.scratch("products", self.block * self.product_row)
        self.carry = worker.scratch("carry", self.block * cells.units)
        if self.is_ragged:
            self.order = worker.scratch("order", self.block, "int32")
        self.cached = []  # what a lone sample carries from call to call, and where it waits
        if cells.recurrence.caches:
            cache = worker.pointer(cells.anchor.operands[-1])
            self.cached = [(self.state, cache), (self.carry, cache + cells.units)]

    def run(self) -> None:
        worker, cells = self.worker, self.cells
        for first, count in blocks(*self._share(), self.block):
            self.state.clear(count * self.state_row, worker.lanes)
            self.products.clear(count * self.product_row, worker.lanes)
            self.carry.clear(count * cells.units, worker.lanes)
            for _ in when(self.is_ragged):
                self._put_longest_first(first, count)
            earlier = worker.size(worker.team.primitive.position) if self.cached else 0
            for _ in when(earlier > 0):
                for own, cached in self.cached:
                    copy_rows(Matrix(cached, 0), Matrix(own, 0), 1, cells.units, worker.lanes)
            for step, unfinished in self._steps(first, count):
                for _ in when(earlier + step > 0):
                    self._multiply(unfinished)
                for place in loop(unfinished, "sample"):
                    self._run_cells(place, cells.row(self._sample(first, place), step))
            for own, cached in self.cached:
                copy_rows(Matrix(own, 0), Matrix(cached, 0), 1, cells.units, worker.lanes)

    def _share(self) -> Interval:
        """Of the samples. Ragged, each goes with the share of all steps that has its first."""
        worker, rows = self.worker, self.worker.kernel.domain[:2]
        if not self.is_ragged:
            return worker.share(worker.size(rows[0]))
        return Interval(
            *(
                let(
                    choose(
                        edge > 0, Sample.holding(worker, rows, maximum(edge - 1, 0)).number + 1, 0
                    )
                )
                for edge in worker.share(worker.count(rows))
            )
        )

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

    def _steps(self, first: Index, count: Index) -> Iterator[tuple[Index, Index]]:
        """Loop over a block's steps, with the number of its samples that have each."""
        unfinished = Variable(Vec.index(count), "unfinished") if self.is_ragged else None
        for step in loop(self.cells.steps(self._sample(first, 0)), "step"):
            if not unfinished:
                yield step, count
                continue
            earlier = let(unfinished.current.expr)
            unfinished.set(Vec.index(0))
            for place in loop(earlier, "sample"):
                steps = self.cells.steps(self._sample(first, place))
                unfinished.add(Vec.index(choose(steps > step, 1, 0)))
            yield step, let(unfinished.current.expr, "unfinished")

    def _run_cells(self, sample: Index, row: Index) -> None:
        """`sample` counts from the start of its block."""
        worker, cells = self.worker, self.cells
        state, carry = self.state + sample * self.state_row, self.carry + sample * cells.units
        own = self.products + sample * self.product_row
        for lanes in vectors(cells.units, worker.lanes):
            products = [(own + first).load(lanes) for first in cells.product_starts]
            given = cells.load_given(worker, row, lanes)
            cells.run(worker, Units(row, lanes, state, carry), given, products)

    def _multiply(self, count: Index) -> None:
        panels = self.panels
        for rows in lone_or_many(Rows(count, self.tile, self.state_row, self.product_row)):
            for panel in loop(panels.count, "panel"):
                weights = self.weights + panel * panels.size
                out = self.products + panel * panels.outputs
                multiply(self.state, weights, out, [rows], [panels.depth], panels.columns)
