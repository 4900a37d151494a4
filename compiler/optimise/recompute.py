"""Checkpointing: runs of forward kernels that run again just before the backward pass needs them.

Only values with a batch axis are dropped. Statistics are kept, so nothing is updated twice, and a
kernel that runs again sees the same operands and gives the same bits.

A run makes again all of its values that are still needed, its results too. So nothing that it
makes is held while it runs, or while what follows it is differentiated.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, count
from math import inf

from compiler.network import Checkpoint, Network
from compiler.optimise.graph import Value
from compiler.optimise.kernel import Kernel
from compiler.primitives.base import TensorType
from compiler.primitives.movement import Slice


def is_droppable(value: Value) -> bool:
    return value.type.is_batched and not value.stored_as


def forward_stages(kernels: Iterable[Kernel]) -> list[Kernel]:
    """The kernels that could run again. Runs are ranges of this list."""
    return [k for k in kernels if k.phase == "forward" and TensorType(k.domain).is_batched]


def births(stages: Sequence[Kernel]) -> dict[Value, int]:
    """The stage that makes each value that could be dropped."""
    written = ((value, number) for number, stage in enumerate(stages) for value in stage.writes)
    return {value: number for value, number in written if is_droppable(value)}


def arrivals(kernels: Sequence[Kernel], stages: Sequence[Kernel]) -> dict[Kernel, int]:
    """How far back each kernel of the backward pass is: the last stage that is still needed.

    A later layer's value does not count, lest one that a skip carries far hold up all the rest.
    """
    born, layers, reached, stage = births(stages), _layers(stages), {}, 0
    for kernel in reversed(kernels):
        if kernel.phase != "forward":
            end = bisect_right(layers, inf if kernel.layer is None else kernel.layer)
            read = (born[value] for value in kernel.read_roots if born.get(value, end) < end)
            reached[kernel] = stage = max([stage, *read])
    return reached


def savers(kernels: Sequence[Kernel], stages: Sequence[Kernel]) -> dict[Value, int]:
    """For each value that is saved for the backward pass, the stage that first needs it there."""
    born, reached = births(stages), arrivals(kernels, stages)
    reads = ((v, reached[k]) for k in reversed(kernels) if k in reached for v in k.read_roots)
    return {value: max(stage, born[value]) for value, stage in reads if value in born}


def _layers(stages: Sequence[Kernel]) -> list[float]:
    return list(accumulate((inf if stage.layer is None else stage.layer for stage in stages), max))


def runs_of(kernels: Sequence[Kernel], checkpoints: Iterable[Checkpoint]) -> list[range]:
    """The forward stages that each checkpoint's layers became.

    Its results are kept, so last stages that make nothing else are left out.
    """
    stages = forward_stages(kernels)
    layers, saver = _layers(stages), savers(kernels, stages)
    last_reader = {value: i for i, stage in enumerate(stages) for value in stage.read_roots}

    def run(start: int, stop: int) -> range:
        inner = (value for value in births(stages[start:stop]) if last_reader.get(value, 0) < stop)
        ends = (saver[value] + 1 for value in inner if value in saver)
        return range(start, min(max(ends, default=start), stop))

    return [run(bisect_left(layers, c.start), bisect_left(layers, c.stop)) for c in checkpoints]


def spare_slices(kernels: Sequence[Kernel], network: Network) -> list[range]:
    """The stages that copy a layer's trained channels out of values that are kept anyway."""
    stages = forward_stages(kernels)
    saver = savers(kernels, stages)

    def is_spare(stage: Kernel) -> bool:
        if stage.layer is None or not (stage.anchor and isinstance(stage.anchor.primitive, Slice)):
            return False
        is_split = any(one.split for one in network.nodes[stage.layer].parameters.values())
        return is_split and all(value in saver for value in filter(is_droppable, stage.read_roots))

    return [range(number, number + 1) for number, stage in enumerate(stages) if is_spare(stage)]


@dataclass(eq=False)
class _Region:
    run: range
    dropped: set[Value]
    state: set[str]  # the named tensors that it reads
    inner: list[_Region] = field(default_factory=list)


def recompute(kernels: Sequence[Kernel], runs: Iterable[range]) -> list[Kernel]:
    """Insert the replays of runs, which are nested or disjoint."""
    stages = forward_stages(kernels)
    pending, reached = _Pending(), arrivals(kernels, stages)
    pending.add(_regions(stages, runs))
    schedule: list[Kernel] = []
    for kernel in kernels:
        while kernel in reached and (region := pending.take_due(kernel, reached[kernel])):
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

    def take_due(self, kernel: Kernel, stage: int) -> _Region | None:
        """A region runs again before its parameters are updated, or its values are read.

        What is read before the backward pass has come back to the region is kept until then.
        """
        read = (region for value in kernel.read_roots for region in self._by_cause.get(value, ()))
        updated = (self._by_cause.get(value.stored_as, ()) for value in kernel.writes)
        due = chain((region for region in read if stage < region.run.stop), *updated)
        if first := min(due, key=self._turns.__getitem__, default=None):
            for cause in first.dropped | first.state:
                self._by_cause[cause].remove(first)
        return first


def _regions(stages: Sequence[Kernel], runs: Iterable[range]) -> list[_Region]:
    outermost: list[_Region] = []
    enclosing: list[_Region] = []
    for run in sorted(filter(None, set(runs)), key=lambda run: (run.start, -run.stop)):
        inside = stages[run.start : run.stop]
        region = _Region(
            run,
            set(births(inside)),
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
