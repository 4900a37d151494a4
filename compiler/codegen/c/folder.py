"""The C folder, but for its weights."""

from __future__ import annotations

import json
from collections.abc import Mapping
from itertools import accumulate
from math import prod
from typing import Any

from tvm import tirx

from compiler.codegen.c.expressions import Expressions, c_type
from compiler.codegen.c.printer import print_function
from compiler.codegen.c.rendering import render
from compiler.codegen.interface import Interface
from compiler.layers.arguments import show
from compiler.network import Network
from compiler.plan.program import WORD_BYTES
from compiler.sizes import Shape, evaluate, most_elements
from compiler.tir.builder import expression

_FILES = (
    *("model.h", "model.c", "kernels.h", "kernels.c", "example.c"),
    *("cortex-m/startup.c", "cortex-m/board.ld"),
)


def write_folder(
    interface: Interface, kernels: Mapping[str, Any], entries: Mapping[str, Any]
) -> dict[str, bytes]:
    network = interface.program.network
    helpers = (
        c_type,
        count_in_batch,
        count_in_sample,
        length_field,
        most_elements,
        print_function,
        show,
    )
    context = {
        "interface": interface,
        "training": network.training,
        "seed": _folded(network.training.seed) if network.training else None,
        "parameters": len(network.parameters),
        "header": _safetensors_header(network),
        "kernels": kernels,
        "entries": entries,
        **{helper.__name__: helper for helper in helpers},
    }
    files: dict[str, bytes] = {}
    for name in _FILES:
        files |= render(name, network.name, **context)
    return files


def length_field(name: str) -> str:
    """x_length becomes length_x, and x_length1 becomes length1_x."""
    input, _, axis = name.rpartition("_")
    return f"{axis}_{input}"


def count_in_batch(shape: Shape) -> str:
    """C for the elements that `batch` has, given one sample's shape."""
    return _in_c(_field("samples") * _count(shape))


def count_in_sample(shape: Shape) -> str:
    return _in_c(_count(shape))


def _count(shape: Shape) -> Any:
    sizes = (evaluate(size, lambda length: _field(length_field(length.name))) for size in shape)
    return expression(prod(sizes))


def _in_c(count: Any) -> str:
    return Expressions(lambda field: field.name).whole(count)


def _field(name: str) -> Any:
    return tirx.Var(f"batch->{name}", "int32")


def _folded(seed: int) -> int:
    """Into one word, as the runtime does."""
    return (seed ^ seed >> 32) % 2**32


def _safetensors_header(network: Network) -> str:
    sizes = (WORD_BYTES * prod(parameter.shape) for parameter in network.parameters.values())
    edges = list(accumulate(sizes, initial=0))
    entries = {
        name: {"dtype": "F32", "shape": one.shape, "data_offsets": edges[number : number + 2]}
        for number, (name, one) in enumerate(network.parameters.items())
    }
    text = json.dumps(entries, separators=(",", ":"))
    return text + " " * (-len(text) % 8)
