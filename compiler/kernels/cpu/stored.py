"""Reads a filter's weights as float32, however they are stored."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.kernels.cpu.team import Worker
from compiler.optimise.graph import Value
from compiler.primitives.contraction import Filter
from compiler.primitives.widening import widen_terms
from compiler.tir.builder import Index, divide, let, minimum
from compiler.tir.memory import Lanes, Pointer
from compiler.tir.vector import Vec


class StoredWeights:
    def __init__(self, worker: Worker, value: Value, filter: Filter) -> None:
        self.worker, self.value, self.filter, self.words = worker, value, filter, filter.words

    def column(self, group: Index, output: Index) -> Pointer:
        """That output's first word. Its others are a panel's width apart."""
        filter = self.filter
        panel, column = divide(output, filter.panel)
        row = (group * filter.panels + panel) * self.words.count(filter.depth)
        return (self.worker.pointer(self.value) + row * filter.panel + column).shared()

    def columns(self, group: Index, first: Index, vectors: Sequence[Lanes]) -> list[Pointer]:
        """A pointer to load each vector of outputs from, for a panel of any width at `first`."""
        filter = self.filter
        if sum(lanes.width for lanes in vectors) == filter.panel:
            return [self.column(group, first)] * len(vectors)
        last = filter.panels * filter.panel - vectors[0].width
        return [self.column(group, minimum(first + it.start, last)) - it.start for it in vectors]

    def word(self, column: Pointer, tap: Index, input: Index) -> Pointer:
        return column + self.words.word_of(tap * self.filter.inputs + input) * self.filter.panel

    def load(
        self, column: Pointer, tap: Index, first: Index, count: int, lanes: Lanes
    ) -> list[Vec]:
        """For `count` inputs, a power of two, from a multiple of that. The lanes are outputs.

        Past the last input, earlier ones are repeated, for results that nothing reads.
        """
        inputs, panel = self.filter.inputs, self.filter.panel
        run = min(count, inputs & -inputs)  # starts at a multiple of itself, in every tap
        weights = []
        for offset in range(0, count, run):
            term = let(tap * inputs + minimum(first + offset, inputs - run), "term")
            weights += widen_terms(
                self.words, lambda word: (column + word * panel).load(lanes), term, run
            )
        return weights
