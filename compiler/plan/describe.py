"""A program as the JSON that the runtime and `inspect` read."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from compiler.optimise.bands import Bands
from compiler.optimise.resting import rest_of
from compiler.plan.device import DeviceProgram
from compiler.plan.launches import Launch, arena_buffers, live_bytes
from compiler.plan.program import THREAD_HEADER_BYTES, Parts, Program
from compiler.plan.tensors import fed
from compiler.sizes import describe_shape, largest, ragged_sizes
from runtime.executors.base import input_name


def describe_tensors(program: Program) -> dict[str, Any]:
    """What every executor reads: where each tensor lies, and what each entry does with them."""
    stored, entries = program.stored, program.entry_tensors
    return {
        "lengths": program.lengths,
        "tensors": {name: describe_tensor(program, name) for name in stored},
        "varying": {
            name: describe_shape(tensor.type.shape)
            for name, tensor in stored.items()
            if not all(isinstance(size, int) for size in tensor.type.shape)
        },
        "entries": {name: tensors._asdict() for name, tensors in entries.items()},
    }


def describe_program(program: Program, library: str, is_kernel_by_kernel: bool) -> dict[str, Any]:
    described: dict[str, Any] = {
        "library": library,
        **describe_tensors(program),
        "arena": program.offsets["arena"],
        "threads": {
            "offset": program.offsets["threads"],
            "bytes": THREAD_HEADER_BYTES,
            "scratch": program.thread_bytes - THREAD_HEADER_BYTES,
            "room": program.scratch_room,
        },
        "overread": program.overread,
        "guard": program.guard,
        "mostly_zeros": _mostly_zeros(program),
        "pieces": describe_pieces(program),
    }
    if program.only_predicted:
        last = max(program.only_predicted, key=program.offsets.__getitem__)
        start = program.offsets["arena"] + program.memory["arena"]
        described["only_predicting"] = (
            start,
            program.offsets[last] + program.stored[last].type.bytes,
        )
    number = 0
    for name, entry in program.entries.items():
        flops = sum(kernel.flops for kernel in entry.kernels)
        described["entries"][name] |= {"number": number, "flops": flops}
        number += len(entry.launches) if is_kernel_by_kernel else 1
        if is_kernel_by_kernel:
            launches = [
                _launch(program, launch, time) for time, launch in enumerate(entry.launches)
            ]
            described["entries"][name]["launches"] = launches
    return described


def describe_pieces(program: Program) -> dict[str, list[dict[str, Any]]]:
    """For each entry that takes a piece of a batch, what its plans hold, the smallest first."""
    plans: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
    cut = [(entry.room, name, entry) for name, entry in program.entries.items() if entry.room]
    for room, name, entry in sorted(cut, key=lambda plan: plan[0].longest):
        values = (value for launch in entry.launches for value in launch.slots)
        feeds = (program.stored[input_name(one)] for one in program.entry_tensors[name].feeds)
        shapes = dict.fromkeys([*(one.shape for one in values), *(one.type.shape for one in feeds)])
        products = filter(None, dict.fromkeys(map(ragged_sizes, shapes)))
        plans[name.partition("_")[0]].append(
            {
                "entry": name,
                "samples": room.samples,
                "capacities": [(describe_shape(one), room.capacity(one)) for one in products],
            }
        )
    return dict(plans)


def _mostly_zeros(program: Program) -> list[str]:
    """The optimizer's tensors that a step reads whole, but writes only where rows are in use."""
    launches = program.entries["step"].launches if "step" in program.entries else []
    rests = (rest_of(launch.kernel, launch.slots) for launch in launches)
    names = (str(value.stored_as) for rest in rests if rest for value in rest.watched)
    return [name for name in names if name.startswith("optimizer/")]


def describe_tensor(program: Program, name: str) -> dict[str, Any]:
    tensor = program.stored[name]
    described: dict[str, Any] = {
        "offset": program.offsets[name],
        "shape": [largest(size) for size in tensor.type.shape],
        "dtype": tensor.type.dtype,
    }
    if (filter := tensor.packing) and filter.storage != "f32":
        described["panels"] = [filter.groups, filter.outputs, filter.words.count(filter.depth), 1]
        described["storage"] = filter.storage
    elif filter:
        described["panels"] = [filter.groups, filter.outputs, filter.inputs, filter.taps]
    if tensor.is_transposed:
        described["transposed"] = True
    if tensor.values:
        described["values"] = list(tensor.values)
    if tensor.scale_of:
        described["scale_of"] = tensor.scale_of
    if tensor.fold:
        described["fold"] = tensor.fold._asdict()
    return described


