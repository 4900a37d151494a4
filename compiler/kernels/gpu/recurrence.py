"""Recurrences. Samples are independent, so a block takes one through all steps in one launch.

A first launch lays the weights out in the order that the threads read them. Each thread then keeps
as many of its own as fit in registers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
from compiler.optimise.graph import Value
from compiler.primitives.recurrence import Recurrence
from compiler.sizes import largest
from compiler.tir.builder import Index, divide, let, loop, minimum, round_up, when
from compiler.tir.memory import Pointer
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

    def __init__(self, block: Block, layout: _Layout) -> None:
        self.block, self.layout = block, layout
        self.recurrence: Recurrence = block.grids.primitive
        self.units = self.recurrence.filter.inputs
        self.time = block.size(block.kernel.domain[1])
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

    def cells(
        self, sequences: Sequence[Value], backwards: bool
    ) -> Iterator[tuple[Index, Index, list[Vec]]]:
        """Loop over this thread's cells: the row, the unit, and what the sequences hold there."""
        block, turns = self.block, tiles(self.units, self.block.threads)
        parts = [
            (value, first)
            for value in sequences
            for first in range(0, largest(value.type.columns), self.units)
        ]
        fetched = Pointer.allocate(turns * len(parts), "float32", "fetched")
        for step in loop(self.time, "step"):
            time = self.time - 1 - step if backwards != self.recurrence.reverse else step
            row = let(block.index * self.time + time, "row")
            # These loads are in flight during the product.
            for turn, unit in self._own_units(turns):
                for number, (value, first) in enumerate(parts):
                    loaded = (self._row(value, row) + (first + unit)).load()
                    (fetched + (turn * len(parts) + number)).store(loaded)
            block.barrier()
            for _ in when(step > 0):
                self._multiply()
            block.barrier()
            for turn, unit in self._own_units(turns):
                own = fetched + turn * len(parts)
                yield row, unit, [(own + number).load() for number in range(len(parts))]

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

    def product(self, output: Index) -> Vec:
        layout = self.layout
        places = range(0, layout.slices * layout.outputs, layout.outputs)
        first, *rest = ((self.products + (output + place)).load() for place in places)
        return sum(rest, first)

    def store(self, start: Pointer, parts: Sequence[Vec], unit: Index) -> None:
        for number, part in enumerate(parts):
            (start + (number * self.units + unit)).store(part)

    def write(self, results: Sequence[Sequence[Vec]], row: Index, unit: Index) -> None:
        for value, parts in zip(self.block.grids.anchor.results, results, strict=False):
            if value in self.block.kernel.writes:
                self.store(self._row(value, row), parts, unit)

    def _row(self, value: Value, row: Index) -> Pointer:
        return self.block.pointer(value) + row * largest(value.type.columns)


@contextmanager
def _steps(grids: Grids, weights: Value, backwards: bool) -> Iterator[_Steps]:
    filter, batch = grids.primitive.filter, grids.kernel.domain[0]
    sides = (filter.inputs, filter.outputs) if backwards else (filter.outputs, filter.inputs)
    layout = _Layout.of(*sides)
    _arrange_weights(grids, layout, weights, backwards)
    with grids.subroutine([largest(batch)], layout.threads) as block:
        for _ in when(block.index < block.size(batch)):
            yield _Steps(block, layout)


def recur(grids: Grids) -> None:
    cell = grids.primitive.cell
    projected, weights, bias = grids.anchor.operands
    with _steps(grids, weights, backwards=False) as steps:
        for row, unit, inputs in steps.cells([projected], backwards=False):
            outputs = [gate * steps.units + unit for gate in range(cell.gates)]
            recurrent = [
                (steps.product(output) + (steps.block.pointer(bias) + output).load()).shared()
                for output in outputs
            ]
            state, carry = steps.state + unit, steps.carry + unit
            results = cell.forward(inputs, recurrent, carry.load())
            hidden = results.hidden.shared()
            steps.write([[hidden], results.saved, [state.load()]], row, unit)
            state.store(hidden)
            carry.store(results.carry)


def recur_back(grids: Grids) -> None:
    cell = grids.primitive.cell
    adjoint, saved, weights = grids.anchor.operands
    with _steps(grids, weights, backwards=True) as steps:
        for row, unit, (own, *kept) in steps.cells([adjoint, saved], backwards=True):
            carry = steps.carry + unit
            adjoints = cell.backward((own + steps.product(unit)).shared(), carry.load(), kept)
            steps.write([adjoints.inputs, adjoints.recurrent], row, unit)
            steps.store(steps.state, adjoints.recurrent, unit)
            carry.store(adjoints.carry)
