"""Samples that lie in arrays, in memory or mapped from files."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, cast

import numpy as np

from runtime.data.augment import Augmentation
from runtime.data.dataset import Dataset, Feeds
from runtime.data.lengths import measured
from runtime.data.ragged import Feed, Ragged, inspect
from runtime.data.signature import Array, Signature, Slot
from runtime.errors import SampleError

_SCAN_ELEMENTS = 1 << 20
# A larger array's digest covers evenly spaced samples that come to about this much.
_DIGEST_BYTES = 1 << 26
_LARGEST_FLOAT32 = np.finfo(np.float32).max


@dataclass(frozen=True, eq=False)
class ArraySource:
    feeds: Mapping[str, Feed]
    lengths: Mapping[str, int]
    known_digest: bytes | None = None
    is_table: bool = False  # whose numbers are float64 only while they may yet be scaled

    @property
    def sample_bytes(self) -> int:
        return sum(map(_sample_bytes, self.feeds.values()))

    def __len__(self) -> int:
        return len(next(iter(self.feeds.values())))

    def read(self, runs: Iterator[Array]) -> Iterator[Feeds]:
        for indices in runs:
            yield {name: _gather(array, indices) for name, array in self.feeds.items()}

    def digest(self) -> bytes:
        digests = (_digest(array, self.is_table) for array in self.feeds.values())
        return self.known_digest or b"".join(digests)


@dataclass(frozen=True)
class _Reshaped:
    """Stands for a reshaped array where that would be a copy, and reshapes only what is read."""

    array: Array
    shape: tuple[int, ...]

    def __getattr__(self, name: str) -> Any:
        return len(self.shape) if name == "ndim" else getattr(self.array, name)

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, samples: slice | Array) -> Array:
        return self.array[samples].reshape(-1, *self.shape[1:])


def from_arrays(
    signature: Signature, x: Any, y: Any = None, *, flip: bool = False, crop: int = 0
) -> Dataset:
    """A data set over arrays that are as the model takes them. They are checked, and not copied."""
    augmentation = Augmentation.of(signature, flip, crop)
    return replace(checked_arrays(signature, signature.feeds(x, y)), augmentation=augmentation)


def checked_arrays(
    signature: Signature, feeds: Mapping[str, Any], is_table: bool = False
) -> Dataset:
    """A data set over `signature.feeds(...)`, once every value has been looked at."""
    is_ragged = any(isinstance(feed, Ragged) for feed in feeds.values())
    feeds, sizes = measured(feeds, signature) if is_ragged else (feeds, signature.sizes(feeds))
    lengths = {name: int(np.min(size)) for name, size in sizes.items() if name != "batch"}
    for name, array in feeds.items():
        slot = signature.slots[name]
        for first, block in _blocks(array):
            if slot.is_bounded:
                inspect(block, slot.check_range, first)
            if array.dtype.kind == "f":
                inspect(block, partial(_check_finite, slot), first)
    dataset = Dataset.of(ArraySource(feeds, lengths, is_table=is_table))
    return replace(dataset, strata=strata(signature, feeds))


def strata(signature: Signature, feeds: Mapping[str, Feed]) -> Array | None:
    """Each sample's class, by the first target that gives it one."""
    for slot in signature.targets:
        labels = feeds.get(slot.name)
        if labels is None or isinstance(labels, Ragged):
            continue
        if slot.class_count and labels.size == len(labels):
            return labels.ravel() if slot.is_integer else labels.ravel() > 0.5
    return None


def fitted_feeds(signature: Signature, x: Any, y: Any) -> Feeds:
    """Like `signature.feeds`, for the arrays of a file."""
    feeds = signature.feeds(x, y)
    return {name: _fitted(array, signature.slots[name]) for name, array in feeds.items()}


def _fitted(array: Feed, slot: Slot) -> Feed:
    """An array in the slot's shape, where that cannot scramble it.

    Axes of size 1 come and go, and samples may be flat on either side. Anything else, such as
    channels last, is left for the shape check to refuse.
    """
    fixed = [axis for axis in slot.shape if isinstance(axis, int)]
    if isinstance(array, Ragged) or len(fixed) < len(slot.shape):
        return array
    if array.ndim == 0 or prod(fixed) != prod(array.shape[1:]):
        return array
    found, wanted = ([size for size in shape if size != 1] for shape in (array.shape[1:], fixed))
    if len(found) > len(wanted) == 1 and not array.flags.c_contiguous:
        return cast(Array, _Reshaped(array, (len(array), *fixed)))
    if found == wanted or len(found) == 1 or len(wanted) == 1:
        return array.reshape(len(array), *fixed)
    return array


def _sample_bytes(feed: Feed) -> int:
    """On average."""
    return -(-feed.values.nbytes // len(feed)) if isinstance(feed, Ragged) else feed[:1].nbytes


def _gather(feed: Feed, indices: Array) -> Feed:
    # `take` is faster than indexing, but first copies the whole of any other array.
    if not isinstance(feed, Ragged) and feed.flags.c_contiguous and feed.flags.aligned:
        return feed.take(indices, axis=0)
    return feed[indices]


def _blocks(feed: Feed, stride: int = 1) -> Iterator[tuple[int, Feed]]:
    """Runs of samples with their first index, so that a scan's temporaries stay small."""
    step = stride * max(1, _SCAN_ELEMENTS * feed.dtype.itemsize // _sample_bytes(feed))
    for first in range(0, len(feed), step):
        yield first, feed[first : first + step : stride]


def _check_finite(slot: Slot, block: Array) -> None:
    if not (block.min() >= -_LARGEST_FLOAT32 and block.max() <= _LARGEST_FLOAT32):
        where = tuple(np.argwhere(~(np.abs(block) <= _LARGEST_FLOAT32))[0])
        problem = f"{slot.title} holds {block[where]}, which is not a finite float32 number"
        raise SampleError(where[0], problem)


def _digest(array: Feed, as_float32: bool) -> bytes:
    if isinstance(array, Ragged):
        return _digest(array.values, as_float32) + _digest(array.lengths, False)
    dtype = np.dtype(np.float32) if as_float32 and array.dtype.kind == "f" else array.dtype
    checksum = 0
    for _, block in _blocks(array, 1 + array.size * dtype.itemsize // _DIGEST_BYTES):
        checksum = zlib.crc32(np.ascontiguousarray(block, dtype).data, checksum)
    return f"{dtype}{array.shape}{checksum};".encode()
