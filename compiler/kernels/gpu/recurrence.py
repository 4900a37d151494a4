"""Recurrences. Samples are independent, so a block takes one through all steps in one launch.

A first launch lays the weights out in the order that the threads read them. Each thread then keeps
as many of its own as fit in registers.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from compiler.kernels.gpu.block import (
    SHARED_FLOATS,
    THREADS,
    WARP,
    Block,
    Grids,
    clamped,
    or_zero,
    tiles,
    unrolled,
)
from compiler.kernels.gpu.run import LONGEST_RUN as RUN
from compiler.kernels.recurrence import Cells, Units
from compiler.kernels.samples import Sample
from compiler.optimise.graph import Value
from compiler.sizes import largest
from compiler.tir.builder import Index, divide, let, loop, minimum, round_up, when
from compiler.tir.memory import Lanes, Pointer
from compiler.tir.vector import Vec

_MOST_THREADS = 512
_MOST_HELD = 80  # of a thread's 128 registers
_LEAST_SPAN = 16


class _Layout(NamedTuple):
    """A state of `depth` numbers times the weights. A task is one slice of one output's terms."""

    outputs: int
    depth: int
    slices: int
    span: int  # terms in a slice
    threads: int
    turns: int  # tasks for each thread

    @staticmethod
    def of(outputs: int, depth: int) -> _Layout:
        slices = max(min(_MOST_THREADS // outputs, depth // _LEAST_SPAN), 1)
        turns = tiles(slices * outputs, _MOST_THREADS)
        threads = round_up(tiles(slices * outputs, turns), WARP)
        return _Layout(outputs, depth, slices, round_up(tiles(depth, slices), RUN), threads, turns)

    @property
    def tasks(self) -> int:
        return self.threads * self.turns

    def weights(self, block: Block) -> Pointer:
        """As [term of the slice, task]."""
        return block.scratch("weights", self.span * self.tasks)


def _arrange_weights(grids: Grids, layout: _Layout, weights: Value, is_transposed: bool) -> None:
    count = layout.span * layout.tasks
    with grids.subroutine([tiles(count, THREADS)]) as block:
        flat, is_own = clamped(block.index * THREADS + block.thread, count, THREADS)
        within, task = divide(flat, layout.tasks)
        part, output = divide(task, layout.outputs)
        term = let(part * layout.span + within)
        is_real, term = term < layout.depth, minimum(term, layout.depth - 1)
        place = output * layout.depth + term if is_transposed else term * layout.outputs + output
        weight = or_zero(is_real, (block.pointer(weights) + place).load())
        for _ in when(is_own):
            (layout.weights(block) + flat).store(weight)


class _Steps:
    """The loop of both directions: multiply the state by the weights, then run the cells."""

    def __init__(self, block: Block, layout: _Layout, cells: Cells) -> None:
        self.block, self.layout, self.cells, self.units = block, layout, cells, cells.units
        self.sample = Sample(block, block.index)
        sizes = layout.slices * layout.span, layout.tasks, self.units
        total = round_up(sum(sizes), RUN)
        if total <= SHARED_FLOATS:
            self.state = block.shared("state", total)
        else:
            self.state = block.scratch("state", block.blocks * total) + block.index * total
        self.products = self.state + sizes[0]
        self.carry = self.products + sizes[1]
        for place in block.strided(total, block.threads):
            (self.state + place).store(0)
        self.held_count = min(layout.span, _MOST_HELD) if layout.turns == 1 else 0
        self.held = Pointer.allocate(max(self.held_count, 1), "float32", "held")
        for term in unrolled(self.held_count):
            (self.held + term).store(self._weight(term, block.thread))

    def run(self) -> None:
        block, cells = self.block, self.cells
        turns, parts = tiles(self.units, block.threads), len(cells.given)
        fetched = Pointer.allocate(turns * parts, "float32", "fetched")
        for step in loop(cells.steps(self.sample), "step"):
            row = cells.row(self.sample, step)
            # These loads are in flight during the product.
            for turn, unit in self._own_units(turns):
                for number, loaded in enumerate(cells.load_given(block, row, Lanes(unit, 1))):
                    (fetched + (turn * parts + number)).store(loaded)
            block.barrier()
            for _ in when(step > 0):
                self._multiply()
            block.barrier()
            for turn, unit in self._own_units(turns):
                given = [(fetched + (turn * parts + number)).load() for number in range(parts)]
                products = [self._product(first + unit) for first in cells.product_starts]
                cells.run(
                    block, Units(row, Lanes(unit, 1), self.state, self.carry), given, products
                )

    def _own_units(self, turns: int) -> Iterator[tuple[Index, Index]]:
        for turn in unrolled(turns):
            unit = let(turn * self.block.threads + self.block.thread, "unit")
            for _ in when(unit < self.units):
                yield turn, unit

    def _weight(self, term: Index, task: Index) -> Vec:
        return (self.layout.weights(self.block) + (term * self.layout.tasks + task)).load()

    def _multiply(self) -> None:
        layout = self.layout
        for task in self.block.strided(layout.tasks, layout.threads):
            part = minimum(divide(task, layout.outputs)[0], layout.slices - 1)
            state = self.state + let(part) * layout.span
            sums = Pointer.allocate(RUN, "float32", "sums")
            for lane in range(RUN):
                (sums + lane).store(0)
            for run in unrolled(self.held_count // RUN):
                for lane in range(RUN):
                    term = run * RUN + lane
                    (sums + lane).add((state + term).load() * (self.held + term).load())
            for run in loop((layout.span - self.held_count) // RUN, "run"):
                for lane in range(RUN):
                    term = run * RUN + (self.held_count + lane)
                    (sums + lane).add((state + term).load() * self._weight(term, task))
            first, *rest = ((sums + lane).load() for lane in range(RUN))
            (self.products + task).store(sum(rest, first))

    def _product(self, output: Index) -> Vec:
        layout = self.layout
        places = range(0, layout.slices * layout.outputs, layout.outputs)
        first, *rest = ((self.products + (output + place)).load() for place in places)
        return sum(rest, first)


def recur(grids: Grids) -> None:
    cells, batch = Cells(grids), grids.kernel.domain[0]
    sides = cells.filter.outputs, cells.filter.inputs
    layout = _Layout.of(*(sides[::-1] if cells.is_backward else sides))
    _arrange_weights(grids, layout, cells.weights, cells.is_backward)
    with grids.subroutine([largest(batch)], layout.threads) as block:
        for _ in when(block.index < block.size(batch)):
            _Steps(block, layout, cells).run()
