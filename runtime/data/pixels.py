"""Which numbers are pixels to divide, so that every format reaches a model as its training did."""

from __future__ import annotations

from typing import Literal

import numpy as np

from runtime.data.signature import Array, Slot
from runtime.errors import UserError

# What an input was trained on:
# 8-bit, 16-bit   pixels of that depth, brought to the range 0 to 1
# fractions       other numbers of about that range, such as resized pixels
# sound           from -1 to 1, which int16 is brought to
# numbers         anything else, so that no later format is divided either
Unit = Literal["8-bit", "16-bit", "fractions", "sound", "numbers"]

BRIGHTEST = {"8-bit": 255, "16-bit": 65535}
_MOST_FRACTION = 4  # noise and sharpening take fractions a little past 1
_LEAST_SHADES = 17  # fewer multiples of 1/255, such as 0.2 and 0.4, are chance
LOUDEST = 2**15


def unit_of(samples: Array, is_table: bool, may_be_sound: bool = False) -> Unit:
    if samples.dtype == np.uint8:
        return "8-bit"
    top = max(float(samples.max()), -float(samples.min()))
    if may_be_sound and (samples.dtype == np.int16 or top <= _MOST_FRACTION):
        return "sound"
    if top > _MOST_FRACTION:
        return "numbers"
    shades = samples * np.float32(255)
    if top <= 1 and _are_bytes(shades, 1e-3) and len(np.unique(shades)) >= _LEAST_SHADES:
        return "8-bit"
    is_row = is_table and samples.ndim <= 2
    return "numbers" if is_row or (top > 1 and _are_bytes(np.abs(samples))) else "fractions"


def usual_divisor(samples: Array) -> int:
    """What an executor divides these by."""
    return 255 if samples.dtype == np.uint8 else 1


def divisor(samples: Array, unit: Unit, slot: Slot) -> int:
    """What to divide these by, for an input that was trained on `unit`."""
    if unit == "numbers":
        return 1
    if unit == "sound":
        return _divisor_of_sound(samples, slot)
    if samples.dtype == np.uint8:
        return 1 if unit == "fractions" and samples.max() <= 1 else 255
    if unit == "fractions":
        return 1
    if samples.dtype.kind in "iu":
        return BRIGHTEST[unit]
    top = samples.max()
    if not top > 1:
        return 1
    if np.array_equal(samples, np.rint(samples)):
        return BRIGHTEST[unit]
    if _MOST_FRACTION**2 < top < np.inf:
        raise UserError(
            f"{slot.title} was trained on {unit} pixels, and these numbers reach {top:.6g} but are "
            f"not whole; give whole numbers up to {BRIGHTEST[unit]}, or fractions up to 1"
        )
    return 1


def _divisor_of_sound(samples: Array, slot: Slot) -> int:
    """Whole numbers of any other type do not show their depth."""
    if samples.dtype == np.int16:
        return LOUDEST
    if samples.dtype.kind in "iu" and (samples.max() > 1 or samples.min() < -1):
        raise UserError(
            f"{slot.title} was trained on sounds from -1 to 1, and these are {samples.dtype}; "
            "give such fractions, or int16"
        )
    return 1


def _are_bytes(values: Array, tolerance: float = 0.0) -> bool:
    return bool(values.min() >= 0 and np.abs(values - np.rint(values)).max() <= tolerance)
