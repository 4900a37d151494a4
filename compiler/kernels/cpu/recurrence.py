"""Recurrences. Samples are independent, so a thread takes its own through all steps unhindered."""

from __future__ import annotations

from compiler.kernels.cpu.team import Team, Worker
from compiler.kernels.cpu.tile import Form, Rows, lone_or_many, multiply
from compiler.kernels.cpu.weights import Panels
from compiler.kernels.recurrence import Cells, Units
from compiler.kernels.tiling import even_block, row_tile
from compiler.sizes import largest
from compiler.tir.builder import Index, blocks, loop, round_up, when
from compiler.tir.memory import vectors


def recur(team: Team) -> None:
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
        self.batch, self.time = worker.size(batch), worker.size(time)
        expected = even_block(-(-largest(batch) // worker.target.threads), 32)
        (self.tile,) = row_tile(worker.target, len(panels.columns), (expected,), (12,))
        self.block = round_up(expected, self.tile)
        # An odd number of cache lines apart, rows never crowd into the same sets.
        self.state_row = round_up(panels.depth.extent, 2 * worker.lanes) + worker.lanes
        self.product_row = panels.count * panels.outputs + worker.lanes
        self.state = worker.scratch("state", self.block * self.state_row)
        self.products = worker.scratch("products", self.block * self.product_row)
        self.carry = worker.scratch("carry", self.block * cells.units)

    def run(self) -> None:
        worker, cells = self.worker, self.cells
        for first, count in blocks(*worker.share(self.batch), self.block):
            self.state.clear(count * self.state_row, worker.lanes)
            self.products.clear(count * self.product_row, worker.lanes)
            self.carry.clear(count * cells.units, worker.lanes)
            for step in loop(self.time, "step"):
                for _ in when(step > 0):
                    self._multiply(count)
                for sample in loop(count, "sample"):
                    self._run_cells(sample, cells.row(worker, first + sample, step))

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
