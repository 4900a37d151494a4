"""A training step as a chain of links, with the memory that each needs in either direction.

A cut may fall anywhere, even inside a branch: it simply costs every value that crosses it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from compiler.optimise.graph import Value
from compiler.optimise.kernel import Kernel
from compiler.optimise.recompute import arrivals, births, forward_stages, savers
from compiler.plan.launches import arena_buffers, assign_buffers, donors, live_bytes
from compiler.plan.room import Room, bytes_of
from compiler.targets import Target

_MOST_LINKS = 128  # longer chains are coarsened, since the search's time is cubic in this
_FLOPS_FOR_BYTE = 4  # what writing a result costs, beside its arithmetic

Amounts = NDArray[np.int64]


@dataclass(frozen=True)
class Link:
    """One or more forward stages, and the backward kernels that need them. Amounts are in bytes."""

    stages: range
    cost: float
    inputs: int  # the values that cross the cut before it
    saved: int  # the values that it is the first to need in the backward pass
    shared: int  # those of its inputs that the link before saves
    forward: int  # the most while it runs and saves, with its inputs
    ahead: Amounts  # the most while it and so many later links run and save nothing, less inputs
    adjoints: int  # what the backward pass holds as it arrives here
    backward: int  # the most from then on, apart from what earlier links saved

    def in_levels(self, level: float) -> Link:
        """With its amounts in units of so many bytes."""
        names = ("inputs", "saved", "shared", "forward", "adjoints", "backward")
        amounts: dict[str, Any] = {name: round(getattr(self, name) / level) for name in names}
        return replace(self, ahead=np.rint(self.ahead / level).astype(np.int64), **amounts)


def links_of(kernels: Sequence[Kernel], target: Target, room: Room | None) -> list[Link]:
    if not (stages := forward_stages(kernels)):
        return []
    step = _Step(kernels, stages, target, room)
    crossing = step.crossing(0)
    size = -(-len(stages) // _MOST_LINKS)
    # Neighbours are merged, cutting where the least crosses.
    windows = range(size, len(stages), size)
    cuts = [0, *(start + int(crossing[start : start + size].argmin()) for start in windows)]
    runs = [range(*ends) for ends in pairwise([*cuts, len(stages)])]
    return [
        step.link(run, cuts[max(number - 1, 0)], cuts[number:], crossing)
        for number, run in enumerate(runs)
    ]


class _Step:
    """Arrays have an entry for each value that could be dropped, or for each stage."""

    def __init__(
        self, kernels: Sequence[Kernel], stages: Sequence[Kernel], target: Target, room: Room | None
    ) -> None:
        born, reached, saver = births(stages), arrivals(kernels, stages), savers(kernels, stages)
        last_read = born | {v: n for n, stage in enumerate(stages) for v in stage.read_roots}

        def size(value: Value) -> int:
            return bytes_of(value.type, room)

        def fresh(number: int, stage: Kernel) -> int:
            """What it writes, but for what it can write in place."""
            dying = [v for v in stage.reads if v in born and last_read[v] == number]
            reused = donors(stage, dying, target)
            return sum(size(v) for v in stage.writes if v in born and v not in reused)

        self._stages, self._fresh = stages, np.array([*map(fresh, range(len(stages)), stages)])
        rows = [(size(v), n, last_read[v], saver.get(v, -1)) for v, n in born.items()]
        self._size, self._born, last, self._saver = np.array(rows, np.int64).reshape(-1, 4).T
        self._last = np.maximum(last, self._saver)

        live = live_bytes(arena_buffers(assign_buffers(kernels, target, room)), len(kernels))
        self._held = np.zeros(len(stages), np.int64)
        for kernel, held in zip(kernels, live, strict=True):
            if kernel in reached:
                self._held[reached[kernel]] = max(self._held[reached[kernel]], held)

        # A value waits at each stage from the last kernel that has it until the one that reads it.
        made = {v: reached.get(k, len(stages)) for k in kernels for v in k.writes} | born
        needed = {v: reached[k] for k in kernels if k in reached for v in k.read_roots}
        waiting = [(size(v), n, made[v]) for v, n in needed.items() if not v.stored_as]
        self._adjoints = self._total(*np.array(waiting, np.int64).reshape(-1, 3).T)

    def crossing(self, first: int) -> Amounts:
        """The cut before each stage, of the values that are made from `first` on."""
        return self._total(self._size * (self._born >= first), self._born + 1, self._last + 1)

    def link(self, run: range, earlier: int, cuts: Sequence[int], crossing: Amounts) -> Link:
        """`earlier` is where the link before starts, and `cuts` where this and the later do."""
        stages, size, saver = self._stages[run.start : run.stop], self._size, self._saver
        is_own = (run.start <= saver) & (saver < run.stop)
        is_shared = (earlier <= saver) & (saver < run.start) & (self._last >= run.start)
        done = self._total(size * is_own, self._last + 1, np.full_like(size, len(self._stages)))
        written = sum(value.type.bytes for stage in stages for value in stage.writes)
        ahead = np.maximum.accumulate((self.crossing(run.start) + self._fresh)[run.start :])
        return Link(
            stages=run,
            cost=sum(stage.flops for stage in stages) + _FLOPS_FOR_BYTE * written,
            inputs=int(crossing[run.start]),
            saved=int(size[is_own].sum()),
            shared=int(size[is_shared].sum()),
            forward=int((crossing + self._fresh + done)[run].max()),
            ahead=ahead[np.array(cuts[1:], np.int64) - run.start - 1],
            adjoints=int(self._adjoints[run[-1]]),
            backward=max(
                int(self._held[run].max() - size[(saver >= 0) & (saver < run.start)].sum()), 0
            ),
        )

    def _total(self, sizes: Amounts, starts: Amounts, stops: Amounts) -> Amounts:
        """At each stage, of the sizes whose range has it."""
        changes = np.zeros(len(self._stages) + 1, np.int64)
        np.add.at(changes, starts, sizes)
        np.subtract.at(changes, np.maximum(starts, stops), sizes)
        return changes.cumsum()[:-1]
