"""Finds the largest piece of a batch that fits a budget.

Recomputation comes in only if one longest sample does not fit. Most samples are far shorter than
that, so `backward` then gets further plans, which hold less and recompute less or nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import log2

from compiler.optimise.kernel import Schedules
from compiler.plan.program import Entry, Program
from compiler.plan.room import Room
from compiler.plan.search import PlanEntry, Recomputation, largest_within
from compiler.sizes import is_ragged

_SIZES_IN_OCTAVE = 16
_SHORT_OCTAVES = 5  # no plan is for less than a thirty-second of the longest sample
_MOST_SHORT_PLANS = 3  # each is a list of calls to compile
_LEAST_RATIO = 1.4  # between the sizes of neighbouring plans
# So that many short samples can share a piece, the tensors that are not ragged may take this
# part of what the ragged ones do.
_PART_FOR_SHORT_SAMPLES = 1 / 16


class Cutting:
    def __init__(self, budget: int, fused: Schedules, whole: Program, plan: PlanEntry) -> None:
        self._budget, self._fused, self._plan = budget, fused, plan
        self._whole = whole.without("step")  # pieces must add up their gradients
        self._names = [*filter(fused.__contains__, ["predict", "evaluate", "backward"])]
        self._batch = whole.network.samples
        types = [value.type for kernel in fused[self._names[-1]] for value in kernel.writes]
        ragged = sum(type.bytes for type in types if is_ragged(*type.shape))
        even = sum(type.bytes for type in types if type.shape[:1] == (self._batch.size,)) - ragged
        self._is_ragged = bool(ragged)
        self._samples_for_longest = max(_PART_FOR_SHORT_SAMPLES * ragged / max(even, 1), 1)

    def program(self) -> tuple[Program, tuple[range, ...]]:
        """The quickest that fits, or else the leanest. And what all of its plans recompute."""
        single = self._for_pieces(1)
        if single.memory["total"] <= self._budget:
            size = largest_within(
                self._budget, self._sizes(), lambda size: self._for_pieces(size).memory["total"]
            )
            return self._for_pieces(size or 1), ()
        if "backward" not in self._names:
            return single, ()
        search = Recomputation(single, "backward", self._fused["backward"], self._plan)
        level = search.cheapest_or_leanest(self._budget)
        program = single.with_entries({"backward": search.entry(level, single.room)})
        is_hopeful = self._is_ragged and program.memory["total"] <= self._budget
        short = [*self._short_plans(single, search)] if is_hopeful else []
        named = {f"backward_short{place}": entry for place, entry in enumerate(short)}
        return program.with_entries(named), () if short else search.chain.runs(level)

    def _sizes(self) -> Sequence[float]:
        """Of a piece, in longest samples and in order. Equal samples are shared out evenly."""
        batch = self._batch.limit
        if not self._is_ragged:
            return sorted({-(-batch // pieces) for pieces in range(1, batch + 1)})
        steps = range(int(log2(batch) * _SIZES_IN_OCTAVE) + 1)
        return [2 ** (step / _SIZES_IN_OCTAVE) for step in steps]

    def _short_plans(self, single: Program, search: Recomputation) -> Iterator[Entry]:
        """From the one that recomputes nothing, in equal ratios up to the longest sample."""

        def plain(size: float) -> Entry:
            return self._plan(self._fused["backward"], self._room(size))

        steps = range(-_SHORT_OCTAVES * _SIZES_IN_OCTAVE, 0)
        size = largest_within(
            self._budget,
            [2 ** (step / _SIZES_IN_OCTAVE) for step in steps],
            lambda size: single.with_entries({"backward": plain(size)}).memory["total"],
        )
        if size is None:
            return
        yield plain(size)
        count = min(round(log2(1 / size) / log2(_LEAST_RATIO)), _MOST_SHORT_PLANS)
        for step in range(1, count):
            room = self._room(size ** (1 - step / count))
            if (level := search.cheapest_within(self._budget, room)) is not None:
                yield search.entry(level, room)

    def _for_pieces(self, size: float) -> Program:
        room = self._room(size)
        entries = {name: self._plan(self._fused[name], room) for name in self._names}
        return self._whole.narrowed(room).with_entries(entries)

    def _room(self, size: float) -> Room:
        samples = int(size * self._samples_for_longest)
        return Room(self._batch, min(max(samples, 1), self._batch.limit), size)
