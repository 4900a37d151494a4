"""Chooses how many channels each run of kernels takes at a time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from compiler.kernels.tiling import panel_width
from compiler.optimise.channel_runs import Run, channel_runs
from compiler.optimise.channel_tiles import in_tiles, tile_widths
from compiler.optimise.kernel import Kernel
from compiler.plan.launches import arena_buffers, assign_buffers, live_bytes
from compiler.plan.room import Room
from compiler.targets import Target


class Form(NamedTuple):
    """One way to run a unit."""

    kernels: list[Kernel]
    peak: int  # the most live bytes meanwhile
    width: int | None  # of its tiles


class Unit(NamedTuple):
    """A run that can be tiled, or else one kernel. Its first form is whole."""

    run: Run
    forms: list[Form]

    @property
    def leanest(self) -> Form:
        return min(self.forms, key=lambda form: form.peak)

    def fitting(self, limit: int) -> list[Form]:
        """From the widest. If none fits, the leanest."""
        return [form for form in self.forms if form.peak <= limit] or [self.leanest]


def tiling_units(kernels: Sequence[Kernel], target: Target, room: Room | None) -> list[Unit]:
    """No unit's form changes another's memory, so one plan measures a form of each."""
    runs = {run.start: run for run in channel_runs(kernels)}
    units: list[Unit] = []
    while (start := units[-1].run.stop if units else 0) < len(kernels):
        units.append(Unit(runs.get(start) or Run(start, [kernels[start]]), []))
    widths = [tile_widths(unit.run, target.lanes) if unit.run.inner else [] for unit in units]
    for level in range(1 + max(map(len, widths), default=0)):
        chosen = [own[level - 1] if 0 < level <= len(own) else None for own in widths]
        forms = [
            in_tiles(unit.run, width, partial(panel_width, target)) if width else unit.run.kernels
            for unit, width in zip(units, chosen, strict=True)
        ]
        launches = assign_buffers([kernel for form in forms for kernel in form], target, room)
        live = live_bytes(arena_buffers(launches), len(launches))
        spans = pairwise(accumulate(map(len, forms), initial=0))
        for unit, width, form, span in zip(units, chosen, forms, spans, strict=True):
            if width or not level:
                unit.forms.append(Form(form, max(live[slice(*span)]), width))
    return units
