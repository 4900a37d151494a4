"""The area under the ROC curve of any number of scores, in bounded memory.

Each distinct score is a bucket that counts its negatives and its positives. Where that makes too
many, all scores lose as many of their last bits as it takes, and count as tied within a bucket.
So the result depends only on the scores, and not on their order or on how they came in batches.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from math import nan

import numpy as np

from runtime.data.slots import Array

_SCORE_BITS = 32


@dataclass(slots=True)
class Ranking:
    """Of one column of scores or several, each with a curve of its own."""

    most_buckets: int  # for all columns together
    dropped_bits: int = 0
    # Ascending. A key is a column above a score's bits.
    keys: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    counts: Array = field(default_factory=lambda: np.zeros((2, 0), np.int64))  # all, and positives
    _waiting: list[Array] = field(default_factory=list)  # keys above a bit that says "positive"

    def add(self, scores: Array, is_positive: Array) -> None:
        """Both are [rows, columns]."""
        bits = (scores + 0).astype(np.float32, copy=False).view(np.int32)  # with no -0.0
        ordered = bits ^ (bits >> 31 | np.int32(-(2**31)))
        keys = ordered.view(np.uint32) | np.arange(scores.shape[1]) << _SCORE_BITS
        self._waiting.append((keys << 1 | is_positive).ravel())
        if sum(map(len, self._waiting)) >= self.most_buckets:
            self.settle()

    def settle(self) -> None:
        """Bring `keys` and `counts` up to date."""
        if self._waiting:
            marked, self._waiting = np.concatenate(self._waiting), []
            marked.sort()
            keys = marked >> 1
            lasts = self._lasts(keys)
            marked &= 1
            self._join(keys[lasts], _steps(lasts + 1, marked.cumsum(out=marked)[lasts]))

    def absorb(self, other: Ranking) -> None:
        other.settle()
        self.dropped_bits = max(self.dropped_bits, other.dropped_bits)
        self._join(other.keys, other.counts)

    def area(self) -> float:
        """The mean over the columns that have both positives and negatives."""
        self.settle()
        # A column's positives win as many pairs as their ranks in it exceed the lowest ones.
        ends = np.append(0, self.counts[0].cumsum())
        (at,) = self.counts[1].nonzero()
        columns, positives = self.keys[at] >> _SCORE_BITS, self.counts[1, at]
        all_positives = np.bincount(columns, positives)
        bounds = ends[self.keys.searchsorted(np.arange(len(all_positives) + 1) << _SCORE_BITS)]
        ranks = (ends[at] + ends[at + 1]) / 2 - bounds[columns]  # ties share theirs
        won = np.bincount(columns, positives * ranks) - all_positives**2 / 2
        pairs = all_positives * (bounds[1:] - bounds[:-1] - all_positives)
        areas = won[pairs > 0] / pairs[pairs > 0]
        return float(areas.sum()) / len(areas) if len(areas) else nan

    def _join(self, keys: Array, counts: Array) -> None:
        if len(self.keys):
            keys, counts = np.append(self.keys, keys), np.append(self.counts, counts, axis=1)
            order = keys.argsort(kind="stable")  # which merges two sorted runs in one pass
            lasts = self._lasts(keys := keys[order])
            keys, counts = keys[lasts], _steps(*(one[order].cumsum()[lasts] for one in counts))
        self.keys, self.counts = keys, counts

    def _lasts(self, keys: Array) -> Array:
        """Where the buckets of sorted keys end, once they are few enough."""
        # Neighbours stay apart while the highest bit in which they differ is kept.
        differences = keys[1:] ^ keys[:-1]
        if len(differences) >= self.most_buckets:
            too_fine = np.partition(differences, -self.most_buckets)[-self.most_buckets]
            self.dropped_bits = max(self.dropped_bits, int(too_fine).bit_length())
        is_last = np.ones(len(keys), bool)
        np.greater_equal(differences, 1 << self.dropped_bits, out=is_last[:-1])
        return is_last.nonzero()[0]


def _steps(*totals: Array) -> Array:
    """A row of counts for each of these running totals."""
    counts = np.array(totals)
    for row, total in zip(counts, totals, strict=True):
        row[1:] -= total[:-1]
    return counts
