"""Batches as a pure function of seed, epoch and position."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, repeat, tee
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

import numpy as np

from runtime.data.conversion import NO_CONVERSION, Conversion
from runtime.data.ragged import Feed, by_position
from runtime.data.signature import Array, Batch
from runtime.data.spool import Strings
from runtime.executors.base import TARGET, lengths_name

if TYPE_CHECKING:
    from runtime.data.series.times import Timeline

Feeds = dict[str, Feed]
Rectangles = dict[str, Array]
Augment = Callable[[Rectangles, Array], None]

# Samples are gathered many batches at a time, but few enough to stay in the core's cache.
GATHER_BYTES = 1 << 19
_TYPICAL_BYTES, _LEAST_TYPICAL_SAMPLES = 1 << 22, 32
_INDICES_AT_ONCE = 1 << 16
_MANY_INDICES = 1 << 20  # fewer are int64, which NumPy shuffles and gathers by more quickly
# Batches this small share a foreign call, whose own cost counts for more than the cache does.
_TINY_BATCH_BYTES, _TINY_GATHER_BYTES = 1 << 15, 1 << 21


class Source(Protocol):
    """Checked samples, by index."""

    @property
    def lengths(self) -> Mapping[str, int]:
        """The least, where the samples differ."""

    @property
    def sample_bytes(self) -> int: ...

    def __len__(self) -> int: ...

    def read(self, runs: Iterator[Array]) -> Iterator[Feeds]:
        """Fresh arrays for each run of indices in turn. It may work ahead.

        A length that no feed shows may stand among them, under its `lengths_name`.
        """

    def digest(self) -> bytes:
        """Something that changes when the samples do."""


class Alteration(Protocol):
    """Random changes to training samples. Its `repr` is part of a data set's fingerprint."""

    @property
    def feeds(self) -> Sequence[str]:
        """Those that it changes."""

    def draw(self, random: np.random.Generator, count: int) -> Augment:
        """Decide a whole epoch. The result alters the samples at some positions in it."""


class Reconstruction(NamedTuple):
    """The pixel input that is also the target, and the target's shape."""

    input: str
    shape: tuple[int, ...]


class Forecast(NamedTuple):
    """What the rows and columns of a series' prediction stand for."""

    columns: Sequence[str]
    horizon: int
    timeline: Timeline | None


