"""Fits a budget that whole tensors cannot: with bands of lines, and tiles of channels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain

from compiler.optimise.bands import Bands
from compiler.optimise.kernel import Kernel, Schedules
from compiler.optimise.recompute import forward_stages, recompute
from compiler.plan.banding import Banding
from compiler.plan.chain import Chain
from compiler.plan.program import Entry, Parts, Program
from compiler.plan.room import Room
from compiler.plan.search import PlanEntry
from compiler.plan.tiles import Unit, tiling_units

_ATTEMPTS = 4  # each generates its kernels, since only they know their scratch memory
_RECOMPUTATIONS = 4  # of each kind that are tried
# Of the least live bytes. Kernels below it stay as they are: not even their scratch sets the peak.
_HARMLESS = 0.75


def in_parts(budget: int, fused: Schedules, whole: Program, plan: PlanEntry) -> Program:
    """With the entries and rooms of `whole`. The quickest that fits, or else the leanest."""
    names = [name for name in whole.entries if name in fused and name != "decode"]
    entries = {name: _Entry(fused[name], whole, whole.entries[name].room) for name in names}

    def planned(limit: int) -> Program:
        return whole.with_entries({name: one.within(limit, plan) for name, one in entries.items()})

    least = max(entry.least for entry in entries.values())
    leanest = planned(int(least * _HARMLESS))
    limit = least + budget - leanest.memory["total"]
    for attempt in range(_ATTEMPTS):
        if limit <= least:
            break
        program = planned(limit)
        if (excess := program.memory["total"] - budget) <= 0:
            return program
        limit -= max(excess, (limit - least) * (attempt + 1) // (2 * _ATTEMPTS))
    return leanest


class _Entry:
    def __init__(self, kernels: Sequence[Kernel], whole: Program, room: Room | None) -> None:
        self._kernels, self._target, self._room = kernels, whole.target, room
        self._batch = whole.network.samples.size

    @property
    def least(self) -> int:
        return min(banding.least for banding in self._bandings)

    def within(self, limit: int, plan: PlanEntry) -> Entry:
        reachable = max(limit, self.least)
        banding = next(one for one in self._bandings if one.least <= reachable)
        path = banding.within(limit)
        banded = (one.kernels() if isinstance(one, Bands) else [one] for one in path)
        forms = [unit.within(limit) for unit in self._units([*chain(*banded)])]
        parts = Parts(
            banding.kernels,
            [one for one in path if isinstance(one, Bands)],
            [form.width for form in forms if form.width],
        )
        kernels = [kernel for form in forms for kernel in form.kernels]
        return replace(plan(kernels, self._room), parts=parts)

    def _units(self, kernels: Sequence[Kernel]) -> list[Unit]:
        return tiling_units(kernels, self._target, self._room)

    @cached_property
    def _bandings(self) -> list[Banding]:
        """For ever more recomputation, until the forward pass sets the peak."""
        bandings = [Banding(self._units(self._kernels), self._batch, self._room)]
        if all(kernel.phase == "forward" for kernel in self._kernels):
            return bandings
        runs = dict.fromkeys(self._recomputations(bandings[0].units))
        schedules = (recompute(self._kernels, one) for one in runs if one)
        for kernels in sorted(schedules, key=lambda kernels: sum(one.flops for one in kernels)):
            bandings.append(Banding(self._units(kernels), self._batch, self._room))
        return bandings

    def _recomputations(self, units: Sequence[Unit]) -> Iterator[tuple[range, ...]]:
        """A tiled run that is replayed joins its own backward pass, and so keeps only its input."""
        stages = {kernel: number for number, kernel in enumerate(forward_stages(self._kernels))}
        later = (kernel for kernel in self._kernels if kernel.phase != "forward")
        saved = {value for kernel in later for value in kernel.read_roots}
        keeping = {}
        for unit in units:
            own = [kernel for kernel in unit.run.kernels if kernel in stages]
            kept = sum(v.type.bytes for kernel in own for v in kernel.writes if v in saved)
            if kept and unit.run.inner:
                keeping[range(stages[own[0]], stages[own[-1]] + 1)] = kept
        blocks = sorted(keeping, key=keeping.__getitem__, reverse=True)
        rotor = Chain(self._kernels, self._target, self._room)
        for step in range(_RECOMPUTATIONS):
            yield tuple(blocks[: len(blocks) >> step])
            yield rotor.runs(rotor.levels[len(rotor.levels) * step // _RECOMPUTATIONS])
