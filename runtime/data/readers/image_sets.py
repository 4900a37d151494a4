"""Many image files as samples: decoded once and kept, or on threads that work ahead of the step."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runtime.data.arrays import ArraySource
from runtime.data.dataset import Feeds, Source
from runtime.data.readers.decoding import Decoder
from runtime.data.readers.file_sets import (
    KEPT_BYTES,
    each_file,
    file_hash,
    listing_digest,
    read_ahead,
)
from runtime.data.signature import Array


class Prepared(NamedTuple):
    source: Source
    hashes: Array  # of each file
    is_deep: bool


@dataclass(frozen=True, eq=False)
class ImageSource:
    root: Path
    names: Sequence[str]
    input: str
    shape: tuple[int, ...]
    decoder: Decoder
    lengths: Mapping[str, int]
    labels: Mapping[str, Array]
    masks: Mapping[str, Callable[[int], Array]] = field(default_factory=dict)  # in place of labels
    mask_digest: bytes = b""
    deep_brightest: int = 1  # what 16-bit white becomes
    is_deep: bool = False  # some image has 16 bits, so all are float32

    @property
    def sample_bytes(self) -> int:
        return prod(self.shape) * (4 if self.is_deep else 1)

    def __len__(self) -> int:
        return len(self.names)

    def prepared(self) -> Prepared:
        """All images are decoded now, kept or not, so that none can end a training halfway."""
        hashes, source = np.empty(len(self), np.uint64), self
        _, *plane = self.decoder[:3]
        # One channel of bytes, until an image needs more.
        kept: Array | None = np.empty((0, 1, *plane), np.uint8)
        for index, (pixels, hashes[index]) in each_file(self._hashed, len(self)):
            if pixels.dtype != np.uint8 and not source.is_deep:
                source = replace(source, is_deep=True)
            if kept is not None:
                kept = source._with_room(kept, index, len(pixels))
            if kept is not None:
                kept[index] = source._in_common_type(pixels)
        if kept is None:
            return Prepared(source, hashes, source.is_deep)
        images = (
            np.broadcast_to(kept, (len(self), *self.decoder[:3])) if len(kept[0]) == 1 else kept
        )
        feeds = {self.input: images.reshape(len(self), *self.shape), **self.labels}
        for target, read_mask in self.masks.items():
            first = read_mask(0)
            feeds[target] = np.empty((len(self), *first.shape), first.dtype)
            for index, mask in each_file(read_mask, len(self)):
                feeds[target][index] = mask
        return Prepared(ArraySource(feeds, self.lengths), hashes, source.is_deep)

    def read(self, runs: Iterator[Array]) -> Iterator[Feeds]:
        return read_ahead(runs, {self.input: self._sample, **self.masks}, self.labels, np.stack)

    def digest(self) -> bytes:
        return listing_digest(self.root, self.names, self.labels) + self.mask_digest

    def _hashed(self, index: int) -> tuple[Array, int]:
        name = self.names[index]
        return self.decoder.pixels(self.root, name), file_hash(self.root / name)

    def _sample(self, index: int) -> Array:
        pixels = self._in_common_type(self.decoder.pixels(self.root, self.names[index]))
        return np.broadcast_to(pixels, self.decoder[:3]).reshape(self.shape)

    def _in_common_type(self, pixels: Array) -> Array:
        if not self.is_deep:
            return pixels
        fractions = pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels
        return fractions * np.float32(self.deep_brightest)

    def _with_room(self, kept: Array, filled: int, channels: int) -> Array | None:
        """`kept`, widened for an image of this many channels, unless that is too much to keep."""
        dtype = np.dtype(np.float32 if self.is_deep else np.uint8)
        shape = (len(self), max(channels, kept.shape[1]), *kept.shape[2:])
        if (kept.shape, kept.dtype) == (shape, dtype):
            return kept
        mask_bytes = 4 * prod(shape[2:]) * len(self.masks)
        if len(self) * (self.sample_bytes + mask_bytes) > KEPT_BYTES:
            return None
        wider = np.empty(shape, dtype)
        for index, pixels in enumerate(kept[:filled]):
            wider[index] = pixels if kept.dtype == dtype else self._in_common_type(pixels)
        return wider