class Share(NamedTuple):
    """One rank's part of every batch. The first rank always has samples; the others may not."""

    rank: int = 0
    ranks: int = 1
    least: int = 1  # samples in a part that is not empty, unless the batch has fewer

    def of(self, samples: int) -> slice:
        parts = max(1, min(self.ranks, samples // self.least))
        return slice(-(-samples * self.rank // parts), -(-samples * (self.rank + 1) // parts))


@dataclass(frozen=True, eq=False)
class Dataset:
    """Some of a source's samples. Each method that returns a data set leaves this one alone."""

    source: Source
    indices: Array | range
    path: Path | None = None
    summary: str = "arrays"  # where the samples come from, for a progress line
    names: Sequence[str] = ()  # by source index, where samples have names (files)
    root: Path | None = None  # the folder that those names start from
    ids: Mapping[str, Strings] = field(default_factory=dict)  # columns to copy, by source index
    strata: Array | None = None  # each source sample's class, to hold out in proportion
    hashes: Array | None = None  # of each source sample, where its numbers do not identify it
    gaps: Sequence[int] = ()  # the sample that follows each of a table's empty rows
    notes: Sequence[str] = ()  # what a user should know of how they were read
    are_lists: bool = False  # the samples came each with a length of its own, alike or not
    are_texts: bool = False  # that a tokenizer has read
    jitter: int = 1  # training reads each sample from up to `jitter - 1` indices further on
    augmentation: Alteration | None = None
    reconstruction: Reconstruction | None = None
    forecast: Forecast | None = None
    conversion: Conversion = NO_CONVERSION
    share: Share = field(default_factory=Share)  # of each batch: the rest is never read

    @staticmethod
    def of(source: Source) -> Dataset:
        return Dataset(source, range(len(source)))

    def __len__(self) -> int:
        return len(self.indices)

    def batch_count(self, batch: int) -> int:
        """Batches in an epoch, a short last one included."""
        return -(-len(self) // batch)

    def batches(self, batch: int) -> Iterator[Batch]:
        """Every sample once, in order and as it is: for evaluation and prediction."""
        return _apart(self.joined(batch))

    def joined(self, batch: int) -> Iterator[Batch]:
        """`batches`, of which those that are gathered together stay so."""
        return self._batches(self.indices, batch, 0, None)

    def shuffled(self, batch: int, *, seed: int, epoch: int, start: int = 0) -> Iterator[Batch]:
        """An epoch's training batches, from the one numbered `start` on."""
        return _apart(self.joined_epoch(batch, seed, epoch, range(start, self.batch_count(batch))))

    def joined_epoch(self, batch: int, seed: int, epoch: int, numbers: range) -> Iterator[Batch]:
        """Some of `shuffled`, of which those that are gathered together stay so."""
        random = np.random.default_rng([seed % 2**64, epoch])
        # A text has a sample for each character, so the order takes no more room than it must.
        is_narrow = len(self) > _MANY_INDICES and len(self.source) < 2**31
        order = _as_array(self.indices, np.int32 if is_narrow else np.int64)
        random.shuffle(order)
        order += int(random.integers(self.jitter))
        augment = self.augmentation.draw(random, len(order)) if self.augmentation else None
        return self._batches(order[: numbers.stop * batch], batch, numbers.start, augment)

    def at(self, runs: Iterator[Array]) -> Iterator[Batch]:
        """The samples at each run of positions, as they are."""
        return self._gather(self.indices, runs, None)

    def part(self, is_chosen: Array) -> Dataset:
        return replace(self, indices=_as_array(self.indices)[is_chosen])

    def blocks(self) -> Iterator[Rectangles]:
        """`runs`, for statistics: of ragged feeds, each position counts as a sample."""
        return map(_by_position, self.runs())

    def runs(self) -> Iterator[Feeds]:
        """Every sample in order, many at a time, in the numbers that the source has."""
        step = max(1, GATHER_BYTES // self.source.sample_bytes)
        runs = (_as_array(self.indices[at : at + step]) for at in range(0, len(self), step))
        return map(self._with_target, self.source.read(runs))

    def typical(self) -> Rectangles:
        """A block of enough samples to tell what kind of numbers the source has."""
        count = max(_LEAST_TYPICAL_SAMPLES, _TYPICAL_BYTES // self.source.sample_bytes)
        spaced = _as_array(self.indices[:: -(-len(self) // count)])
        (feeds,) = self.source.read(iter([spaced]))
        return _by_position(self._with_target(feeds))

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two data sets that give the same batches, wherever their files lie."""
        digest = hashlib.sha256(self.source.digest())
        for first in range(0, len(self), _INDICES_AT_ONCE):
            digest.update(_as_array(self.indices[first : first + _INDICES_AT_ONCE]).tobytes())
        digest.update(repr((self.jitter, self.augmentation, self.reconstruction)).encode())
        return digest.hexdigest()[:32]

    def _batches(
        self, order: Array | range, batch: int, start: int, augment: Augment | None
    ) -> Iterator[Batch]:
        full, left_over = divmod(len(order), batch)
        for numbers, size in (
            (range(start, full), batch),
            (range(max(start, full), full + bool(left_over)), left_over),
        ):
            starts = range(numbers.start * batch, numbers.stop * batch, batch)
            own = np.arange(size)[self.share.of(size)]
            if own.size:
                yield from self._read(order, starts, own, augment)
            else:
                yield from repeat(Batch({}, {**self.source.lengths, "batch": 0}), len(starts))

    def _read(
        self, order: Array | range, starts: range, own: Array, augment: Augment | None
    ) -> Iterator[Batch]:
        """Each batch is the samples at the positions in `order` that lie `own` past its start."""
        batch = len(own)
        size = batch * self.source.sample_bytes
        step = max(1, (_TINY_GATHER_BYTES if size <= _TINY_BATCH_BYTES else GATHER_BYTES) // size)
        runs = (_positions(starts[at : at + step], own) for at in range(0, len(starts), step))
        for joined in self._gather(order, runs, augment):
            yield joined._replace(calls=joined.sizes["batch"] // batch)

    def _gather(
        self, order: Array | range, wanted: Iterator[Array | range], augment: Augment | None
    ) -> Iterator[Batch]:
        """The samples at each run of positions in `order`."""
        runs, runs_ahead = tee(wanted)
        indices = (_chosen(order, run) for run in runs_ahead)
        lengths, scale = self.source.lengths, self.conversion.target_scale
        for run, given in zip(runs, self.source.read(indices), strict=True):
            if augment:
                augment(cast(Rectangles, given), _as_array(run))
            sizes = {name: given.pop(lengths_name(name), least) for name, least in lengths.items()}
            feeds = self.conversion.feeds(self._with_target(given))
            yield Batch.of(feeds, {**sizes, "batch": len(run)}, scale)

    def _with_target(self, feeds: Feeds) -> Feeds:
        if self.reconstruction:
            name, shape = self.reconstruction
            images = self.conversion.unscaled(name, cast(Array, feeds[name]))
            feeds[TARGET] = images.astype(np.float32, copy=False).reshape(-1, *shape)
        return feeds


def _apart(joined: Iterator[Batch]) -> Iterator[Batch]:
    return chain.from_iterable(map(Batch.apart, joined))


def _positions(starts: range, own: Array) -> Array | range:
    if len(own) == starts.step:
        return range(starts.start, starts.stop)
    return np.add.outer(_as_array(starts), own).ravel()


def _chosen(order: Array | range, positions: Array | range) -> Array:
    if isinstance(positions, range):
        run = order[positions.start : positions.stop]
        return _as_array(run) if isinstance(run, range) else run
    return order.start + order.step * positions if isinstance(order, range) else order[positions]


def _by_position(feeds: Feeds) -> Rectangles:
    return {name: by_position(feed) for name, feed in feeds.items()}


def _as_array(indices: Array | range, dtype: type[np.integer] = np.int64) -> Array:
    """A new array."""
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step, dtype=dtype)
    return indices.astype(dtype)
