"""Many sound files as samples: decoded once and kept, or on threads that work ahead of the step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np

from runtime.data.arrays import ArraySource, checked_arrays
from runtime.data.dataset import Dataset, Feeds
from runtime.data.ragged import Feed, Ragged
from runtime.data.readers import file_sets
from runtime.data.readers.waveforms import Decoder, Recording, Waveform
from runtime.data.signature import Array, Signature, Slot


@dataclass(frozen=True, eq=False)
class SoundFiles:
    root: Path
    names: Sequence[str]
    slot: Slot
    decoder: Decoder

    def dataset(self, labels: Mapping[str, Feed], signature: Signature) -> Dataset:
        """All are decoded now, kept or not, so that none can end a training halfway."""
        count, decoder = len(self.names), self.decoder
        hashes, lengths = np.empty(count, np.uint64), np.empty(count, np.int32)
        # Pages that no sound fills are never touched, and so take no memory.
        room = min(file_sets.KEPT_BYTES // 4, count * decoder.channels * decoder.most)
        kept, filled, recordings, cut = np.empty(room, np.float32), 0, [], 0
        for index, (sound, hashes[index]) in file_sets.each_file(self._hashed, count, "sounds"):
            lengths[index], size = sound.samples.shape[1], sound.samples.size
            if (filled := filled + size) <= room:
                kept[filled - size : filled] = sound.samples.ravel()
            recordings.append(sound.recording)
            cut += sound.is_cut
        # Without the sounds, the targets are checked beside ones that take no memory.
        values = kept[:filled] if filled <= room else np.broadcast_to(np.uint8(0), filled)
        dataset = checked_arrays(signature, {self.slot.name: self._feed(values, lengths), **labels})
        if filled > room:
            checked = cast(ArraySource, dataset.source)
            labels = {name: checked.feeds[name] for name in labels}
            source = SoundSource(self, labels, checked.lengths, 4 * filled // count)
            dataset = replace(dataset, source=source)
        notes = [*self._notes(recordings, cut)]
        return replace(dataset, names=self.names, hashes=hashes, notes=notes)

    def sample(self, index: int) -> Array:
        return self.decoder.waveform(self.root, self.names[index]).samples

    def joined(self, sounds: list[Array]) -> Feed:
        lengths = np.array([sound.shape[1] for sound in sounds], np.int32)
        return self._feed(np.concatenate([sound.ravel() for sound in sounds]), lengths)

    def _hashed(self, index: int) -> tuple[Waveform, int]:
        name = self.names[index]
        return self.decoder.waveform(self.root, name), file_sets.file_hash(self.root / name)

    def _feed(self, values: Array, lengths: Array) -> Feed:
        shapes = np.full((len(lengths), len(self.slot.shape)), self.decoder.channels, np.int32)
        shapes[:, -1] = lengths
        feed = Ragged(values, self.slot.shape, shapes)
        return feed.compact() if self.decoder.least == self.decoder.most else feed

    def _notes(self, recordings: Sequence[Recording], cut: int) -> Iterator[str]:
        of_all, rate = f"of {len(recordings):,} sounds", self.decoder.rate
        if cut:
            seconds = self.decoder.most / rate
            yield f"{cut:,} {of_all} were cut to their first {seconds:.4g} s, the model's limit"
        if lower := [one.rate for one in recordings if one.rate < rate]:
            yield (
                f"{len(lower):,} {of_all} lack the model's highest frequencies: they were "
                f"recorded at as little as {min(lower):,} Hz, and it takes {rate:,}"
            )


@dataclass(frozen=True, eq=False)
class SoundSource:
    """A set that is too large to keep."""

    files: SoundFiles
    labels: Mapping[str, Feed]
    lengths: Mapping[str, int]
    sample_bytes: int

    def __len__(self) -> int:
        return len(self.files.names)

    def read(self, runs: Iterator[Array]) -> Iterator[Feeds]:
        readers = {self.files.slot.name: self.files.sample}
        return file_sets.read_ahead(runs, readers, self.labels, self.files.joined)

    def digest(self) -> bytes:
        return file_sets.listing_digest(self.files.root, self.files.names, self.labels)
