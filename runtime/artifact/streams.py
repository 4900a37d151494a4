"""Tensors that pass from place to place a few rows at a time, so that none is ever held twice."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property
from math import isfinite, prod
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from runtime.artifact import bfloat16

if TYPE_CHECKING:
    from runtime.artifact.tensor_file import TensorFile

Shape: TypeAlias = tuple[int, ...]
Blocks: TypeAlias = Iterator[NDArray[Any]]
Tensors: TypeAlias = Mapping[str, NDArray[Any]]
Dtype: TypeAlias = Literal["F32", "BF16", "I32"]  # as safetensors names them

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


def recut(parts: Blocks, shape: Shape) -> Blocks:
    """Runs of any number of rows, cut as a stream is. Rows past the last are left out."""
    held: list[NDArray[Any]] = []
    for rows, *_ in block_shapes(shape):
        while sum(map(len, held)) < rows:
            held.append(next(parts))
        joined = np.concatenate(held) if held[1:] else held[0]
        held = [joined[rows:]] if len(joined) > rows else []
        yield joined[:rows]


def regrouped(parts: Blocks, multiple: int) -> Blocks:
    """In runs that are, but for the last, a multiple of so many rows."""
    held: list[NDArray[Any]] = []
    for part in parts:
        held.append(part)
        if whole := sum(map(len, held)) // multiple * multiple:
            joined = np.concatenate(held)
            held = [joined[whole:]] if len(joined) > whole else []
            yield joined[:whole]
    if held:
        yield np.concatenate(held)


def join(blocks: Blocks, shape: Shape, dtype: Any = np.float32) -> NDArray[Any]:
    array = np.empty(shape, dtype)
    for part, block in zip(split(array), blocks, strict=True):
        part[...] = block
    return array


class Stream:
    """One value of a tensor, in PyTorch's layout. Whoever changes the tensor makes a new stream."""

    def __init__(self, shape: Shape, blocks: Callable[[], Blocks], dtype: Dtype = "F32") -> None:
        """For "BF16", `blocks` gives the numbers' bits."""
        self.shape, self._blocks, self.dtype = shape, blocks, dtype
        self.home: tuple[TensorFile, str] | None = None  # a file that holds it, and its name there
        self.is_known_finite = False
        # What a model loads in its place, and the encoding that this is in, if any.
        self.stand_in: Stream | None = None
        self.stand_in_encoding: Hashable = None

    @staticmethod
    def of(array: NDArray[Any]) -> Stream:
        return Stream(array.shape, lambda: split(array))

    @property
    def bytes(self) -> int:
        return prod(self.shape) * np.float32().itemsize

    def blocks(self) -> Blocks:
        return map(bfloat16.widen, self._blocks()) if self.dtype == "BF16" else self._blocks()

    def bfloat16_blocks(self) -> Blocks:
        """The bits of the nearest such numbers."""
        return self._blocks() if self.dtype == "BF16" else map(bfloat16.narrow, self._floats())

    def stand_in_for(self, encoding: Hashable) -> Stream | None:
        """If a file holds one already."""
        stand_in = self.stand_in if self.stand_in_encoding == encoding else None
        return stand_in if stand_in and stand_in.home and stand_in.home[0].is_untouched else None

    def settle(self, file: TensorFile, name: str) -> None:
        """Read from this file from now on, whatever becomes of the first source."""
        self.home, self.dtype = (file, name), file.entries[name].block_dtype
        self._blocks = lambda: file.blocks(name)

    @cached_property
    def largest(self) -> float:
        """The greatest magnitude, or a NaN."""
        if self.dtype == "BF16":  # the bits have the order of the magnitudes, with NaNs last
            ends = bfloat16.widen(
                np.array([(one & 0x7FFF).max(initial=0) for one in self._blocks()])
            )
        else:
            ends = np.array([(-one.min(), one.max()) for one in self._floats() if one.size])
        return float(ends.max(initial=0))

    def is_finite(self) -> bool:
        return self.is_known_finite or isfinite(self.largest)

    @cached_property
    def fits_bfloat16(self) -> bool:
        """For most other tensors, the first block tells."""
        return self.dtype == "BF16" or all(map(bfloat16.is_exact, self._floats()))

    def _floats(self) -> Blocks:
        return (np.asarray(block, np.float32) for block in self.blocks())

    def equals(self, other: Stream) -> bool:
        pairs = zip(self.blocks(), other.blocks(), strict=True)
        return self.shape == other.shape and all(np.array_equal(*pair) for pair in pairs)


class Streamed(Mapping[str, NDArray[Any]]):
    """Tensors by name, of which each is read only when it is looked up."""

    def __init__(self, streams: Mapping[str, Stream]) -> None:
        self.streams = streams

    def __getitem__(self, name: str) -> NDArray[Any]:
        stream = self.streams[name]
        return join(
            stream.blocks(), stream.shape, np.int32 if stream.dtype == "I32" else np.float32
        )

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
