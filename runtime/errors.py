"""The errors that are a user's to fix."""

from math import inf
from numbers import Integral, Real
from typing import SupportsInt

MISTAKE_STATUS = 2


class UserError(ValueError):
    """A mistake in what the user gave or asked for. Commands print it and exit with status 2."""


class SampleError(UserError):
    """A mistake in one sample, which a reader can tell by its row instead."""

    def __init__(self, sample: SupportsInt, problem: str) -> None:
        super().__init__(int(sample), problem)
        self.sample, self.problem = int(sample), problem

    def __str__(self) -> str:
        return f"sample {self.sample}: {self.problem}"


class ArtifactError(UserError):
    """An artifact that cannot be read or written."""


class NonFiniteError(UserError):
    """Training produced a NaN or an infinity."""


def require_count(name: str, value: object) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise UserError(f"{name} must be a whole number, at least 1, not {value!r}")
    return int(value)


def require_amount(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < inf:
        raise UserError(f"{name} must be a finite number, at least 0, not {value!r}")
    return float(value)
