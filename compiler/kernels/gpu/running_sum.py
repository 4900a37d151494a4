"""A thread's own float32 sum."""

from __future__ import annotations

import math

from compiler.tir.memory import Variable
from compiler.tir.vector import Vec

_MOST_PLAIN_TERMS = 32


class RunningSum:
    """A long one uses Kahan's compensation, since many GPUs are far slower in float64."""

    def __init__(self, most_terms: int) -> None:
        self._total = Variable(Vec.constant(0), "total")
        is_long = most_terms > _MOST_PLAIN_TERMS
        self._excess = Variable(Vec.constant(0), "excess") if is_long else None

    @property
    def current(self) -> Vec:
        return self._total.current

    def add(self, term: Vec) -> None:
        if self._excess is None:
            self._total.add(term)
            return
        before, term = self.current.shared(), (term - self._excess.current).shared()
        self._total.add(term)
        excess = ((self.current - before) - term).shared()
        # An infinite sum must not become NaN.
        self._excess.set((excess.abs() < math.inf).select(excess, 0))
