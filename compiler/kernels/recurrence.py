"""What a recurrence does at each step on every target. A back end supplies loops and products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from compiler.kernels.frame import Draft, Frame
from compiler.kernels.samples import Sample
from compiler.optimise.graph import Value
from compiler.primitives.recurrence import RecurBack, Recurrence
from compiler.sizes import largest
from compiler.tir.builder import Index, let
from compiler.tir.memory import Lanes, Pointer
from compiler.tir.vector import Vec


class Units(NamedTuple):
    """Some hidden units of one sample at one step."""

    row: Index
    lanes: Lanes
    state: Pointer  # the sample's, which the next step multiplies by the weights
    carry: Pointer


class Cells:
    """A row of any tensor here is a few parts, such as gates, each with a number for each unit."""

    def __init__(self, draft: Draft) -> None:
        self.anchor = anchor = draft.anchor
        self.recurrence: Recurrence = draft.primitive
        self.filter, self.cell = self.recurrence.filter, self.recurrence.cell
        self.units = self.filter.inputs
        self.is_backward = isinstance(self.recurrence, RecurBack)
        # The sequences come first among the operands, and the weights next.
        *sequences, self.weights = anchor.operands if self.is_backward else anchor.operands[:2]
        self.given = [
            (value, first)
            for value in sequences
            for first in range(0, largest(value.type.columns), self.units)
        ]
        # Where each part of the product of state and weights starts.
        self.product_starts = range(
            0, self.units if self.is_backward else self.filter.outputs, self.units
        )

    def steps(self, sample: Sample) -> Index:
        return sample.size(self.anchor.results[0].shape[1])

    def row(self, sample: Sample, step: Index) -> Index:
        is_reversed = self.is_backward != self.recurrence.reverse
        time = self.steps(sample) - 1 - step if is_reversed else step
        return let(sample.start(self.anchor.results[0].shape[:2]) + time, "row")

    def load_given(self, frame: Frame, row: Index, lanes: Lanes) -> list[Vec]:
        return [(_row(frame, value, row) + first).load(lanes) for value, first in self.given]

    def run(self, frame: Frame, at: Units, given: Sequence[Vec], products: Sequence[Vec]) -> None:
        """`given` is from `load_given`, and `products` are the last state's with the weights."""
        (self._backward if self.is_backward else self._forward)(frame, at, given, products)

    def _forward(
        self, frame: Frame, at: Units, inputs: Sequence[Vec], products: Sequence[Vec]
    ) -> None:
        bias = frame.pointer(self.anchor.operands[2])
        recurrent = [
            (product + (bias + first).load(at.lanes)).shared()
            for product, first in zip(products, self.product_starts, strict=True)
        ]
        results = self.cell.forward(inputs, recurrent, at.carry.load(at.lanes))
        hidden = results.hidden.shared()
        self._write(frame, at, [[hidden], results.saved, [at.state.load(at.lanes)]])
        at.state.store(hidden, at.lanes)
        at.carry.store(results.carry, at.lanes)

    def _backward(
        self, frame: Frame, at: Units, given: Sequence[Vec], products: Sequence[Vec]
    ) -> None:
        (own, *saved), (later,) = given, products
        adjoints = self.cell.backward((own + later).shared(), at.carry.load(at.lanes), saved)
        self._write(frame, at, [adjoints.inputs, adjoints.recurrent])
        self._store(at.state, adjoints.recurrent, at.lanes)
        at.carry.store(adjoints.carry, at.lanes)

    def _write(self, frame: Frame, at: Units, results: Sequence[Sequence[Vec]]) -> None:
        for value, parts in zip(self.anchor.results, results, strict=False):
            if value in frame.kernel.writes:
                self._store(_row(frame, value, at.row), parts, at.lanes)

    def _store(self, start: Pointer, parts: Sequence[Vec], lanes: Lanes) -> None:
        for number, part in enumerate(parts):
            (start + number * self.units).store(part, lanes)


def _row(frame: Frame, value: Value, row: Index) -> Pointer:
    return frame.pointer(value) + row * largest(value.type.columns)
