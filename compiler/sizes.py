"""Axis sizes: whole numbers, or arithmetic on the lengths that each call chooses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import Any, TypeAlias

# Quotients of quotients merge only this far, so that compiled code can divide in 32 bits.
_LARGEST_MERGED_DIVISOR = 2**16


@dataclass(frozen=True)
class Length:
    """A number from 1 to `limit`, which each call chooses, or even each sample."""

    name: str
    limit: int
    is_per_sample: bool = False

    @property
    def size(self) -> Varying:
        return Varying(((self, 1),))

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Quotient:
    """A varying size divided by a constant and rounded down."""

    dividend: Varying
    divisor: int

    def __str__(self) -> str:
        return f"({self.dividend}) // {self.divisor}"


@dataclass(frozen=True)
class Varying:
    """A weighted sum of lengths and quotients, in a normal form so that equal sizes are `==`."""

    terms: tuple[tuple[Length | Quotient, int], ...]
    constant: int = 0

    @staticmethod
    def of(name: str, limit: int, is_per_sample: bool = False) -> Varying:
        return Length(name, limit, is_per_sample).size

    def __add__(self, other: Size) -> Size:
        if isinstance(other, int):
            return Varying(self.terms, self.constant + other)
        return _weighted_sum(self.terms + other.terms, self.constant + other.constant)

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __mul__(self, factor: int) -> Size:
        scaled = ((term, weight * factor) for term, weight in self.terms)
        return _weighted_sum(scaled, self.constant * factor)

    def __floordiv__(self, divisor: int) -> Size:
        whole, remainder = divmod(self.constant, divisor)
        common = gcd(divisor, *(weight for _, weight in self.terms))
        terms = tuple((term, weight // common) for term, weight in self.terms)
        remainder, divisor = remainder // common, divisor // common
        if divisor == 1:
            return _weighted_sum(terms, whole)
        match terms:
            case [(Quotient(inner, first), 1)] if first * divisor <= _LARGEST_MERGED_DIVISOR:
                return (inner + remainder * first) // (first * divisor) + whole
        return Varying(((Quotient(Varying(terms, remainder), divisor), 1),), whole)

    __radd__ = __add__
    __rmul__ = __mul__

    def __str__(self) -> str:
        parts = [
            str(term) if weight == 1 else f"{weight} * ({term})" for term, weight in self.terms
        ]
        return " + ".join(parts + [str(self.constant)] * bool(self.constant)).replace("+ -", "- ")


Size: TypeAlias = int | Varying
Shape: TypeAlias = tuple[Size, ...]


def _weighted_sum(terms: Iterable[tuple[Length | Quotient, int]], constant: int) -> Size:
    weights: Counter[Length | Quotient] = Counter()
    for term, weight in terms:
        weights[term] += weight
    kept = sorted(((term, weight) for term, weight in weights.items() if weight), key=str)
    return Varying(tuple(kept), constant) if kept else constant


def evaluate(size: Size, value_of: Callable[[Length], Any]) -> Any:
    """Compute a size from its lengths, in whatever arithmetic `value_of` returns."""
    if isinstance(size, int):
        return size
    total = size.constant
    for term, weight in size.terms:
        if isinstance(term, Length):
            total = value_of(term) * weight + total
        else:
            total = evaluate(term.dividend, value_of) // term.divisor * weight + total
    return total


def largest(size: Size) -> int:
    """The size when every length is at its limit."""
    return int(evaluate(size, lambda length: length.limit))


def terms_in(size: Size) -> Iterator[Length | Quotient]:
    for term, _ in size.terms if isinstance(size, Varying) else ():
        yield term
        if isinstance(term, Quotient):
            yield from terms_in(term.dividend)


def lengths_in(size: Size) -> list[Length]:
    return list(dict.fromkeys(term for term in terms_in(size) if isinstance(term, Length)))


def is_ragged(*sizes: Size) -> bool:
    """Whether any differs between the samples of a call."""
    varying = (size for size in sizes if isinstance(size, Varying))
    return any(length.is_per_sample for size in varying for length in lengths_in(size))


def ragged_sizes(shape: Shape) -> Shape:
    """In an order that does not depend on the shape's."""
    return tuple(sorted(filter(is_ragged, shape), key=str))


def longest(size: Size) -> Size:
    """A size that is the same for all samples of a call, and that none of them exceeds."""
    bound: Size = evaluate(size, lambda length: Varying.of(length.name, length.limit))
    return bound


def never_shrinks(size: Size) -> bool:
    """As any one length grows. That holds for `n - n // 2`, though a weight is negative."""
    return all(_growth(size, length)[0] >= 0 for length in lengths_in(size))


def _growth(size: Size, length: Length) -> tuple[int, int]:
    """Bounds on what the size gains when that length gains 1."""
    least = most = 0
    for term, weight in () if isinstance(size, int) else size.terms:
        if isinstance(term, Length):
            low = high = int(term == length)
        else:
            low, high = _growth(term.dividend, length)
            low, high = low // term.divisor, -(-high // term.divisor)
        least += min(low * weight, high * weight)
        most += max(low * weight, high * weight)
    return least, most


def most_elements(shape: Iterable[Size]) -> int:
    return prod(largest(size) for size in shape)


def describe_shape(shape: Shape) -> list[object]:
    """As JSON, from which the runtime computes the sizes of each call."""
    return [
        size if isinstance(size, int) else {"max": largest(size), "size": _describe(size)}
        for size in shape
    ]


def _describe(size: Varying | Length | Quotient) -> object:
    match size:
        case Length():
            return size.name
        case Quotient():
            return {"dividend": _describe(size.dividend), "divisor": size.divisor}
    terms = [[weight, _describe(term)] for term, weight in size.terms]
    return {"constant": size.constant, "terms": terms}


def with_axis(values: Sequence[Any], axis: int, value: Any) -> tuple[Any, ...]:
    return (*values[:axis], value, *values[axis + 1 :])
