"""Plans an entry's frozen front and its rest as two more entries, so that a run can keep the one.

They share the whole entry's kernels and its arena. What passes between them lies there too, and
the runtime sees it as the first one's outputs and the second one's feeds.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from compiler.optimise.front import Front
from compiler.optimise.kernel import Kernel, Schedules
from compiler.plan.program import Entry, Program
from compiler.plan.search import PlanEntry
from compiler.plan.tensors import fed
from compiler.sizes import describe_shape
from runtime.executors.base import front_name, input_name, kept_name, output_name, rest_name

_ENTRIES = ("step", "backward", "evaluate")
_LEAST_SHARE = 1 / 8  # of an entry's arithmetic
# Two cores do about so many flops while a byte is stored and fetched, at 1 GB/s or at 200 MB/s.
_FLOPS_FOR_BYTE_IN_MEMORY, _FLOPS_FOR_BYTE_ON_DISK = 100, 500
_BYTES_FOR_SAMPLE = 1 << 14  # take as long as Python does to find one


def with_fronts(program: Program, fused: Schedules, plan: PlanEntry) -> Program:
    """For each entry where that gains enough, and fits the budget."""
    network = program.network
    changed = {name for tensors in program.entry_tensors.values() for name in tensors.changes}
    given = "control/", "given/"
    fixed = {name for name in program.stored if not (name in changed or name.startswith(given))}
    fixed -= {input_name(one.name) for one in fed(network)}
    inputs = {input_name(one.name) for one in network.inputs}
    for name in filter(program.entries.__contains__, _ENTRIES):
        front = Front.of(fused[name], inputs, fixed, network.samples)
        first = front.first_half(fused[name])
        costs = (
            _LEAST_SHARE * _flops(fused[name]),
            _FLOPS_FOR_BYTE_IN_MEMORY * _bytes(program, front.second_half(fused[name])),
        )
        if _flops(first[:-1]) >= max(costs):
            cut = _halved(program, name, front, first, plan)
            program = cut or replace(program, crowded_fronts=(*program.crowded_fronts, name))
    return program


def _halved(
    program: Program, name: str, front: Front, first: list[Kernel], plan: PlanEntry
) -> Program | None:
    """With both halves of an entry, unless the budget stands in their way."""
    # An entry of several plans would need the frontier in several places.
    if [one for one in program.entries if one.startswith(name)] != [name]:
        return None
    whole, budget = program.entries[name], program.network.memory
    if whole.parts:  # its halves would have whole tensors
        return None
    second = front.second_half(whole.kernels)
    halves = {
        front_name(name): _without_boundary(plan(first, whole.room), len(first) - 1),
        rest_name(name): _without_boundary(plan(second, whole.room), 0),
    }
    cut = program.with_entries(halves)
    return None if budget and cut.memory["total"] > budget else cut


def describe_fronts(program: Program, described: dict[str, Any]) -> None:
    """Add them to what `describe_program` gave."""
    described["fronts"], entries = {}, described["entries"]
    for name in (name for name in _ENTRIES if front_name(name) in program.entries):
        front, rest = (program.entries[half(name)] for half in (front_name, rest_name))
        assert front.boundary and rest.boundary
        kept = {kept_name(name, n): value for n, value in enumerate(rest.boundary.kernel.writes)}
        for boundary, tensor_name in ((front.boundary, output_name), (rest.boundary, input_name)):
            for own, value in kept.items():
                described["varying"][tensor_name(own)] = describe_shape(value.shape)
                described["tensors"][tensor_name(own)] = {
                    "offset": program.address(boundary, boundary.slots[value]),
                    "shape": [boundary.buffer(value).bytes // 4],
                    "dtype": value.type.dtype,
                }
        entries[front_name(name)]["feeds"] = _feeds(program, front.kernels)
        entries[rest_name(name)]["feeds"] += tuple(kept)
        # They decide the number of threads, and that the order of a sum over the batch.
        entries[rest_name(name)]["flops"] = entries[name]["flops"]
        size = _bytes(program, [rest.boundary.kernel, *rest.kernels])
        described["fronts"][name] = {
            "kept": list(kept),
            "rest_reads": _feeds(program, rest.kernels),
            "suits_disk": _flops(front.kernels) >= _FLOPS_FOR_BYTE_ON_DISK * size,
        }
    if program.crowded_fronts:
        described["crowded_fronts"] = list(program.crowded_fronts)
    if budget := program.network.memory:  # what it leaves for the threads' scratch and the results
        described["spare"] = budget - program.memory["total"] + program.memory["scratch"]


def _without_boundary(entry: Entry, place: int) -> Entry:
    launches, routines = [*entry.launches], [*entry.routines]
    del routines[place]
    return replace(entry, boundary=launches.pop(place), launches=launches, routines=routines)


def _flops(kernels: Iterable[Kernel]) -> int:
    return sum(kernel.flops for kernel in kernels)


def _feeds(program: Program, kernels: Iterable[Kernel]) -> list[str]:
    read = {value.stored_as for kernel in kernels for value in kernel.read_roots}
    return [one.name for one in fed(program.network) if input_name(one.name) in read]


def _bytes(program: Program, second_half: list[Kernel]) -> int:
    """What it costs to keep all that the rest reads of a full batch."""
    read = {value for kernel in second_half for value in kernel.read_roots if value.stored_as}
    values = *second_half[0].writes, *(value for value in read if value.type.is_batched)
    return sum(value.type.bytes for value in values) + program.network.batch * _BYTES_FOR_SAMPLE
