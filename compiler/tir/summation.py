"""Sums whose rounding error does not grow with their length."""

from __future__ import annotations

from math import isqrt

from compiler.tir.memory import Variable
from compiler.tir.vector import Vec

# Up to this many terms, adding one after another in float32 loses only a few bits.
_LONGEST_PLAIN_SUM = 256
# Up to about this many terms, one running sum is as accurate as the blocked sums of a BLAS.
LONGEST_UNCUT_PRODUCT = 2048


def sum_type(most_terms: int) -> str:
    return "float64" if most_terms > _LONGEST_PLAIN_SUM else "float32"


def run_length(terms: int) -> int:
    """Of the runs in which a very long product is summed. The square root gives the least error
    where terms cancel. Where they do not, the total's own additions err most, so runs are longer.
    """
    return 2 * isqrt(terms)


class Sum:
    """A float32 sum, kept in float64 if it may be long."""

    def __init__(self, most_terms: int, width: int, name: str = "total") -> None:
        self._dtype = sum_type(most_terms)
        self._total = Variable(Vec.constant(0, self._dtype, width), name)

    def add(self, term: Vec) -> None:
        self._total.add(term.astype(self._dtype))

    @property
    def by_lane(self) -> Vec:
        return self._total.current.astype("float32")

    def across_lanes(self) -> Vec:
        return self._total.current.fold(Vec.__add__).astype("float32")
