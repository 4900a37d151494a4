"""Specs for folders of sounds: a small convolutional network on a log-mel spectrogram."""

from __future__ import annotations

from math import ceil
from typing import TYPE_CHECKING

import numpy as np

from compiler.layers.sound import LONGEST_FRAME
from compiler.starter.network import Course, Written, usual_holdout, write_network
from compiler.starter.request import Request
from runtime.data.request import listed
from runtime.errors import UserError

if TYPE_CHECKING:
    from runtime.data.sound_survey import SoundSurvey

# The constants are empirical, for a training of about a minute on a few cores.
_USUAL_RATE = 16000  # of published models, for speech and for other sounds alike
_MOST_SECONDS = 30
_SPEECH_WINDOW, _LONGEST_WINDOW = 0.025, 0.1  # seconds
_USUAL_WINDOWS = 100  # in a sound, end to end, beyond which they grow instead
_LEAST_WINDOW = 200  # samples, so that each mel has frequencies
_UPDATES, _LEAST_EPOCHS, _MOST_EPOCHS = 1200, 8, 50


def write_sounds(request: Request) -> Written:
    from runtime.data.sound_survey import survey_sounds

    assert request.data
    if request.data.is_file():
        raise UserError(f"{request.data} is one sound\nhelp: give a folder with one for each class")
    sounds = survey_sounds(request.data)
    found, classes = sounds.found, len(sounds.found.classes)
    if classes < 2:
        raise UserError(
            f"{request.data} has {'one class' if classes else 'no classes'} to learn\n"
            "help: give a folder for each class"
        )
    rate, why_rate = _choose_rate(sounds)
    seconds, why_seconds = _choose_seconds(sounds)
    typical = min(float(np.median(sounds.seconds)), seconds)
    frame = min(max(typical / _USUAL_WINDOWS, _SPEECH_WINDOW), _LONGEST_WINDOW)
    window = min(max(round(rate * frame / 5) * 5, _LEAST_WINDOW), LONGEST_FRAME)
    hop, mels = window * 2 // 5, 40 if window < 512 else 64

    batch = 32 if found.samples >= 1000 else 16
    epochs = min(max(ceil(_UPDATES / ceil(found.samples / batch)), _LEAST_EPOCHS), _MOST_EPOCHS)
    holdout = usual_holdout(found.samples, found.has_validation_part)
    framing = f"frames of {1000 * window / rate:.3g} ms, every {1000 * hop / rate:.3g} ms"
    choices = {
        "task": f"classify: {'as asked' if request.task else 'the sounds lie in folders'}",
        "data": f"{found.samples:,} sounds in {classes} classes: {listed(found.classes)}",
        "rate": f"{rate:,} Hz: {why_rate}",
        "length": f"up to {seconds} s: {why_seconds}",
        "network": f"6 convolutions on {mels} mel bands, in {framing}",
    }
    return write_network(
        "sounds",
        request,
        choices,
        Course(batch, epochs, 3e-3, holdout, 0.05),
        "cross_entropy(label_smoothing=0.1)",
        rate=rate,
        seconds=seconds,
        window=window,
        hop=hop,
        mels=mels,
        framing=framing,
        classes=classes,
    )


def _choose_rate(sounds: SoundSurvey) -> tuple[int, str]:
    """With its reason. Above what nearly all files have, a model would learn who recorded them."""
    recorded = int(np.quantile(sounds.rates, 0.1, method="lower"))
    low, high = sounds.rates.min(), sounds.rates.max()
    own = f"{low:,} Hz" if low == high else f"{low:,} to {high:,} Hz"
    rate = _USUAL_RATE
    while rate < 2 * np.quantile(sounds.bandwidths, 0.95):
        rate *= 2
    if rate < recorded:
        return rate, f"the files have {own}, and most of their power lies below {rate // 2:,} Hz"
    return recorded, "that of the files" if low == high else f"the files have {own}"


def _choose_seconds(sounds: SoundSurvey) -> tuple[int, str]:
    """With its reason. Room to spare costs no time, but a step's memory is set aside for it."""
    longest = sounds.seconds.max()
    seconds = max(ceil(min(longest, 3 * np.quantile(sounds.seconds, 0.95), _MOST_SECONDS)), 1)
    share = np.mean(sounds.seconds > seconds)
    cut = f", so {100 * share:.2g}% of the sounds are cut" * bool(share)
    return seconds, f"the longest has {longest:.3g} s{cut}"
