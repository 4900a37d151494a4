"""Which samples to validate on: never one that has been trained on, wherever its row has moved.

A reading keeps a hash of each such sample, and of those last held out: 8 bytes a sample. Of a text,
it keeps one for each passage.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import blake2b

import numpy as np

from runtime.data.dataset import Dataset, Feeds
from runtime.data.ragged import Ragged, counting_from
from runtime.data.reading import Reading
from runtime.data.signature import Array, Signature, Slot
from runtime.errors import UserError

_TRAINED, _HELD_OUT = "trained.u64", "held-out.u64"
_PASSAGES = "passages.u64"
_PASSAGE = 128  # characters
_PROBES = 32
_HASH = np.dtype("<u8")
# Equal samples stay on one side, unless there are so many that they are a common case instead.
_MOST_COPIES, _MOST_SHARE = 3, 0.02
_CHANCE_SHARE = 0.01


@dataclass(frozen=True)
class Ledger:
    """All samples of a data set, against those that a reading has met."""

    dataset: Dataset
    signature: Signature
    reading: Reading

    @property
    def has_record(self) -> bool:
        return _TRAINED in self.reading.files

    @cached_property
    def was_trained(self) -> Array:
        return self._are_among(self._stored(_TRAINED))

    @cached_property
    def was_held_out(self) -> Array:
        held = self._stored(_HELD_OUT)
        found: Array = self._are_among(held) & ~self.was_trained
        if len(held):
            # Of a common case, only some copies were held out.
            copies = np.flatnonzero(self._has_copies)
            found[copies] |= _are_in(self._numbered_hashes[copies], held)
        return found

    @property
    def has_held_out_part(self) -> bool:
        """And others. A few rows of a test set are equal to held-out ones by chance."""
        count, size = np.count_nonzero(self.was_held_out), len(self.dataset)
        return bool(_CHANCE_SHARE * min(size, len(self._stored(_HELD_OUT))) < count < size)

    def choose(self, fraction: float) -> Array:
        """Whether to hold out each sample. The same ones, whatever the seed, and for good."""
        strata = self.dataset.strata
        if self.reading.is_of_first_release and not self.has_record:
            # It kept no record, so only its own choice is sure not to have been trained on.
            are_classes = any(one.is_integer and not one.shape for one in self.signature.targets)
            has_strata = self.dataset.names or are_classes
            return _spread(len(self.dataset), fraction, strata if has_strata else None)
        held = self.was_held_out
        is_new = ~(held | self.was_trained)
        if not is_new.any() and fraction >= self.reading.valid_fraction:
            return held

        leaders = self._leaders()
        distinct = np.flatnonzero(leaders == np.arange(len(leaders)))
        strata = np.zeros(len(distinct), np.int8) if strata is None else strata[distinct]
        chosen = _spread(len(distinct), fraction, strata)
        if not is_new.all():
            preference = np.select([held[distinct], ~is_new[distinct], chosen], [0, 3, 1], 2)
            chosen = _best_of_each(strata, chosen, preference) & (preference < 3)
        holds_out = np.zeros(len(leaders), bool)
        holds_out[distinct] = chosen
        following: Array = holds_out[leaders] & (held | is_new)
        return following

    def falls_short(self, holds_out: Array, fraction: float) -> bool:
        """Whether a model that had met none of the samples would hold out many more."""
        if not self.was_trained.any():
            return False
        distinct = np.count_nonzero(self._leaders() == np.arange(len(holds_out)))
        return bool(np.count_nonzero(holds_out) < 0.8 * round(distinct * fraction))

    def recorded(self, holds_out: Array, fraction: float) -> Reading:
        """The reading once all but these samples are trained on."""
        trained = np.concatenate([self._stored(_TRAINED), self._hashes[~holds_out]])
        held = self._stored(_HELD_OUT)
        if len(held) or holds_out.any():
            # Those of other files stay held out.
            elsewhere = held[~_are_in(held, np.sort(self._numbered_hashes))]
            held = np.concatenate([elsewhere, self._numbered_hashes[holds_out]])
        files = {**self.reading.files, _TRAINED: _as_set(trained), _HELD_OUT: _as_set(held)}
        return replace(
            self.reading, files=files, valid_fraction=fraction or self.reading.valid_fraction
        )

    def _stored(self, name: str) -> Array:
        return np.frombuffer(self.reading.files.get(name, b""), _HASH)

    @cached_property
    def _hashes(self) -> Array:
        if self.dataset.hashes is not None:
            return self.dataset.hashes
        return mixed(np.concatenate([self._sums(feeds) for feeds in self.dataset.runs()]))

    def _sums(self, feeds: Feeds) -> Array:
        """Of each sample's words, each times the factor of its place in the sample."""
        count = len(next(iter(feeds.values())))
        sums, used = np.zeros(count, np.uint64), np.zeros(count, np.int64)
        for slot in (slot for slot in self.signature.slots.values() if slot.name in feeds):
            feed = feeds[slot.name]
            if not isinstance(feed, Ragged):
                words = self._words(slot, feed)
                if (used == used[0]).all():
                    factors = _factors(np.arange(used[0], used[0] + words.shape[1]))
                    sums += np.einsum("ij,j->i", words, factors)
                    used += words.shape[1]
                    continue
                sizes = np.full(count, words.shape[1])
            elif self.reading.units.get(slot.name) == "8-bit":  # four of which share a word
                each = [self._words(slot, sample[None])[0] for sample in feed]
                words, sizes = np.concatenate(each), np.array(list(map(len, each)))
            else:
                words, sizes = self._words(slot, feed.values[None]), np.diff(feed.starts)
            terms = words.ravel() * _factors(counting_from(used, sizes))
            sums += np.add.reduceat(terms, np.cumsum(sizes) - sizes)
            used += sizes
        return sums

    def _words(self, slot: Slot, samples: Array) -> Array:
        """Each sample as 32-bit words that do not depend on the format that it came in."""
        rows = samples.reshape(len(samples), -1)
        if slot.is_integer:
            return rows.astype(np.int32).view(np.uint32)
        unscaled = self.dataset.conversion.unscaled
        if self.reading.units.get(slot.name) != "8-bit":
            # Adding 0 turns -0 into 0.
            floats: Array = unscaled(slot.name, rows).astype(np.float32, order="C") + 0
            return floats.view(np.uint32)
        if rows.dtype != np.uint8:
            rows = np.rint(unscaled(slot.name, rows).clip(0, 1) * 255)
        padded = np.zeros((len(rows), -(-rows.shape[1] // 4) * 4), np.uint8)
        padded[:, : rows.shape[1]] = rows
        return padded.view(np.uint32)

    def _are_among(self, ordered: Array) -> Array:
        found = np.zeros(len(self.dataset), bool)
        if len(ordered):
            # Looking them up in order keeps a large set in the cache.
            found[self._order] = _are_in(self._hashes[self._order], ordered)
        return found

    @cached_property
    def _order(self) -> Array:
        return np.argsort(self._hashes)

    @cached_property
    def _has_copies(self) -> Array:
        ordered = np.sort(self._hashes)
        return self._are_among(ordered[1:][ordered[1:] == ordered[:-1]])

    @cached_property
    def _copies(self) -> tuple[Array, Array]:
        """For each sample, the first that is equal to it, and how many such come before it."""
        first = np.arange(len(self._hashes))
        earlier = np.zeros(len(first), np.int64)
        copies = np.flatnonzero(self._has_copies)
        copies = copies[np.argsort(self._hashes[copies], kind="stable")]
        starts = np.searchsorted(self._hashes[copies], self._hashes[copies])
        first[copies], earlier[copies] = copies[starts], np.arange(len(copies)) - starts
        return first, earlier

    @cached_property
    def _numbered_hashes(self) -> Array:
        """These tell copies apart. The first copy keeps its plain hash."""
        numbered: Array = self._hashes + self._copies[1].astype(np.uint64)
        return numbered

    def _leaders(self) -> Array:
        """For each sample, the one whose side it takes."""
        first = self._copies[0]
        is_common = np.bincount(first)[first] > max(_MOST_COPIES, _MOST_SHARE * len(first))
        return np.where(is_common, np.arange(len(first)), first)


def with_passages(reading: Reading, text: str) -> Reading:
    """The reading once this text is trained on."""
    known = np.frombuffer(reading.files.get(_PASSAGES, b""), _HASH)
    hashes = _passage_hashes(text, range(0, len(text) - _PASSAGE + 1, _PASSAGE))
    files = {**reading.files, _PASSAGES: _as_set(np.concatenate([known, hashes]))}
    return replace(reading, files=files)


def has_passages_of(reading: Reading, text: str) -> bool:
    """Whether much of this text was trained on, wherever in whichever file it stood."""
    known = np.frombuffer(reading.files.get(_PASSAGES, b""), _HASH)
    if not len(known) or len(text) < 2 * _PASSAGE:
        return False
    # Within trained text, one of any run of so many places is the start of a stored passage.
    firsts = np.linspace(0, len(text) - 2 * _PASSAGE, _PROBES, dtype=int)
    runs = (_passage_hashes(text, range(first, first + _PASSAGE)) for first in firsts)
    return sum(bool(_are_in(run, known).any()) for run in runs) > _PROBES // 4


def _passage_hashes(text: str, starts: range) -> Array:
    passages = (text[start : start + _PASSAGE].encode(errors="surrogatepass") for start in starts)
    return np.frombuffer(b"".join(blake2b(one, digest_size=8).digest() for one in passages), _HASH)


def _spread(total: int, fraction: float, strata: Array | None) -> Array:
    """Marks a fraction of `total` samples, with each stratum in proportion."""
    count = round(total * fraction)
    if not 0 < count < total:
        raise UserError(
            f"a validation fraction of {fraction} leaves no samples to "
            f"{'train' if count else 'validate'} on, out of {total}"
        )
    order = np.random.default_rng(0).permutation(total)
    if strata is not None:
        order = order[np.argsort(strata[order], kind="stable")]
    chosen = np.zeros(total, bool)
    chosen[order[(2 * np.arange(count) + 1) * total // (2 * count)]] = True
    return chosen


def _best_of_each(strata: Array, chosen: Array, preference: Array) -> Array:
    """Marks as many of each stratum as `chosen` does: those of the least `preference`."""
    shuffled = np.random.default_rng(0).permutation(len(strata))
    order = shuffled[np.lexsort((preference[shuffled], strata[shuffled]))]
    _, starts, sizes = np.unique(strata[order], return_index=True, return_counts=True)
    ends = starts + np.add.reduceat(chosen[order], starts, dtype=np.int64)
    best = np.zeros(len(strata), bool)
    best[order] = np.arange(len(order)) < np.repeat(ends, sizes)
    return best


def hashes_of(words: Array) -> Array:
    """Of each row of 32-bit words."""
    return mixed(np.einsum("ij,j->i", words, _factors(np.arange(words.shape[1]))))


def _factors(places: Array) -> Array:
    return mixed(places.astype(np.uint64) + np.uint64(1))


def mixed(values: Array) -> Array:
    """SplitMix64. Stored hashes rest on it, so it cannot be left to a library's version."""
    values = values * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return values


def _are_in(hashes: Array, ordered: Array) -> Array:
    found: Array = ordered.take(np.searchsorted(ordered, hashes), mode="clip") == hashes
    return found


def _as_set(hashes: Array) -> bytes:
    ordered = np.sort(hashes).astype(_HASH, copy=False)
    return np.delete(ordered, np.flatnonzero(ordered[1:] == ordered[:-1])).tobytes()
