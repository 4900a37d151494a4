"""The C folder, but for its weights."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import Any

from tvm import tirx

from compiler.codegen.c import record
from compiler.codegen.c.expressions import Expressions, c_type
from compiler.codegen.c.printer import print_function
from compiler.codegen.c.rendering import prefix, render
from compiler.codegen.c.weights import folded_seed
from compiler.codegen.interface import Interface, Port, count_elements
from compiler.layers.parameters import Parameter
from compiler.plan.device import DeviceProgram
from compiler.plan.program import WORD_BYTES
from compiler.tir.builder import Expr, expression
from runtime.data.slots import Axis, axis_size
from runtime.executors.base import input_name
from runtime.executors.panels import Panels
from runtime.executors.words import TERMS_IN_BLOCK
from runtime.weighing import most_targets

_FILES = (
    *("model.h", "model.c", "kernels.h", "kernels.c", "example.c", "CMakeLists.txt"),
    *("cortex-m/startup.c", "cortex-m/board.ld"),
)


def write_folder(
    program: DeviceProgram,
    interface: Interface,
    kernels: Mapping[str, Any],
    entries: Mapping[str, Any],
) -> dict[str, bytes]:
    network, longest = program.network, interface.signature.longest
    fields = {name: _variable(f"batch->{length_field(name)}") for name in longest}
    for length in interface.per_sample:
        fields[length.name] = _variable(f"own_{length_field(length.name)}(batch, sample)")
    panels = Panels(*(_variable(f"t->{name}", "uint32") for name in Panels._fields))
    ports = (*interface.inputs, *interface.targets, *interface.outputs)
    scales = [f"{prefix(network.name)}_scales + {number}" for number in range(len(ports))]

    def count_in_sample(shape: Iterable[Axis]) -> Expr:
        return expression(count_elements(shape, fields))

    def count_in_batch(shape: Sequence[Axis]) -> str:
        if interface.is_ragged(shape):
            return f"total{interface.ragged_shapes.index(tuple(shape))}(batch)"
        return _in_c(_variable("batch->samples") * count_in_sample(shape))

    def show_shape(shape: Iterable[Axis]) -> str:
        sizes = (".." * (not isinstance(one, int)) + str(axis_size(one, longest)) for one in shape)
        return f"[{', '.join(sizes)}]"

    homes = {name: program.home(name) for name in interface.state}
    changing = [one for one in interface.state.values() if homes[one.name] == "arena"]
    frozen = [one for one in interface.state.values() if homes[one.name] != "arena"]
    context = {
        "arena_bytes": program.extents["arena"],
        "borrowed": [
            port for name, port in interface.feeds.items() if input_name(name) in program.borrowed
        ],
        "homes": homes,
        **_slots_context(program, sum(prod(one.shape) for one in changing)),
        "tables": {"changing": changing, "frozen": frozen},
        "tensor_at": {
            one.name: f"{title} + {number}"
            for title, table in (("changing", changing), ("frozen", frozen))
            for number, one in enumerate(table)
        },
        "interface": interface,
        "training": interface.training,
        "regression": interface.signature.regression,
        "most_targets": most_targets(interface.signature),
        "has_averages": bool(network.averaged),
        "seed": folded_seed(network.seed),
        "header": _safetensors_header(network.parameters.values()),
        "kernels": kernels,
        "entries": entries,
        "scale_of": lambda port: scales[ports.index(port)],
        "panel_fields": Panels._fields,
        "place_in_panels": _in_c(panels.place_of(_variable("index", "uint32"))),
        "narrow_tensors": [one for one in interface.state.values() if one.encoding],
        "terms_in_block": TERMS_IN_BLOCK,
        "is_refused": lambda port: _in_c(
            port.refuses(_variable("value", port.dtype), _variable("i"))
        ),
        "count_in_sample": lambda shape: _in_c(count_in_sample(shape)),
        "count_in_batch": count_in_batch,
        "ragged_calls": _batch_calls(interface),
        "most_elements": lambda shape: count_elements(shape, longest),
        **{
            helper.__name__: helper
            for helper in (c_type, length_field, print_function, room_field, show_shape)
        },
    }
    files: dict[str, bytes] = {}
    for name in _FILES:
        files |= render(name, network.name, **context)
    return files | render("named.h", network.name, f"{prefix(network.name)}.h")


def length_field(name: str) -> str:
    """x_length becomes length_x, and x_length1 becomes length1_x."""
    input, _, axis = name.rpartition("_")
    return f"{axis}_{input}"


def room_field(output: Port) -> str:
    return "room" + output.name.removeprefix("output")


def _slots_context(program: DeviceProgram, values: int) -> dict[str, Any]:
    """`values` counts those that training changes."""
    start, size = program.offsets["arena"], program.sizes["arena"]
    activations = range(start // WORD_BYTES, (start + size) // WORD_BYTES)
    return {
        "record": record,
        "state_values": values,
        "state_words": record.record_words(values),
        "activations": activations,
        "state_fits_arena": values <= len(activations),
    }


def _batch_calls(interface: Interface) -> list[tuple[str, str, str]]:
    """Those that take a batch: each one's name, its other parameters, and their names."""
    several = f"const {prefix(interface.program.network.name)}_outputs *outputs", "outputs"
    results = several if interface.outputs[1:] else ("float *output, size_t room", "output, room")
    losses = ("step", "evaluate") if interface.training else ()
    return [("predict", *results), *((name, "float *loss", "loss") for name in losses)]


def _in_c(value: Expr) -> str:
    return Expressions(lambda variable: variable.name).whole(value)


def _variable(name: str, dtype: str = "int32") -> Expr:
    return tirx.Var(name, dtype)


def _safetensors_header(parameters: Collection[Parameter]) -> str:
    sizes = (WORD_BYTES * prod(parameter.shape) for parameter in parameters)
    edges = list(accumulate(sizes, initial=0))
    entries = {
        one.name: {"dtype": "F32", "shape": one.shape, "data_offsets": edges[number : number + 2]}
        for number, one in enumerate(parameters)
    }
    text = json.dumps(entries, separators=(",", ":"))
    return text + " " * (-len(text) % 8)
