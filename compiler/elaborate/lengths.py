"""Reasoning about the lengths of varying axes."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product

from compiler import limits
from compiler.sizes import (
    Length,
    Quotient,
    Shape,
    Size,
    Varying,
    evaluate,
    is_ragged,
    lengths_in,
    terms_in,
)


class LengthsTied(Exception):
    """The model joins two axes whose lengths were independent. Expansion starts again."""

    def __init__(self, kept: Length, replaced: Length) -> None:
        self.kept = kept
        self.replaced = replaced


class LengthsShared(Exception):
    """An input has several varying axes, so all samples of a call share them. It starts again."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = set(names)


@dataclass
class Findings:
    """What earlier rounds of expansion have found out about lengths and weights, by name."""

    ties: dict[str, str] = field(default_factory=dict)  # each to the one that it must equal
    shared: set[str] = field(default_factory=set)
    tied_weights: set[str] = field(default_factory=set)

    def size(self, name: str, limit: int) -> Varying:
        while name in self.ties:
            name = self.ties[name]
        return Varying.of(name, limit, name not in self.shared)


def require_shared_if_several(shape: Shape) -> None:
    varying = [size for size in shape if isinstance(size, Varying)]
    if len(varying) > 1 and is_ragged(*varying):
        raise LengthsShared(length.name for size in varying for length in lengths_in(size))


def is_too_intricate(size: Size) -> bool:
    return (
        sum(1 for _ in terms_in(size)) > limits.SIZE_TERMS or _depth(size) > limits.SIZE_DIVISIONS
    )


def _depth(size: Size) -> int:
    terms = (term for term, _ in size.terms) if isinstance(size, Varying) else ()
    return max((1 + _depth(it.dividend) for it in terms if isinstance(it, Quotient)), default=0)


def _tie_if_that_equates(first: Size, second: Size) -> None:
    """Raise LengthsTied if the sizes differ only in which of two like lengths they use."""
    for kept, replaced in product(lengths_in(first), lengths_in(second)):
        if kept.limit == replaced.limit and (
            _replacing(first, replaced, kept) == _replacing(second, replaced, kept)
        ):
            raise LengthsTied(kept, replaced)


def _replacing(size: Size, old: Length, new: Length) -> object:
    return evaluate(size, lambda length: (new if length == old else length).size)


def least_lengths(sizes: Iterable[Size]) -> dict[str, int]:
    """For each length, a least value from which none of these sizes is 0."""
    least: dict[str, int] = {}
    for size in dict.fromkeys(sizes):
        for length in lengths_in(size):
            least.setdefault(length.name, 1)
        _raise_until_positive(size, least)
    return least


def _raise_until_positive(size: Size, least: dict[str, int]) -> None:
    # Sizes never shrink as lengths grow. Where a size has several lengths, they rise together.
    def raised(length: Length, floor: int) -> int:
        return max(least[length.name], min(floor, length.limit))

    def is_positive(floor: int) -> bool:
        return bool(evaluate(size, lambda length: raised(length, floor)) >= 1)

    if not is_positive(1):
        floor = bisect_left(range(limits.ELEMENTS), True, key=is_positive)
        least.update({length.name: raised(length, floor) for length in lengths_in(size)})


def reconcile(first: Size, second: Size) -> list[str]:
    """Tie two varying sizes if that makes them equal. Otherwise say how they differ."""
    if first == second or not (isinstance(first, Varying) and isinstance(second, Varying)):
        return []
    _tie_if_that_equates(first, second)
    return [f"the varying sizes are `{first}` and `{second}`"]
