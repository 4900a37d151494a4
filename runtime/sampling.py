"""Draws a token from its scores, in a few passes over them and without sorting them all."""

from __future__ import annotations

from dataclasses import dataclass
from math import isfinite
from numbers import Integral, Real
from typing import Any

import numpy as np

from runtime.data.slots import Array
from runtime.errors import NonFiniteError, UserError, require_amount, require_count

LENGTH, TEMPERATURE = 500, 0.8  # by default
_BLOCK = 256  # a token is drawn from one block, and that from all


@dataclass(frozen=True)
class Sampling:
    length: int
    temperature: float
    top_k: int | None
    top_p: float
    random: np.random.Generator

    @staticmethod
    def checked(
        length: Any, temperature: Any, top_k: Any, top_p: Any, seed: Any, as_options: bool = False
    ) -> Sampling:
        def title(name: str) -> str:
            return f"--{name.replace('_', '-')}" if as_options else name

        if top_p is not None and not (isinstance(top_p, Real) and 0 < float(top_p) <= 1):
            raise UserError(f"{title('top_p')} must be above 0 and at most 1, not {top_p!r}")
        if seed is not None and not isinstance(seed, Integral):
            raise UserError(f"{title('seed')} must be a whole number, not {seed!r}")
        return Sampling(
            require_count(title("length"), length),
            require_amount(title("temperature"), temperature),
            None if top_k is None else require_count(title("top_k"), top_k),
            1.0 if top_p is None else float(top_p),
            np.random.default_rng(None if seed is None else int(seed) % 2**64),
        )

    def draw(self, scores: Array) -> int:
        """From softmax(scores / temperature), cut to the top k and then to the top p of those."""
        best = int(scores.argmax())
        if not isfinite(peak := scores[best]):
            raise NonFiniteError(f"the model gives the next token a score of {peak}")
        if self.temperature == 0:
            return best
        if not self.top_k or self.top_k >= len(scores):
            return self._from_nucleus(self._weights(scores, peak))
        likeliest = _top(scores, self.top_k)
        return int(likeliest[self._from_nucleus(self._weights(scores[likeliest], peak))])

    def _weights(self, scores: Array, peak: float) -> Array:
        limits = np.finfo(np.float32)
        divisor = min(max(self.temperature, float(limits.tiny)), float(limits.max))
        weights: Array = scores - peak
        with np.errstate(over="ignore"):
            weights /= divisor
        return np.exp(weights, out=weights)

    def _from_nucleus(self, weights: Array) -> int:
        """A token is in it if the likelier ones weigh less than `top_p`.

        One that is drawn and is not rules out all that are no likelier, so few draws are needed.
        """
        token = self._choose(weights)
        limit = self.top_p * float(weights.sum()) if self.top_p < 1 else None
        while limit is not None:
            weights = weights * (weights > weights[token])
            if float(weights.sum()) < limit:
                break
            token = self._choose(weights)
        return token

    def _choose(self, weights: Array) -> int:
        """In proportion to its weight."""
        if len(weights) > _BLOCK:
            sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
            first = self._choose(sums) * _BLOCK
            return first + self._choose(weights[first : first + _BLOCK])
        # The Gumbel-max trick, with the noise dealt from the likeliest down.
        order = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
        noise = self.random.gumbel(size=len(weights))[: len(order)]
        return int(order[(np.log(weights[order]) + noise).argmax()])


def _top(scores: Array, count: int) -> Array:
    """The tokens with the highest scores. Of equal ones, the first."""
    # So many blocks have a score this high, which rules out nearly all tokens in one pass.
    step = max(min(len(scores) // (2 * count), _BLOCK), 1)
    peaks = np.maximum.reduceat(scores, np.arange(0, len(scores), step))
    tokens = np.flatnonzero(scores >= np.partition(peaks, -count)[-count])
    own = scores[tokens]
    least = np.partition(own, -count)[-count]
    return np.concatenate([tokens[own > least], tokens[own == least]])[:count]
