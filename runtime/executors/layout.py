"""Between PyTorch's layout of a tensor and the one that the kernels keep it in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray


def pytorch_shapes(meta: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """Of every state tensor."""
    shapes = {parameter["name"]: tuple(parameter["shape"]) for parameter in meta["parameters"]}
    gradients = {f"gradient/{name}": shape for name, shape in shapes.items()}
    return (
        shapes | gradients | {name: tuple(shape) for name, shape in meta["optimizer_state"].items()}
    )


def gradient_span(program: Mapping[str, Any]) -> slice:
    """The bytes of memory that hold the gradients, which the plan lays side by side."""
    tensors = [one for name, one in program["tensors"].items() if name.startswith("gradient/")]
    ends = (one["offset"] + prod(one["shape"]) * np.float32().itemsize for one in tensors)
    return slice(min((one["offset"] for one in tensors), default=0), max(ends, default=0))


def pack(
    array: NDArray[Any], tensor: Mapping[str, Any], out: NDArray[Any], first_row: int = 0
) -> None:
    """`array` is some rows of `tensor`, an entry in the program. `out` is all of it, as stored."""
    for stored, own in _pieces(out, tensor, array, first_row):
        stored[...] = own


def unpack(
    stored: NDArray[Any], tensor: Mapping[str, Any], shape: tuple[int, ...], first_row: int = 0
) -> NDArray[Any]:
    """A copy of as many rows as `shape` has."""
    array = np.empty(shape, stored.dtype)
    for piece, own in _pieces(stored, tensor, array, first_row):
        own[...] = piece
    return array


def _pieces(
    stored: NDArray[Any], tensor: Mapping[str, Any], array: NDArray[Any], first_row: int
) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Pairs of views of the same elements. Those of a panel are [output, input, tap]."""
    if "panels" not in tensor:
        first = first_row * prod(array.shape[1:])
        yield stored.reshape(-1)[first : first + array.size].reshape(array.shape), array
        return
    groups, outputs, inputs, taps = tensor["panels"]
    width = stored.shape[-1]
    panels = stored.reshape(groups, -1, taps, inputs, width).transpose(0, 1, 4, 3, 2)
    rows, done = array.reshape(len(array), inputs, taps), 0
    while done < len(rows):
        group, output = divmod(first_row + done, outputs)
        panel, lane = divmod(output, width)
        count = min(width - lane, outputs - output, len(rows) - done)
        yield panels[group, panel, lane : lane + count], rows[done : done + count]
        done += count
