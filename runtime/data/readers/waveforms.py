"""One sound file to samples from -1 to 1."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr

from runtime.data.signature import Array
from runtime.errors import UserError

_FILTER_REACH = 256  # how many samples of the lower rate the resampler looks ahead, at most
_MOST_RATIO = 1000  # of two rates. One that is further off is a damaged header's
_NO_FILE = 7  # what libsndfile reports of an .mp3 file that holds something else
_BLOCK = 1 << 18  # samples, since a header may claim any length


class Recording(NamedTuple):
    rate: int
    seconds: float


class Waveform(NamedTuple):
    samples: Array  # float32 [channels, length]
    recording: Recording
    is_cut: bool


class Decoder(NamedTuple):
    rate: int
    channels: int
    least: int  # silence fills a sound up to this length
    most: int

    def waveform(self, root: Path, name: str) -> Waveform:
        """No more of a file is decoded than its first `most` samples need."""
        with _opened(root, name) as file:
            recording, ratio = _recording(file), file.samplerate / self.rate
            if not 1 / _MOST_RATIO <= ratio <= _MOST_RATIO:
                raise UserError(
                    f"{name} has a rate of {file.samplerate:,} Hz, which is too far from the "
                    f"model's {self.rate:,} to resample"
                )
            if file.channels != self.channels and 1 not in (file.channels, self.channels):
                raise UserError(
                    f"{name} has {file.channels} channels, and the model takes {self.channels}"
                )
            samples = self._start_of(file, int(self.most * ratio + _FILTER_REACH * max(ratio, 1)))
        if not len(samples):
            raise UserError(f"{name} holds no sound: it is empty, or cut off")
        if not np.isfinite(samples).all():
            raise UserError(f"{name} holds a NaN or an infinity")
        if ratio != 1:
            samples = soxr.resample(samples, recording.rate, self.rate)
        fitted = np.zeros((self.channels, np.clip(len(samples), self.least, self.most)), np.float32)
        fitted[:, : len(samples)] = samples[: self.most].T
        return Waveform(fitted, recording, len(samples) > self.most)

    def _start_of(self, file: soundfile.SoundFile, count: int) -> Array:
        """[samples, channels], or their mean for a model that takes one."""
        blocks: list[Array] = []
        while not blocks or (count > 0 and len(blocks[-1])):
            block = file.read(min(count, _BLOCK), "float32", always_2d=True)
            if file.channels > self.channels:
                block = block @ np.full((file.channels, 1), 1 / file.channels, np.float32)
            blocks.append(block)
            count -= len(block)
        return np.concatenate(blocks)


def recording(root: Path, name: str) -> Recording:
    with _opened(root, name) as file:
        return _recording(file)


def _recording(file: soundfile.SoundFile) -> Recording:
    return Recording(file.samplerate, file.frames / file.samplerate)


@contextmanager
def _opened(root: Path, name: str) -> Iterator[soundfile.SoundFile]:
    try:
        (root / name).open("rb").close()  # libsndfile would only say "System error"
        with soundfile.SoundFile(os.fsencode(root / name)) as file:
            yield file
    except OSError as error:
        raise UserError(f"cannot read the sound {name}: {error.strerror}") from error
    except soundfile.LibsndfileError as error:
        cause = "Format not recognised." if error.code == _NO_FILE else error.error_string
        raise UserError(
            f"cannot read {name} as WAV, FLAC, Ogg, MP3, AIFF or AU: {cause}"
        ) from error
