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
            counts = np.ones((2, len(marked)), np.int64)
            counts[1] &= marked
            self._join(*self._bucketed(marked >> 1, counts))

    def absorb(self, other: Ranking) -> None:
        other.settle()
        self.dropped_bits = max(self.dropped_bits, other.dropped_bits)
        self._join(other.keys, other.counts)

    def area(self) -> float:
        """The mean over the columns that have both positives and negatives."""
        self.settle()
        columns, positives = self.keys >> _SCORE_BITS, self.counts[1]
        negatives = self.counts[0] - positives
        below = negatives.cumsum() - negatives / 2  # a tie counts as half
        won, all_positives, all_negatives = (
            np.bincount(columns, one) for one in (positives * below, positives, negatives)
        )
        won -= all_positives * (all_negatives.cumsum() - all_negatives)  # over earlier columns
        pairs = all_positives * all_negatives
        areas = won[pairs > 0] / pairs[pairs > 0]
        return float(areas.sum()) / len(areas) if len(areas) else nan

    def _join(self, keys: Array, counts: Array) -> None:
        if len(self.keys):
            keys, counts = np.append(self.keys, keys), np.append(self.counts, counts, axis=1)
            order = keys.argsort(kind="stable")  # which merges two sorted runs in one pass
            keys, counts = self._bucketed(keys[order], counts.take(order, axis=1))
        self.keys, self.counts = keys, counts

    def _bucketed(self, keys: Array, counts: Array) -> tuple[Array, Array]:
        # Neighbours stay apart while the highest bit in which they differ is kept.
        differences = keys[1:] ^ keys[:-1]
        if len(differences) >= self.most_buckets:
            too_fine = np.partition(differences, -self.most_buckets)[-self.most_buckets]
            self.dropped_bits = max(self.dropped_bits, int(too_fine).bit_length())
        is_first = np.ones(len(keys), bool)
        np.greater_equal(differences, 1 << self.dropped_bits, out=is_first[1:])
        if is_first.all():
            return keys, counts
        (firsts,) = is_first.nonzero()
        return keys[firsts], np.add.reduceat(counts, firsts, axis=1)
