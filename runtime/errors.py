"""The errors that are a user's to fix."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from math import inf
from numbers import Integral, Real
from typing import SupportsInt, TypeVar

MISTAKE_STATUS = 2
_SHOWN = 5  # of many samples' mistakes
_HOPELESS = 20  # if so many samples fail before any passes, the others are not tried

Sample = TypeVar("Sample")
Result = TypeVar("Result")


class UserError(ValueError):
    """A mistake in what the user gave or asked for. Commands print it and exit with status 2."""


class SampleError(UserError):
    """A mistake in one sample, which a reader can tell by its row instead."""

    def __init__(self, sample: SupportsInt, problem: str) -> None:
        super().__init__(int(sample), problem)
        self.sample, self.problem = int(sample), problem

    def __str__(self) -> str:
        return self.told("sample {}".format)

    def told(self, place: Callable[[int], str]) -> str:
        return f"{place(self.sample)}: {self.problem}"


class SampleErrors(SampleError):
    """The mistakes of several samples, among the first `checked`."""

    def __init__(self, mistakes: Sequence[SampleError], checked: int) -> None:
        super().__init__(mistakes[0].sample, mistakes[0].problem)
        self.args = self.mistakes, self.checked = mistakes, checked

    def told(self, place: Callable[[int], str]) -> str:
        count = len(self.mistakes)
        lines = [f"{count:,} of the {self.checked:,} samples checked cannot be read:"]
        lines += [one.told(place) for one in self.mistakes[:_SHOWN]]
        lines += [f"and {count - _SHOWN:,} more"] * (count > _SHOWN)
        return "\n  ".join(lines)


class ArtifactError(UserError):
    """An artifact that cannot be read or written."""


class NonFiniteError(UserError):
    """Training produced a NaN or an infinity."""


def each_sample(convert: Callable[[Sample], Result], samples: Iterable[Sample]) -> Iterator[Result]:
    """Like `map`, but it goes on after a mistake, and raises them all together at the end."""
    mistakes: list[SampleError] = []
    checked = 0
    for checked, sample in enumerate(samples, 1):
        try:
            result = convert(sample)
        except UserError as error:
            mistakes.append(SampleError(checked - 1, str(error)))
        else:
            if not mistakes:
                yield result
        if len(mistakes) == checked == _HOPELESS:
            break
    if mistakes:
        raise SampleErrors(mistakes, checked) if len(mistakes) > 1 else mistakes[0]


def require_count(name: str, value: object) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise UserError(f"{name} must be a whole number, at least 1, not {value!r}")
    return int(value)


def require_amount(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < inf:
        raise UserError(f"{name} must be a finite number, at least 0, not {value!r}")
    return float(value)
