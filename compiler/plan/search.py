"""Finds the least recomputation with which a training entry fits a budget."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import TypeAlias

from compiler.optimise.kernel import Kernel
from compiler.optimise.recompute import recompute
from compiler.plan.chain import cheapest_runs
from compiler.plan.program import Entry, Program
from compiler.plan.room import Room

# The chain only estimates memory, so neighbouring candidates may come out in either order.
_NEIGHBOURS = 4

PlanEntry: TypeAlias = Callable[[Sequence[Kernel], Room | None], Entry]


class Recomputation:
    """Candidates for one entry of a program, numbered from the leanest to the quickest."""

    def __init__(
        self, around: Program, name: str, kernels: Sequence[Kernel], plan: PlanEntry
    ) -> None:
        self._around, self._name, self._kernels, self._plan = around, name, kernels, plan
        self.runs = cheapest_runs(kernels, around.target, around.room)
        self._totals: dict[tuple[int, Room | None], int] = {}

    def entry(self, number: int, room: Room | None) -> Entry:
        return self._plan(recompute(self._kernels, self.runs[number]), room)

    def cheapest_or_leanest(self, budget: int) -> int:
        """If that does not fit either, a budget of its size gives a candidate of its size."""
        room = self._around.room
        chosen = self.cheapest_within(budget, room)
        if chosen is None:
            chosen = 0
            while (leaner := self.cheapest_within(self._total(chosen, room) - 1, room)) is not None:
                chosen = leaner
        return chosen

    def cheapest_within(self, limit: int, room: Room | None) -> int | None:
        numbers = range(len(self.runs))
        edge = bisect_right(numbers, limit, key=lambda number: self._total(number, room))
        nearby = sorted({0, *numbers[max(edge - 1, 0) : edge + _NEIGHBOURS]}, reverse=True)
        return next((number for number in nearby if self._total(number, room) <= limit), None)

    def _total(self, number: int, room: Room | None) -> int:
        if (number, room) not in self._totals:
            program = self._around.with_entries({self._name: self.entry(number, room)})
            self._totals[number, room] = program.memory["total"]
        return self._totals[number, room]
