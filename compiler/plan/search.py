"""Finds the least recomputation with which a training entry fits a budget."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TypeAlias, TypeVar

from compiler.optimise.kernel import Kernel
from compiler.optimise.recompute import recompute
from compiler.plan.chain import Chain
from compiler.plan.program import Entry, Program
from compiler.plan.room import Room

# Memory only roughly follows a choice, so neighbouring ones may come out in either order.
_NEIGHBOURS = 4
_CLOSE_ENOUGH = 0.98  # of the way from the least memory to the limit

PlanEntry: TypeAlias = Callable[[Sequence[Kernel], Room | None], Entry]
Choice = TypeVar("Choice", int, float)


def largest_within(
    limit: int, choices: Sequence[Choice], memory: Callable[[Choice], int]
) -> Choice | None:
    """Each try is a whole plan, but memory grows about linearly, so interpolation needs few."""
    memory = cache(memory)
    low, high = 0, len(choices) - 1
    if memory(choices[high]) <= limit:
        return choices[high]
    least = memory(choices[low])
    while least <= limit and high - low > 1:
        below, above = memory(choices[low]), memory(choices[high])
        if below - least > _CLOSE_ENOUGH * (limit - least):
            return choices[low]
        guess = choices[low] + (choices[high] - choices[low]) * (limit - below) / (above - below)
        margin = max((high - low) // 16, 1)  # so that a poor guess still narrows the range
        middle = min(max(bisect_right(choices, guess) - 1, low + margin), high - margin)
        low, high = (middle, high) if memory(choices[middle]) <= limit else (low, middle)
    nearby = reversed(choices[low : low + 1 + _NEIGHBOURS])
    return next((choice for choice in nearby if memory(choice) <= limit), None)


class Recomputation:
    """Candidates for one entry of a program, by their levels in the chain."""

    def __init__(
        self, around: Program, name: str, kernels: Sequence[Kernel], plan: PlanEntry
    ) -> None:
        self._around, self._name, self._kernels, self._plan = around, name, kernels, plan
        self.chain = Chain(kernels, around.target, around.room)
        self._total = cache(self._measure)

    def entry(self, level: int, room: Room | None) -> Entry:
        return self._plan(recompute(self._kernels, self.chain.runs(level)), room)

    def cheapest_or_leanest(self, budget: int) -> int:
        """If that does not fit either, a budget of its size gives a candidate of its size."""
        room = self._around.room
        chosen = self.cheapest_within(budget, room)
        if chosen is None:
            chosen = self.chain.levels[0]
            while (leaner := self.cheapest_within(self._total(room, chosen) - 1, room)) is not None:
                chosen = leaner
        return chosen

    def cheapest_within(self, limit: int, room: Room | None) -> int | None:
        return largest_within(limit, self.chain.levels, partial(self._total, room))

    def _measure(self, room: Room | None, level: int) -> int:
        return self._around.with_entries({self._name: self.entry(level, room)}).memory["total"]
