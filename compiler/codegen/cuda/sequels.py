"""Saves launches: the one that ends a column sum also runs the small kernels that use its results.

So a batch norm's statistics, or a bias's update, cost no launch of their own.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from compiler.kernels.frame import Routine
from compiler.kernels.gpu.block import GridRoutine, Grids
from compiler.kernels.gpu.combine import combine
from compiler.optimise.kernel import Kernel
from compiler.plan.launches import Launch
from compiler.plan.program import Entry, Program
from compiler.primitives.base import TensorType


def with_sequels(program: Program) -> Program:
    known: dict[Hashable, Routine] = {}
    entries = {}
    for name, entry in program.entries.items():
        pairs = list(_join_sequels(program, entry, known))
        launches, routines = [launch for launch, _ in pairs], [routine for _, routine in pairs]
        entries[name] = replace(entry, launches=launches, routines=routines)
    return program.with_entries(entries)


def _join_sequels(
    program: Program, entry: Entry, known: dict[Hashable, Routine]
) -> Iterator[tuple[Launch, Routine]]:
    number = 0
    while number < len(entry.launches):
        launch, routine = entry.launches[number], entry.routines[number]
        assert isinstance(routine, GridRoutine)
        ending = alone = _ending(launch)
        number += 1
        while (
            len(routine.partials) == len(launch.kernel.column_reductions) > 0
            and number < len(entry.launches)
            and _may_follow(ending.kernel, entry.launches[number].kernel)
            and _keeps_columns_apart(program, joined := _joined(ending, entry.launches[number]))
        ):
            ending, number = joined, number + 1
        if ending is alone:
            yield launch, routine
            continue
        key = ending.kernel.signature(ending.slots), *routine.partials.items()
        if key not in known:
            known[key] = _generate(program, ending, routine)
        yield launch, replace(routine, subroutines=routine.subroutines[:-1])
        yield ending, known[key]


def _ending(launch: Launch) -> Launch:
    """Just a launch's column reductions."""
    ops = launch.kernel.column_reductions
    writes = tuple(value for value in launch.kernel.writes if value.op in ops)
    return _launch(replace(launch.kernel, anchor=None, ops=ops, writes=writes), [launch])


def _joined(ending: Launch, sequel: Launch) -> Launch:
    ops = tuple(dict.fromkeys(ending.kernel.ops + sequel.kernel.ops))
    writes = ending.kernel.writes + sequel.kernel.writes
    starts = ending.kernel.starts or sequel.kernel.starts
    return _launch(replace(ending.kernel, ops=ops, writes=writes, starts=starts), [ending, sequel])


def _launch(kernel: Kernel, parts: Sequence[Launch]) -> Launch:
    """The reductions' operands are summed already, so it loads only what the other ops read."""
    others = (op for op in kernel.ops if op not in kernel.column_reductions)
    loaded = (value for op in others for value in op.operands if value not in kernel.computed)
    where = {value: part.buffer(value) for part in parts for value in part.slots}
    used = {value: where[value] for value in (*loaded, kernel.starts, *kernel.writes) if value}
    buffers = tuple(dict.fromkeys(used.values()))
    return Launch(kernel, {value: buffers.index(own) for value, own in used.items()}, buffers)


def _may_follow(ending: Kernel, sequel: Kernel) -> bool:
    """Whether each of the sequel's elements needs only its own column's results."""
    shapes = {op.results[0].shape for op in ending.column_reductions}
    made = [value for value in sequel.reads if value.root in ending.computed]
    return (
        shapes == {sequel.domain}
        and not TensorType(sequel.domain).is_batched
        and not (sequel.anchor or sequel.column_reductions or sequel.row_ops)
        and bool(made)
        and ending.computed.issuperset(made)
        and sequel.computed.isdisjoint(ending.reads)
    )


def _keeps_columns_apart(program: Program, launch: Launch) -> bool:
    """Blocks run in any order, so memory may be reused only by the same column."""
    # Every column reads all of the table of starts.
    table = launch.kernel.starts and launch.buffer(launch.kernel.starts)
    placed = ((program.address(launch, slot), own) for slot, own in enumerate(launch.buffers))
    spans = {(start, start + own.bytes, own is table) for start, own in placed}
    return all(earlier[1] <= later[0] for earlier, later in combinations(sorted(spans), 2))


def _generate(program: Program, ending: Launch, summing: GridRoutine) -> Routine:
    kernel = ending.kernel
    grids = Grids(kernel, ending.slots, program.target)
    grids.scratch_bytes = summing.subroutines[-1].scratch
    combine(grids, summing.partials, kernel.element_writes)
    return replace(grids.routine(), inherits_scratch=True)
