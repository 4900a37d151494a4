"""What executors share whose tensors all lie at planned offsets: feeds, controls and results."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from math import prod
from struct import Struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.artifact.streams import join, split
from runtime.data.ragged import edges_of
from runtime.data.signature import axis_size
from runtime.executors.base import (
    LOSS,
    OUTPUT,
    Controls,
    Entry,
    input_name,
    lengths_name,
    output_name,
)
from runtime.executors.layout import exchanged_shapes
from runtime.executors.repeat import Copy

_WORD = 2**32
_COUNTERS = slice(1, 3)  # the header's words for updates and batches
_BRIGHTEST = np.float32(255)


class PlannedExecutor(ABC):
    cache_owner: object = None

    def __init__(
        self,
        meta: Mapping[str, Any],
        program: Mapping[str, Any],
        memory: Any,
        offsets: Mapping[str, int],
    ) -> None:
        """`memory` is a buffer that starts with the header. `offsets` are of the tensors in it."""
        self.program, self._memory, self._offsets = program, memory, offsets
        self._shapes = exchanged_shapes(meta)
        self._lengths = program["lengths"]
        self._header = Struct("fIIIf" + "i" * len(self._lengths))
        entries = program["entries"]
        fed = {name for entry in entries.values() for name in entry["feeds"]}
        self._inputs = {name: self._view(input_name(name)).ravel() for name in fed}
        self._feeds: dict[str, NDArray[Any]] = {
            name: view[:0] for name, view in self._inputs.items()
        }
        self._losses = {
            name: self._view(LOSS) if LOSS in entry["results"] else 0.0
            for name, entry in entries.items()
        }
        self._sizes: list[int] = []
        self._named_sizes: dict[str, int] = {}
        self._ragged: dict[str, NDArray[Any]] = {}  # the last run's lengths that were arrays
        self._per_sample = [n for n in self._lengths if lengths_name(n) in program["tensors"]]
        self._outputs: dict[str, NDArray[Any]] = {}

    def run(
        self,
        entry: Entry,
        feeds: Mapping[str, NDArray[Any]],
        sizes: Mapping[str, Any],
        controls: Controls,
    ) -> float:
        for name, array in feeds.items():
            view = self._feeds[name]
            if view.shape != array.shape:
                view = self._feeds[name] = self._inputs[name][: array.size].reshape(array.shape)
            if array.itemsize == 1 and _are_pixels(array, view):  # comparing dtypes is slow
                self._feed_pixels(name, array, view)
            else:
                view[...] = array
        if self._per_sample:
            sizes = self._give_lengths(sizes)
        if sizes != self._named_sizes:
            # A length that only a target has is absent when predicting, and no kernel reads it.
            self._sizes = [sizes.get(name, 0) for name in self._lengths]
            self._named_sizes, self._outputs = dict(sizes), {}
        self._pack(self._memory, controls, self._sizes)
        self._execute(entry, self._sizes)
        return float(self._losses[entry])

    def _pack(self, header: Any, controls: Controls, lengths: list[int]) -> None:
        lr, updates, batches, seed, loss_weight = controls
        words = updates % _WORD, batches % _WORD, (seed ^ seed >> 32) % _WORD
        self._header.pack_into(header, 0, lr, *words, loss_weight, *lengths)

    def _copies(
        self,
        entry: Entry,
        feeds: Mapping[str, NDArray[Any]],
        sizes: Mapping[str, Any],
        controls: Controls,
        calls: int,
        given: Mapping[str, NDArray[Any]],
    ) -> tuple[list[Copy], dict[str, Copy]]:
        """What `Executor.repeat` moves before each call, and by name what it moves after each."""
        described, turns = self.program["entries"][entry], np.arange(calls + 1)
        samples = sizes["batch"] // calls
        ragged = {n: one.reshape(calls, samples) for n, one in sizes.items() if np.ndim(one)}
        first = {**sizes, "batch": samples, **{name: own[0] for name, own in ragged.items()}}
        longest = self._give_lengths(first)

        headers = np.empty((calls, self._header.size // 4), np.uint32)
        self._pack(headers, controls, [longest.get(name, 0) for name in self._lengths])
        headers[1:] = headers[0]
        if described["changes"]:
            headers[:, _COUNTERS] += turns[:-1, None].astype(np.uint32)
        inward = [Copy(0, headers, turns * headers.shape[1])]
        for name, own in ragged.items():
            headers[:, len(controls) + self._lengths.index(name)] = own.max(axis=1)
            lengths = np.ascontiguousarray(own, np.int32)
            inward.append(Copy(self._offsets[lengths_name(name)], lengths, turns * samples))
        for name, numbers in given.items():
            inward.append(Copy(self._offsets[name], numbers.astype(np.float32), turns))
        for name, array in feeds.items():
            tensor, are_pixels = input_name(name), _are_pixels(array, self._inputs[name])
            values = np.ascontiguousarray(array, None if are_pixels else self._inputs[name].dtype)
            edges = edges_of(self._axes(tensor)[1:], sizes, calls)
            inward.append(Copy(self._offsets[tensor], values, edges, are_pixels))

        outward = {}
        for tensor in described["results"]:
            shape = [calls] if tensor == LOSS else _shape(self._axes(tensor), sizes)
            edges = turns if tensor == LOSS else edges_of(self._axes(tensor)[1:], sizes, calls)
            results = np.empty(shape, self.program["tensors"][tensor]["dtype"])
            outward[tensor] = Copy(self._offsets[tensor], results, edges)
        return inward, outward

    def _give_lengths(self, sizes: Mapping[str, Any]) -> Mapping[str, int]:
        """Pass on each sample's lengths, and return the longest."""
        ragged = {n: sizes[n] for n in self._per_sample if isinstance(sizes.get(n), np.ndarray)}
        for name in ragged | self._ragged:
            own = self._view(lengths_name(name))
            own[: sizes["batch"]], own[sizes["batch"] :] = ragged.get(name, 0), 0
            self._outputs = {}
        self._ragged = ragged
        return {**sizes, **{name: int(own.max()) for name, own in ragged.items()}}

    def _feed_pixels(self, name: str, pixels: NDArray[Any], view: NDArray[Any]) -> None:
        np.divide(pixels, _BRIGHTEST, out=view)

    @abstractmethod
    def _execute(self, entry: Entry, lengths: list[int]) -> None:
        """Run an entry to its end. The header and feeds are in place; the batch size is first."""

    def output(self, name: str = OUTPUT) -> NDArray[Any]:
        if name not in self._outputs:
            tensor = output_name(name)
            shape = self._shape(tensor, self._sizes)
            self._outputs[name] = self._view(tensor).ravel()[: prod(shape)].reshape(shape)
        return self._outputs[name]

    def _shape(self, tensor: str, lengths: list[int]) -> list[int]:
        """Of a feed or a result, in a call with these lengths."""
        sizes: dict[str, Any] = dict(zip(self._lengths, lengths, strict=True)) | self._ragged
        return _shape(self._axes(tensor), sizes)

    def _axes(self, tensor: str) -> Any:
        return self.program["varying"].get(tensor) or self.program["tensors"][tensor]["shape"]

    @abstractmethod
    def read(self, name: str) -> NDArray[Any]: ...

    @abstractmethod
    def write(self, name: str, array: NDArray[Any]) -> None: ...

    def blocks(self, name: str) -> Iterator[NDArray[Any]]:
        """A tensor that is not in the host's memory travels whole, here and in `fill`."""
        return split(self.read(name))

    def fill(self, name: str, blocks: Iterator[NDArray[Any]]) -> None:
        self.write(name, join(blocks, self._shapes[name]))

    def _view(self, name: str) -> NDArray[Any]:
        tensor = self.program["tensors"][name]
        return np.ndarray(tensor["shape"], tensor["dtype"], self._memory, self._offsets[name])


def _are_pixels(given: NDArray[Any], tensor: NDArray[Any]) -> bool:
    return bool(given.dtype == np.uint8 and tensor.dtype == np.float32)


def _shape(axes: Any, sizes: Mapping[str, Any]) -> list[int]:
    """It is flat where the samples differ."""
    shape = [axis_size(axis, sizes) for axis in axes]
    return [int(each.sum())] if isinstance(each := prod(shape[1:]), np.ndarray) else shape
