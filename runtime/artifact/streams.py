"""Tensors that pass from place to place a few rows at a time, so that none is ever held twice."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from math import prod
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from runtime.artifact.tensor_file import TensorFile

Shape: TypeAlias = tuple[int, ...]
Blocks: TypeAlias = Iterator[NDArray[Any]]
Tensors: TypeAlias = Mapping[str, NDArray[Any]]

_BLOCK_ELEMENTS = 2**19  # 2 MiB, which stays in cache from one use of a block to the next


def block_shapes(shape: Shape) -> Iterator[Shape]:
    """Runs of whole rows that make up a tensor. Every stream of one shape is cut alike."""
    if not shape:
        yield shape
        return
    rows, *rest = shape
    step = max(_BLOCK_ELEMENTS // max(prod(rest), 1), 1)
    for first in range(0, rows, step):
        yield min(step, rows - first), *rest


def split(array: NDArray[Any]) -> Blocks:
    first = 0
    for shape in block_shapes(array.shape):
        yield array[first : first + shape[0]] if shape else array
        first += shape[0] if shape else 0


def join(blocks: Blocks, shape: Shape) -> NDArray[np.float32]:
    array = np.empty(shape, np.float32)
    for part, block in zip(split(array), blocks, strict=True):
        part[...] = block
    return array


class Stream:
    """One value of a tensor, in PyTorch's layout. Whoever changes the tensor makes a new stream."""

    def __init__(self, shape: Shape, blocks: Callable[[], Blocks]) -> None:
        self.shape, self.blocks = shape, blocks
        self.home: tuple[TensorFile, str] | None = None  # a file that holds it, and its name there
        self.is_known_finite = False

    @staticmethod
    def of(array: NDArray[Any]) -> Stream:
        return Stream(array.shape, lambda: split(array))

    @property
    def bytes(self) -> int:
        return prod(self.shape) * np.float32().itemsize

    def settle(self, file: TensorFile, name: str) -> None:
        """Read from this file from now on, whatever becomes of the first source."""
        self.home, self.blocks = (file, name), lambda: file.blocks(name)

    def is_finite(self) -> bool:
        if not self.is_known_finite:
            self.is_known_finite = all(np.isfinite(block).all() for block in self.blocks())
        return self.is_known_finite

    def equals(self, other: Stream) -> bool:
        pairs = zip(self.blocks(), other.blocks(), strict=True)
        return self.shape == other.shape and all(np.array_equal(*pair) for pair in pairs)


class Streamed(Mapping[str, NDArray[Any]]):
    """Tensors by name, of which each is read only when it is looked up."""

    def __init__(self, streams: Mapping[str, Stream]) -> None:
        self.streams = streams

    def __getitem__(self, name: str) -> NDArray[Any]:
        stream = self.streams[name]
        return join(stream.blocks(), stream.shape)

    def __contains__(self, name: object) -> bool:
        return name in self.streams

    def __iter__(self) -> Iterator[str]:
        return iter(self.streams)

    def __len__(self) -> int:
        return len(self.streams)


def streams_of(*groups: Tensors) -> dict[str, Stream]:
    """All the groups' tensors, with none read. Of two with one name, the later counts."""
    streams: dict[str, Stream] = {}
    for group in groups:
        if isinstance(group, Streamed):
            streams |= group.streams
        else:
            streams |= {name: Stream.of(array) for name, array in group.items()}
    return streams
