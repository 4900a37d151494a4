"""Checkpointing: runs of forward kernels that run again just before the backward pass needs them.

Only values with a batch axis are dropped. Statistics are kept, so nothing is updated twice, and a
kernel that runs again sees the same operands and gives the same bits.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, count

from compiler.network import Checkpoint
from compiler.optimise.graph import Value
from compiler.optimise.kernel import Kernel
from compiler.primitives.base import TensorType


def is_droppable(value: Value) -> bool:
    return value.type.is_batched and not value.stored_as


def forward_stages(kernels: Iterable[Kernel]) -> list[Kernel]:
    """The kernels that could run again. Runs are ranges of this list."""
    return [k for k in kernels if k.phase == "forward" and TensorType(k.domain).is_batched]


def runs_of(kernels: Sequence[Kernel], checkpoints: Iterable[Checkpoint]) -> list[range]:
    """The forward stages that each checkpoint's layers became."""
    numbers = (float("inf") if k.layer is None else k.layer for k in forward_stages(kernels))
    layers = list(accumulate(numbers, max))
    return [range(bisect_left(layers, c.start), bisect_left(layers, c.stop)) for c in checkpoints]


@dataclass(eq=False)
class _Region:
    run: range
    dropped: set[Value]  # written inside, and read by no forward kernel outside
    state: set[str]  # the named tensors that it reads
    inner: list[_Region] = field(default_factory=list)


def recompute(kernels: Sequence[Kernel], runs: Iterable[range]) -> list[Kernel]:
    """Insert the replays of runs, which are nested or disjoint."""
    stages = forward_stages(kernels)
    pending = _Pending()
    pending.add(_regions(stages, runs))
    schedule: list[Kernel] = []
    for kernel in kernels:
        while region := pending.take_due(kernel):
            pending.add(region.inner)
            for stage in stages[region.run.start : region.run.stop]:
                replay = stage.writing([value for value in stage.writes if value in region.dropped])
                schedule.append(replace(replay, phase="recompute"))
        schedule.append(kernel)
    return _without_unread_writes(schedule)


class _Pending:
    """The regions that have yet to run again, found by what makes them due."""

    def __init__(self) -> None:
        self._turns: dict[_Region, int] = {}
        self._clock = count()
        self._by_cause: defaultdict[Value | str | None, set[_Region]] = defaultdict(set)

    def add(self, regions: Iterable[_Region]) -> None:
        for region in regions:
            self._turns[region] = next(self._clock)
            for cause in region.dropped | region.state:
                self._by_cause[cause].add(region)

    def take_due(self, kernel: Kernel) -> _Region | None:
        """A region must run again before its values are read, or its parameters are updated."""
        if kernel.phase == "forward":
            return None
        causes = (*kernel.read_roots, *(value.stored_as for value in kernel.writes))
        due = (region for cause in causes for region in self._by_cause.get(cause, ()))
        if first := min(due, key=self._turns.__getitem__, default=None):
            for cause in first.dropped | first.state:
                self._by_cause[cause].remove(first)
        return first


def _regions(stages: Sequence[Kernel], runs: Iterable[range]) -> list[_Region]:
    last_reader = {value: i for i, stage in enumerate(stages) for value in stage.read_roots}
    outermost: list[_Region] = []
    enclosing: list[_Region] = []
    for run in sorted(filter(None, set(runs)), key=lambda run: (run.start, -run.stop)):
        inside = stages[run.start : run.stop]
        written = (value for stage in inside for value in stage.writes if is_droppable(value))
        region = _Region(
            run,
            {value for value in written if last_reader.get(value, 0) < run.stop},
            {value.stored_as for stage in inside for value in stage.read_roots if value.stored_as},
        )
        while enclosing and enclosing[-1].run.stop <= run.start:
            enclosing.pop()
        (enclosing[-1].inner if enclosing else outermost).append(region)
        enclosing.append(region)
    return outermost


def _without_unread_writes(schedule: Sequence[Kernel]) -> list[Kernel]:
    awaited: set[Value] = set()
    kept = []
    for kernel in reversed(schedule):
        if writes := [value for value in kernel.writes if value.stored_as or value in awaited]:
            kept.append(kernel.writing(writes))
            awaited.difference_update(writes)
            awaited.update(kept[-1].read_roots)
    return kept[::-1]
