"""Recurrences. Samples are independent, so a thread takes its own through all steps unhindered."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from compiler.kernels.cpu.team import Team, Worker
from compiler.kernels.cpu.tile import Form, Rows, lone_or_many, multiply
from compiler.kernels.cpu.weights import Panels
from compiler.kernels.tiling import even_block, row_tile
from compiler.optimise.graph import Value
from compiler.primitives.recurrence import Recurrence
from compiler.sizes import largest
from compiler.tir.builder import Index, blocks, let, loop, round_up, when
from compiler.tir.memory import Lanes, Pointer, vectors
from compiler.tir.vector import Vec


class _Steps:
    """The loop of both directions: multiply the state by the weights, then run the cells."""

    def __init__(self, worker: Worker, weights: Value, backwards: bool) -> None:
        self.worker = worker
        recurrence: Recurrence = worker.team.primitive
        self.units = recurrence.filter.inputs
        self.is_reversed = backwards != recurrence.reverse
        self.panels = panels = Panels(worker, weights, recurrence.filter, backwards, Form.COLUMNS)
        self.weights = panels.prepare(0, panels.count, panels.count)
        batch, time, _ = worker.kernel.domain
        self.batch, self.time = worker.size(batch), worker.size(time)
        expected = even_block(-(-largest(batch) // worker.target.threads), 32)
        (self.tile,) = row_tile(worker.target, len(panels.columns), (expected,), (12,))
        self.block = round_up(expected, self.tile)
        # An odd number of cache lines apart, rows never crowd into the same sets.
        self.state_row = round_up(panels.depth.extent, 2 * worker.lanes) + worker.lanes
        self.product_row = panels.count * panels.outputs + worker.lanes
        self.state = worker.scratch("state", self.block * self.state_row)
        self.products = worker.scratch("products", self.block * self.product_row)
        self.carry = worker.scratch("carry", self.block * self.units)

    def cells(self) -> Iterator[tuple[Index, Index, Lanes]]:
        """Loop over cells, giving the sample within its block, its row, and its units."""
        worker = self.worker
        for first, count in blocks(*worker.share(self.batch), self.block):
            self.state.clear(count * self.state_row, worker.lanes)
            self.products.clear(count * self.product_row, worker.lanes)
            self.carry.clear(count * self.units, worker.lanes)
            for step in loop(self.time, "step"):
                for _ in when(step > 0):
                    self._multiply(count)
                time = self.time - 1 - step if self.is_reversed else step
                for sample in loop(count, "sample"):
                    row = let((first + sample) * self.time + time, "row")
                    for lanes in vectors(self.units, worker.lanes):
                        yield sample, row, lanes

    def _multiply(self, count: Index) -> None:
        panels = self.panels
        for rows in lone_or_many(Rows(count, self.tile, self.state_row, self.product_row)):
            for panel in loop(panels.count, "panel"):
                weights = self.weights + panel * panels.size
                out = self.products + panel * panels.outputs
                multiply(self.state, weights, out, [rows], [panels.depth], panels.columns)

    def load(self, start: Pointer, parts: int, lanes: Lanes) -> list[Vec]:
        return [(start + part * self.units).load(lanes) for part in range(parts)]

    def store(self, start: Pointer, parts: Sequence[Vec], lanes: Lanes) -> None:
        for number, part in enumerate(parts):
            (start + number * self.units).store(part, lanes)

    def row(self, value: Value, row: Index) -> Pointer:
        return self.worker.pointer(value) + row * largest(value.type.columns)

    def write(self, results: Sequence[Sequence[Vec]], row: Index, lanes: Lanes) -> None:
        for value, parts in zip(self.worker.team.anchor.results, results, strict=False):
            if value in self.worker.kernel.writes:
                self.store(self.row(value, row), parts, lanes)


def recur(team: Team) -> None:
    cell = team.primitive.cell
    projected, weights, bias = team.anchor.operands
    with team.subroutine() as worker:
        steps = _Steps(worker, weights, backwards=False)
        for sample, row, lanes in steps.cells():
            state, carry = (
                steps.state + sample * steps.state_row,
                steps.carry + sample * steps.units,
            )
            products = steps.load(steps.products + sample * steps.product_row, cell.gates, lanes)
            biases = steps.load(worker.pointer(bias), cell.gates, lanes)
            recurrent = [
                (product + own).shared() for product, own in zip(products, biases, strict=True)
            ]
            inputs = steps.load(steps.row(projected, row), cell.gates, lanes)
            results = cell.forward(inputs, recurrent, carry.load(lanes))
            hidden = results.hidden.shared()
            steps.write([[hidden], results.saved, [state.load(lanes)]], row, lanes)
            state.store(hidden, lanes)
            carry.store(results.carry, lanes)


def recur_back(team: Team) -> None:
    cell = team.primitive.cell
    adjoint, saved, weights = team.anchor.operands
    with team.subroutine() as worker:
        steps = _Steps(worker, weights, backwards=True)
        for sample, row, lanes in steps.cells():
            carry = steps.carry + sample * steps.units
            later = (steps.products + sample * steps.product_row).load(lanes)
            hidden = (steps.row(adjoint, row).load(lanes) + later).shared()
            kept = steps.load(steps.row(saved, row), cell.saves, lanes)
            adjoints = cell.backward(hidden, carry.load(lanes), kept)
            steps.write([adjoints.inputs, adjoints.recurrent], row, lanes)
            steps.store(steps.state + sample * steps.state_row, adjoints.recurrent, lanes)
            carry.store(adjoints.carry, lanes)
