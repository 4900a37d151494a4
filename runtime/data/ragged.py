"""Samples of different lengths, which lie end to end with nothing between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from runtime.data.slots import Array, Axis, axis_size
from runtime.errors import SampleError

_LONG = 256  # values in a sample, from which copying it whole beats indexing each


@dataclass(frozen=True, eq=False)
class Ragged:
    values: Array  # flat: each sample in turn, row-major in its own shape
    axes: tuple[Axis, ...]  # of a sample, as its slot or output has them
    shapes: Array  # int32 [samples, len(axes)]

    @staticmethod
    def of(values: Array, axes: Sequence[Axis], sizes: Mapping[str, Any]) -> Ragged:
        """`sizes` has "batch", and each length: one number, or one for each sample."""
        shapes = np.empty((sizes["batch"], len(axes)), np.int32)
        for index, axis in enumerate(axes):
            shapes[:, index] = axis_size(axis, sizes)
        return Ragged(values.reshape(-1), tuple(axes), shapes)

    @staticmethod
    def of_rectangle(array: Array, axes: Sequence[Axis]) -> Ragged:
        shapes = np.tile(np.array(array.shape[1:], np.int32), (len(array), 1))
        return Ragged(array.reshape(-1), tuple(axes), shapes)

    @cached_property
    def axis(self) -> int:
        """The first that varies. Only an output, or its implicit target, may have another."""
        return varying_axes(self.axes)[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def lengths(self) -> Array:
        return self.shapes[:, self.axis]

    @cached_property
    def starts(self) -> Array:
        """Of each sample in `values`, and then their end."""
        return _starts(self.shapes.prod(axis=1, dtype=np.int64))

    def __len__(self) -> int:
        return len(self.shapes)

    def __iter__(self) -> Iterator[Array]:
        starts = self.starts.tolist()
        for index, shape in enumerate(self.shapes.tolist()):
            yield self.values[starts[index] : starts[index + 1]].reshape(shape)

    def __getitem__(self, samples: slice | Array) -> Ragged:
        """A view of a run of samples, or a copy of those at some indices."""
        if isinstance(samples, slice):
            first, last, _ = samples.indices(len(self))
            values = self.values[self.starts[first] : self.starts[last]]
        elif len(samples) and self.values.size > _LONG * len(self):
            spans = zip(self.starts[samples], self.starts[samples + 1], strict=True)
            values = np.concatenate([self.values[first:last] for first, last in spans])
        else:
            starts = self.starts[samples]
            values = self.values[counting_from(starts, self.starts[samples + 1] - starts)]
        return Ragged(values, self.axes, self.shapes[samples])

    def copy(self) -> Ragged:
        return replace(self, values=self.values.copy())

    def map(self, convert: Callable[[Array], Array]) -> Ragged:
        """`convert` takes a rectangle of samples, and treats all their positions alike."""
        if varying_axes(self.axes) == [0]:
            return replace(self, values=convert(self.by_position()).reshape(-1))
        parts = [convert(sample[None]).reshape(-1) for sample in self]
        return replace(self, values=np.concatenate(parts))

    def by_position(self) -> Array:
        """A rectangle in which each position is a sample of length 1."""
        varying, ones = varying_axes(self.axes), [*self.shapes[0]]
        for axis in varying:
            ones[axis] = 1
        if varying == [0]:
            return self.values.reshape(-1, *ones)
        leading = (np.moveaxis(sample, varying, range(len(varying))) for sample in self)
        return np.concatenate([sample.reshape(-1, *ones) for sample in leading])

    def compact(self) -> Feed:
        """A rectangle, if that is what the samples make."""
        is_rectangle = (self.shapes == self.shapes[0]).all()
        return self.values.reshape(len(self), *self.shapes[0]) if is_rectangle else self


Feed: TypeAlias = Array | Ragged
SomeFeed = TypeVar("SomeFeed", bound=Feed)


def varying_axes(axes: Sequence[Axis]) -> list[int]:
    return [index for index, axis in enumerate(axes) if not isinstance(axis, int)]


def shaped(values: Array, axes: Sequence[Axis], sizes: Mapping[str, Any]) -> Feed:
    """A feed or an output as an executor has it, which is flat where its samples differ."""
    differs = any(isinstance(axis_size(axis, sizes), np.ndarray) for axis in axes)
    return Ragged.of(values, axes, sizes) if differs else values


def empty(axes: Sequence[Axis], sizes: Mapping[str, Any]) -> Feed:
    """Room for the samples of an output."""
    shape = [axis_size(axis, sizes) for axis in axes]
    if isinstance(each := prod(shape), np.ndarray):
        return Ragged.of(np.empty(each.sum(dtype=np.int64), np.float32), axes, sizes)
    return np.empty((sizes["batch"], *shape), np.float32)


def edges_of(axes: Sequence[Axis], sizes: Mapping[str, Any], parts: int) -> Array:
    """The elements before each of so many equal shares of the samples, and then all of them."""
    each = prod(axis_size(axis, sizes) for axis in axes)
    if isinstance(each, np.ndarray):
        return _starts(each.reshape(parts, -1).sum(axis=1))
    return np.arange(parts + 1) * int(each * (sizes["batch"] // parts))


def flat(feed: Feed) -> Array:
    """A view, if it lies in one piece."""
    return feed.values if isinstance(feed, Ragged) else feed.reshape(-1)


def by_position(feed: Feed) -> Array:
    """For statistics and scores, to which it is no matter where a sample ends."""
    return feed.by_position() if isinstance(feed, Ragged) else feed


def converted(feed: SomeFeed, convert: Callable[[Array], Array]) -> SomeFeed:
    return cast(SomeFeed, feed.map(convert) if isinstance(feed, Ragged) else convert(feed))


def inspect(feed: Feed, check: Callable[[Array], None], first_sample: int = 0) -> None:
    """Run a check of rectangles, whose errors then count samples from `first_sample`."""
    try:
        check(by_position(feed))
    except SampleError as error:
        sample = error.sample
        if isinstance(feed, Ragged):
            positions = feed.shapes[:, varying_axes(feed.axes)].prod(axis=1)
            sample = int(np.searchsorted(np.cumsum(positions), sample, side="right"))
        raise SampleError(first_sample + sample, error.problem) from None


def counting_from(firsts: Array, counts: Array) -> Array:
    """Runs of consecutive numbers, end to end."""
    starts = _starts(counts)
    numbers: Array = np.repeat(firsts - starts[:-1], counts) + np.arange(starts[-1])
    return numbers


def _starts(counts: Array) -> Array:
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=starts[1:])
    return starts