def describe_device(program: DeviceProgram, state: list[str]) -> dict[str, Any]:
    """What it takes to write the weights as C. `state` names the tensors that a caller can read."""
    constants = (name for name, tensor in program.stored.items() if tensor.is_constant)
    layers, feeds = (
        _layers_of_tensors(program),
        (input_name(one.name) for one in fed(program.network)),
    )
    return {
        "batch_bytes": sum(program.stored[name].type.bytes for name in feeds),
        "tensors": {
            name: describe_tensor(program, name)
            | {"home": program.home(name), "layer": layers.get(name)}
            for name in (*state, *constants)
        },
        "extents": {home: program.extents[home] for home in ("flash", "unread")},
        "scaled_inputs": sorted(program.network.scaled_inputs),
    }


def _layers_of_tensors(program: Program) -> dict[str | None, int]:
    """The first node that has a tensor as a parameter, or else one whose work reads it."""
    ops = (op for entry in program.entries.values() for one in entry.kernels for op in one.ops)
    layers = {
        operand.root.stored_as: op.layer
        for op in ops
        if op.layer is not None
        for operand in op.operands
    }
    for number, node in reversed(list(enumerate(program.network.nodes))):
        layers |= {part.name: number for one in node.parameters.values() for part in one.parts}
    return layers


def _launch(program: Program, launch: Launch, time: int) -> dict[str, Any]:
    kernel = launch.kernel
    node = None if kernel.layer is None else program.network.nodes[kernel.layer]
    read = {launch.slots[value] for value in kernel.reads}
    return {
        "kernel": kernel.name,
        "layer": node and f"{node.path} ({node.layer.name})",
        "phase": kernel.phase,
        "flops": kernel.flops,
        "writes": [
            {
                "name": value.stored_as,
                "offset": program.address(launch, launch.slots[value]),
                "bytes": program.stored[value.stored_as].type.bytes
                if value.stored_as
                else launch.buffer(value).bytes,
                "is_float": value.type.dtype == "float32",
                "is_new": launch.slots[value] not in read,
            }
            for value in kernel.writes
        ],
    }


def describe_optimizer_state(program: Program) -> dict[str, tuple[int, ...]]:
    parameters = program.network.held
    names = (name for name in program.stored if name.startswith("optimizer/"))
    return {name: parameters[name.split("/", 2)[2]].shape for name in names}


def describe_step(program: Program) -> dict[str, Any]:
    """What each layer costs in one full batch, and the arena's use from kernel to kernel."""
    entries = program.entries
    entry = entries.get("step") or entries.get("backward") or entries["predict"]
    launches = entry.launches
    layers: defaultdict[int | None, dict[str, int]] = defaultdict(
        lambda: {"flops": 0, "kept_bytes": 0, "recomputed": False}
    )
    for kernel in entry.kernels:
        for op in filter(lambda op: op.operands, kernel.ops):
            layers[op.layer]["flops"] += op.flops
            layers[op.layer]["recomputed"] |= kernel.phase == "recompute"
    holders = {  # of values that overwrite one another, the last
        launch.buffer(value): value
        for launch in launches
        for value in launch.kernel.writes
        if launch.kernel.phase == "forward"
    }
    for buffer, value in holders.items():
        if value.op and not buffer.stored_as and launches[buffer.last].kernel.phase != "forward":
            layers[value.op.layer]["kept_bytes"] += buffer.bytes
    live = live_bytes(arena_buffers(launches), len(launches))
    return {
        "pieces": _piece_costs(program),
        "parts": entry.parts and _describe_parts(entry.parts),
        "layers": {str(number): layers[number] for number in range(len(program.network.nodes))},
        "timeline": [
            {"kernel": kernel.name, "layer": kernel.layer, "phase": kernel.phase, "bytes": held}
            for kernel, held in zip((launch.kernel for launch in launches), live, strict=True)
        ],
    }


def _describe_parts(parts: Parts) -> dict[str, Any]:
    flops = sum(kernel.flops for kernel in parts.kernels)

    def describe(bands: Bands) -> dict[str, Any]:
        layers = [op.layer for kernel in bands.run for op in kernel.ops if op.layer is not None]
        return {
            "layers": [min(layers, default=None), max(layers, default=None)],
            "lines": [bands.lines(bands.run[-1]), largest(bands.run[-1].domain[1])],
            "repeated": bands.repeated_flops / flops,
        }

    return {"bands": [*map(describe, parts.bands)], "tile_widths": parts.tile_widths}


def _piece_costs(program: Program) -> list[dict[str, Any]]:
    """For each plan of a step's pieces: its room, and what recomputing adds to its work."""
    lengths, costs = program.network.per_sample_lengths, []
    for name, entry in program.entries.items():
        if entry.room and name.startswith("backward" if program.network.training else "predict"):
            flops = sum(kernel.flops for kernel in entry.kernels)
            again = sum(kernel.flops for kernel in entry.kernels if kernel.phase == "recompute")
            costs.append(
                {
                    "samples": entry.room.samples,
                    "lengths": {one.name: entry.room.capacity((one.size,)) for one in lengths},
                    "recomputed": again / max(flops - again, 1),
                }
            )
    return sorted(costs, key=lambda cost: [*cost["lengths"].values()])
