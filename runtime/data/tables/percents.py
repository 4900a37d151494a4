"""Whether 12% goes with 12 or with 0.12, which is how a workbook holds it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from runtime.data.slots import Array

_MANY = 20  # numbers, whose median says more than one number does
_NEAR = 3  # times, between two such medians


class Usual(NamedTuple):
    """The sizes of a column's numbers other than 0, less the rarest at each end."""

    low: float
    median: float
    high: float

    @staticmethod
    def of(numbers: Array) -> Usual | None:
        sizes = sizes_of(numbers)
        return Usual(*np.quantile(sizes, [0.01, 0.5, 0.99]).tolist()) if len(sizes) else None

    def times_outside(self, size: float) -> float:
        return max(self.low / size, size / self.high, 1.0)


def sizes_of(numbers: Array) -> Array:
    sizes: Array = np.abs(numbers[np.isfinite(numbers) & (numbers != 0)])
    return sizes


def evident_factor(sizes: Array, usual: Usual, factors: Sequence[float]) -> float | None:
    """The one of two that makes these sizes usual, if the other clearly does not."""
    middle = float(np.median(sizes))
    near, far = sorted(factors, key=lambda factor: usual.times_outside(middle * factor))
    # The farther outside the better one lies, the more it has to win by.
    if usual.times_outside(middle * far) > 2 * usual.times_outside(middle * near) ** 3:
        return near
    alike = (one for one in factors if 1 / _NEAR < middle * one / usual.median < _NEAR)
    return next(alike, None) if len(sizes) >= _MANY else None
