"""The cheapest recomputation for every amount of memory, by dynamic programming over a chain.

This is Rotor's recurrence. A run of links is solved either by keeping all that its first link
saves and solving the rest, or by running ahead from its inputs alone, solving the remainder, and
then solving the part that was run over.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from compiler.optimise.kernel import Kernel
from compiler.plan.links import Link, links_of
from compiler.plan.room import Room
from compiler.targets import Target

_MEMORY_LEVELS = 512
_MOST_FORWARD_PASSES = 16  # beyond this, saving a little more memory costs far too much time


class Chain:
    """`levels` are the amounts of memory at which the work falls, from the least."""

    def __init__(self, kernels: Sequence[Kernel], target: Target, room: Room | None) -> None:
        self._links = links = links_of(kernels, target, room)
        self._table = _Table(links) if links else None
        self.levels: list[int] = [0]
        if self._table:
            costs = self._table.costs[0, 0, len(links) - 1]
            affordable = costs <= _MOST_FORWARD_PASSES * sum(link.cost for link in links)
            improves = costs < np.append(np.inf, costs[:-1])
            self.levels = np.flatnonzero(affordable & improves).tolist()

    def runs(self, level: int) -> tuple[range, ...]:
        """Of forward stages, to recompute."""
        runs, links = self._table.runs(level) if self._table else [], self._links
        return tuple(
            range(links[first].stages.start, links[stop].stages.start) for first, stop in runs
        )


class _Table:
    """costs[k, i, j, m]: the least extra work for links i to j in m levels of memory.

    k is 1 if the link before i is kept, so that some of i's inputs are paid for.
    """

    def __init__(self, links: Sequence[Link]) -> None:
        count = len(links)
        total = sum(link.saved for link in links) + max(link.backward for link in links)
        level = max(total, 1) / _MEMORY_LEVELS
        self.links = links = [link.in_levels(level) for link in links]
        self.elapsed = np.array([*accumulate((link.cost for link in links), initial=0)], np.float32)
        most = max(max(link.backward, link.forward + links[-1].adjoints) for link in links)
        self.levels = sum(link.saved for link in links) + most + 1
        self.costs = np.empty((2, count, count, self.levels), np.float32)
        for first in reversed(range(count)):
            for last in range(first, count):
                costs = self.costs[:, first, last]
                costs[:] = self._options(0, first, last).min(axis=0)
                if links[first].shared:
                    costs[1] = self._options(1, first, last).min(axis=0)

    def _options(self, is_after_kept: int, first: int, last: int) -> NDArray[np.float32]:
        """Row 0 keeps the first link. Row r runs over r links, and comes back to them later."""
        link, levels = self.links[first], self.levels
        paid, adjoints = link.shared * is_after_kept, self.links[last].adjoints
        options = np.full((last - first + 1, levels), np.inf, np.float32)
        rest = self.costs[1, first + 1, last, : levels - link.saved] if first < last else 0
        options[0, link.saved :] = rest
        options[0, : max(link.backward, adjoints + link.forward - paid)] = np.inf

        held = min(link.inputs - paid, levels)
        running_ahead = options[1:, held:]
        later = self.costs[0, first + 1 : last + 1, last, : levels - held]
        np.add(later, self.costs[is_after_kept, first, first:last, held:], out=running_ahead)
        running_ahead += self.elapsed[first + 1 : last + 1, None] - self.elapsed[first]
        needs = adjoints + link.ahead[: last - first, None]
        tight = running_ahead[:, : needs.max(initial=0)]
        tight[np.arange(tight.shape[1]) < needs] = np.inf
        return options

    def runs(self, level: int) -> list[tuple[int, int]]:
        runs, unsolved = [], [(0, 0, len(self.links) - 1, level)]
        while unsolved:
            is_after_kept, first, last, level = unsolved.pop()
            link = self.links[first]
            if self.costs[is_after_kept, first, last, level] == 0:
                continue
            if skipped := int(self._options(is_after_kept, first, last)[:, level].argmin()):
                held = link.inputs - link.shared * is_after_kept
                runs.append((first, first + skipped))
                unsolved.append((0, first + skipped, last, level - held))
                unsolved.append((is_after_kept, first, first + skipped - 1, level))
            else:
                unsolved.append((1, first + 1, last, level - link.saved))
        return runs
