"""Sounds to test with."""

import numpy as np
import soundfile

RATE = 8000


def tone(rate=RATE, seconds=0.25, hertz=440):
    """It fades in and out, so that it is the same sound at any rate."""
    time = np.arange(round(rate * seconds)) / rate
    return 0.5 * np.sin(2 * np.pi * hertz * time) * np.sin(np.pi * time / seconds) ** 2


def write(path, samples, rate=RATE, **form):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, **form)
    return path
