"""Fits a budget that whole tensors cannot: with bands of lines, and tiles of channels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice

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

    def planned(limit: int, scratch: int) -> Program:
        return whole.with_entries(
            {n: one.within(limit, scratch, plan) for n, one in entries.items()}
        )

    least = max(entry.least for entry in entries.values())
    if least >= max(whole.entries[name].arena for name in names):
        return whole
    harmless = int(least * _HARMLESS)
    leanest = planned(harmless, least - harmless)
    memory = leanest.memory
    spare = budget - memory["total"]
    for _ in range(_ATTEMPTS):
        if spare <= 0:
            break
        program = planned(least + spare, max(memory["arena"] + memory["scratch"] - least, 0))
        if (excess := program.memory["total"] - budget) <= 0:
            return program
        spare -= min(max(excess, spare // 4), spare // 2)
    return leanest


class _Entry:
    def __init__(self, kernels: Sequence[Kernel], whole: Program, room: Room | None) -> None:
        self._kernels, self._target, self._room = kernels, whole.target, room
        self._batch = whole.network.samples.size

    @property
    def least(self) -> int:
        return min(banding.least for banding in self._bandings)

    def within(self, limit: int, scratch: int, plan: PlanEntry) -> Entry:
        """`limit` is for the live values. A kernel's scratch may take so much more."""
        banding = next(one for one in self._bandings if one.least <= max(limit, self.least))
        path = banding.within(limit)
        banded = (one.kernels() if isinstance(one, Bands) else [one] for one in path)
        choices = [unit.fitting(limit) for unit in self._units([*chain(*banded)])]
        while True:
            forms = [own[0] for own in choices]
            entry = plan([kernel for form in forms for kernel in form.kernels], self._room)
            routines = iter(entry.routines)
            needs = (max(one.scratch for one in islice(routines, len(f.kernels))) for f in forms)
            narrower = [
                own[1:] if own[1:] and own[0].peak + need > limit + scratch else own
                for own, need in zip(choices, needs, strict=True)
            ]
            if narrower == choices:
                bands = [one for one in path if isinstance(one, Bands)]
                widths = [form.width for form in forms if form.width]
                return replace(entry, parts=Parts(banding.kernels, bands, widths))
            choices = narrower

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
