"""What a folder of sounds holds, for choosing a model before there is one."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

from runtime.data.options import Options
from runtime.data.readers import blaming, folders
from runtime.data.readers.file_sets import each_file
from runtime.data.readers.waveforms import Decoder, Recording, recording
from runtime.data.signature import Array
from runtime.data.survey import Survey, survey_folders

_MOST_MEASURED, _MOST_HEARD = 5000, 100  # files, evenly spaced, so that each class has its share
_HEARD_SAMPLES = 1 << 16
_MOST_OF_THE_POWER = 0.9


class SoundSurvey(NamedTuple):
    found: Survey
    rates: Array  # of each file that was measured
    seconds: Array
    bandwidths: Array  # of fewer files: the frequency below which most of the power lies


def survey_sounds(path: Path) -> SoundSurvey:
    with blaming(path):
        found = survey_folders(path, Options(), "sounds")
        root = found.folder or path
        files = sorted(filter(folders.is_sound, folders.walk(root)))
        files = [file for file in files if file.parent != root] or files
        names = [file.relative_to(root).as_posix() for file in files]
        names = names[:: -(-len(names) // _MOST_MEASURED)]
        step = -(-len(names) // _MOST_HEARD)

        def measure(index: int) -> tuple[Recording, float]:
            own = recording(root, names[index])
            return own, np.nan if index % step else _bandwidth(root, names[index], own.rate)

        measured = [one for _, one in each_file(measure, len(names), "sounds")]
    rates, seconds, bandwidths = np.transpose([(*own, hertz) for own, hertz in measured])
    return SoundSurvey(found, rates.astype(int), seconds, bandwidths[::step])


def _bandwidth(root: Path, name: str, rate: int) -> float:
    (sound,) = Decoder(rate, 1, 2, _HEARD_SAMPLES).waveform(root, name).samples
    below = np.cumsum(np.abs(np.fft.rfft(sound - sound.mean(dtype=np.float64))) ** 2)
    return int(np.searchsorted(below, _MOST_OF_THE_POWER * below[-1])) * rate / len(sound)
