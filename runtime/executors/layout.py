"""Between PyTorch's layout of a tensor and the one that the kernels keep it in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.artifact.encoding import encodings_of
from runtime.executors.base import average_name, gradient_name
from runtime.executors.panels import Panels
from runtime.executors.split import held_parameters


def pytorch_shapes(meta: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """Of every state tensor, as it is held."""
    shapes = {one["name"]: tuple(one["shape"]) for one in held_parameters(meta)}
    gradients = {gradient_name(name): shape for name, shape in shapes.items()}
    averages = {average_name(name): shapes[name] for name in meta.get("averages", ())}
    others = {**meta["optimizer_state"], **meta.get("given", {})}
    return shapes | gradients | averages | {name: tuple(shape) for name, shape in others.items()}


def exchanged_shapes(meta: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """As an executor takes and gives them: a weight in a narrow storage is a matrix of words."""
    encoded = {name: encoding.stored_shape for name, encoding in encodings_of(meta).items()}
    return pytorch_shapes(meta) | encoded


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
    """Pairs of views of the same elements. Those of panels are [panel, output, input, tap]."""
    if "panels" not in tensor:
        first = first_row * prod(array.shape[1:])
        yield stored.reshape(-1)[first : first + array.size].reshape(array.shape), array
        return
    panels = Panels.of(tensor)
    if tensor.get("transposed"):
        own, first_output, first_input = array.T[..., None], 0, first_row
    else:
        own, first_output, first_input = array.reshape(len(array), -1, panels.taps), first_row, 0
    units = (panels.width, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)
    strides = [panels.place(0, *unit) * stored.itemsize for unit in units]
    done = 0
    while done < len(own):
        group, output = divmod(first_output + done, panels.outputs)
        left = min(panels.outputs - output, len(own) - done)
        width = min(panels.width - output % panels.width, left)
        count = left - left % width if width == panels.width else width
        piece = own[done : done + count].reshape(-1, width, *own.shape[1:])
        start = panels.place(group, output, first_input, 0) * stored.itemsize
        yield np.ndarray(piece.shape, stored.dtype, stored, start, strides), piece
        done += count
