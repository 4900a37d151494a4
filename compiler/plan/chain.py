"""The cheapest recomputation for every amount of memory, by dynamic programming over a chain.

This is Rotor's recurrence. A run of stages is solved either by keeping all that its first stage
saves and solving the rest, or by running ahead from its inputs alone, solving the remainder, and
then solving the part that was run over. A cut may fall anywhere, even inside a branch: it simply
costs every value that crosses it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from compiler.optimise.kernel import Kernel
from compiler.optimise.recompute import forward_stages, is_droppable
from compiler.plan.launches import arena_buffers, assign_buffers, live_bytes
from compiler.plan.room import Room, bytes_of
from compiler.targets import Target

_MOST_LINKS = 128  # longer chains are coarsened, since the time is cubic in this
_MEMORY_LEVELS = 512
_MOST_FORWARD_PASSES = 16  # beyond this, saving a little more memory costs far too much time
_FLOPS_FOR_BYTE = 4  # what writing a result costs, beside its arithmetic


@dataclass(frozen=True)
class _Link:
    """One or more forward stages. Amounts are in bytes."""

    start: int
    cost: float
    inputs: int  # the values that cross the cut before it
    saved: int  # for the backward pass, of the values that it is the last to read going forward
    peak: int  # during its own backward pass, apart from what earlier links saved


class Chain:
    """`levels` are the amounts of memory at which the work falls, from the least."""

    def __init__(self, kernels: Sequence[Kernel], target: Target, room: Room | None) -> None:
        stages = _measure(kernels, target, room)
        links = _coarsen(stages)
        self._edges = [link.start for link in links] + [len(stages)]
        self._table = _Table(links) if links else None
        self.levels: list[int] = [0]
        if self._table:
            costs = self._table.costs[0, len(links) - 1]
            affordable = costs <= _MOST_FORWARD_PASSES * sum(link.cost for link in links)
            improves = costs < np.append(np.inf, costs[:-1])
            self.levels = np.flatnonzero(affordable & improves).tolist()

    def runs(self, level: int) -> tuple[range, ...]:
        """Of forward stages, to recompute."""
        runs = self._table.runs(level) if self._table else []
        return tuple(range(self._edges[first], self._edges[stop]) for first, stop in runs)


def _measure(kernels: Sequence[Kernel], target: Target, room: Room | None) -> list[_Link]:
    stages = forward_stages(kernels)
    numbers = {stage: number for number, stage in enumerate(stages)}
    born = {v: numbers[stage] for stage in stages for v in stage.writes if is_droppable(v)}
    last_read = born | {
        v: numbers[stage] for stage in stages for v in stage.read_roots if v in born
    }
    needed_later = {v for kernel in kernels if kernel.phase != "forward" for v in kernel.read_roots}
    crossing, saved, peaks = np.zeros((3, len(stages) + 1), np.int64)
    for value, number in born.items():
        size = bytes_of(value.type, room)
        crossing[number + 1] += size
        crossing[last_read[value] + 1] -= size
        saved[last_read[value]] += size * (value in needed_later)

    # A backward kernel belongs to the last stage that does not come after its layer.
    layers = list(accumulate((np.inf if s.layer is None else s.layer for s in stages), max))
    saved_before = saved.cumsum() - saved
    live = live_bytes(arena_buffers(assign_buffers(kernels, target, room)), len(kernels))
    for kernel, held in zip(kernels, live, strict=True):
        if kernel in numbers or kernel.phase == "backward":
            layer = np.inf if kernel.layer is None else kernel.layer
            number = numbers.get(kernel, max(int(np.searchsorted(layers, layer, "right")) - 1, 0))
            peaks[number] = max(peaks[number], held - saved_before[number])
    costs = (s.flops + _FLOPS_FOR_BYTE * sum(v.type.bytes for v in s.writes) for s in stages)
    columns = (
        range(len(stages)),
        costs,
        crossing.cumsum().tolist(),
        saved.tolist(),
        peaks.tolist(),
    )
    return list(map(_Link, *columns))


def _coarsen(stages: Sequence[_Link]) -> list[_Link]:
    """Merge neighbours, cutting where the least crosses."""
    size = max(-(-len(stages) // _MOST_LINKS), 1)
    windows = (stages[start : start + size] for start in range(size, len(stages), size))
    cuts = [0, *(min(window, key=lambda stage: stage.inputs).start for window in windows)]
    links = []
    for start, stop in pairwise([*cuts, len(stages)] if stages else []):
        merged = stages[start:stop]
        before = list(accumulate((stage.saved for stage in merged), initial=0))
        peak = max(stage.peak + held for stage, held in zip(merged, before, strict=False))
        links.append(_Link(start, sum(s.cost for s in merged), merged[0].inputs, before[-1], peak))
    return links


class _Table:
    """costs[i, j, m]: the least extra work for links i to j in m levels of memory."""

    def __init__(self, links: Sequence[_Link]) -> None:
        count = len(links)
        total = sum(link.saved for link in links) + max(link.peak for link in links)
        level = max(total, 1) / _MEMORY_LEVELS
        self.inputs = [round(link.inputs / level) for link in links]
        self.saved = [round(link.saved / level) for link in links]
        self.peaks = [max(round(link.peak / level), 0) for link in links]
        self.elapsed = np.array(
            list(accumulate((link.cost for link in links), initial=0)), np.float32
        )
        self.levels = sum(self.saved) + max(self.peaks) + 1
        self.costs = np.full((count, count, self.levels), np.inf, np.float32)
        for first in reversed(range(count)):
            self.costs[first, first, self.peaks[first] :] = 0
            for last in range(first + 1, count):
                self.costs[first, last] = self._options(first, last).min(axis=0)

    def _options(self, first: int, last: int) -> np.ndarray:
        """Row 0 keeps the first link. Row r runs over r links, and comes back to them later."""
        options = np.full((last - first + 1, self.levels), np.inf, np.float32)
        saved, held = self.saved[first], min(self.inputs[first], self.levels)
        options[0, saved:] = self.costs[first + 1, last, : self.levels - saved]
        options[0, : self.peaks[first]] = np.inf
        replayed = self.elapsed[first + 1 : last + 1, None] - self.elapsed[first]
        rest = self.costs[first + 1 : last + 1, last, : self.levels - held]
        options[1:, held:] = rest + self.costs[first, first:last, held:] + replayed
        return options

    def runs(self, level: int) -> list[tuple[int, int]]:
        runs, unsolved = [], [(0, len(self.costs) - 1, level)]
        while unsolved:
            first, last, level = unsolved.pop()
            if self.costs[first, last, level] == 0:
                continue
            if skipped := int(self._options(first, last)[:, level].argmin()):
                runs.append((first, first + skipped))
                unsolved.append((first + skipped, last, level - self.inputs[first]))
                unsolved.append((first, first + skipped - 1, level))
            else:
                unsolved.append((first + 1, last, level - self.saved[first]))
        return runs
