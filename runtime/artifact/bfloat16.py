"""bfloat16, which NumPy lacks. It is the upper half of a float32, and is held here as a uint16."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

LARGEST = float.fromhex("0x1.fep127")
_UPPER_HALF = np.uint32(0xFFFF0000)


def widen(halves: NDArray[np.uint16]) -> NDArray[np.float32]:
    bits = halves.astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


def narrow(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    return (rounded(values).view(np.uint32) >> 16).astype(np.uint16)


def is_exact(values: NDArray[np.float32]) -> bool:
    return not np.bitwise_or.reduce(values.view(np.uint32), axis=None) & ~_UPPER_HALF


def rounded(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """To the nearest, and ties to even."""
    bits = values.view(np.uint32)
    return ((bits + (0x7FFF + (bits >> 16 & 1))) & _UPPER_HALF).view(np.float32)


def round_up(values: NDArray[np.float32]) -> NDArray[np.float32]:
    away_from_zero = (values > 0) * ~_UPPER_HALF
    return ((values.view(np.uint32) + away_from_zero) & _UPPER_HALF).view(np.float32)
