"""How much a batch counts beside others, and the tensors that the runtime gives compiled code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from runtime.artifact import Learned, Meta
from runtime.data.ragged import edges_of
from runtime.data.signature import Array, Batch, Signature, axis_size
from runtime.data.terms import Term
from runtime.errors import UserError
from runtime.executors.base import RUN_LENGTH
from runtime.parallel import Ranks


class Weighing:
    """A loss of one call weighs as much as its mean divides by, and a formula by its positions."""

    def __init__(self, signature: Signature, learned: Learned) -> None:
        # Not by way of `Reading`, which is empty until the first step has been made.
        balanced = (learned.data or {}).get("class_weights", {})
        self.terms = [
            replace(term, weights=tuple(balanced.get(term.target, ())))
            if term.weights_tensor
            else term
            for term in signature.terms
        ]
        # By the tensor that can stand in for their divisor.
        self.divided = {t.divisor_tensor: t for t in self.terms if t.divisor_tensor and t.target}
        whole = signature.whole_loss
        self._whole = self.terms[0] if whole and whole.target else None
        self._positions, self._slots = signature.positions, signature.slots
        self.most = most_targets(signature)
        self.unbalanced = [
            signature.slots[term.target]
            for term in self.terms
            if term.weights_tensor and term.target and not term.weights
        ]

    def require_class_weights(self) -> None:
        if self.unbalanced:
            raise UserError(
                f"the class weights of {self.unbalanced[0].title} are balanced on the training "
                "data, and the model has not been given any\n"
                "help: train with `fit` or `tvmnet train` first, or list them as weight=[...]"
            )

    def of(self, batch: Batch) -> float:
        samples = batch.sizes["batch"]
        if self._whole and samples:
            return _divisor(self._whole, batch.feeds)
        each = (
            prod(axis_size(axis, batch.sizes) for axis in self._positions) if self._positions else 1
        )
        return int(each.sum() if isinstance(each, np.ndarray) else samples * each)

    def of_each(self, joined: Batch) -> Array:
        """`of`, for each of the batches."""
        if self._whole:
            return self._divisor_of_each(self._whole, joined)
        return np.diff(edges_of(self._positions, joined.sizes, joined.calls))

    def divisors_of_each(self, joined: Batch) -> dict[str, Array]:
        """`divisors` in one process, for each of the batches. 0 stands for none."""
        terms = self.divided.items()
        return {name: self._divisor_of_each(term, joined) == 0 for name, term in terms}

    def _divisor_of_each(self, term: Term, joined: Batch) -> Array:
        assert term.target
        edges = edges_of(self._slots[term.target].shape, joined.sizes, joined.calls)
        if term.is_soft or not term.chooses_class:
            return np.diff(edges)
        return _class_sums(term, joined.feeds[term.target], edges[:-1])

    def own_divisors(self, batch: Batch) -> dict[str, float]:
        """What a formula's class terms divide by, unless they are given something else."""
        samples, terms = batch.sizes["batch"], self.divided.items()
        return {name: _divisor(term, batch.feeds) if samples else 0 for name, term in terms}

    def divisors(self, batch: Batch, ranks: Ranks) -> dict[str, float]:
        """Those that make a formula's class terms add up over the ranks to the whole batch's.

        A term whose targets are all ignored then counts as 0, where its NaN would end a run.
        """
        weight = self.of(batch)
        sums = np.array([weight, *self.own_divisors(batch).values()], np.float64)
        ranks.add_up(sums)
        all_weight, *totals = sums.tolist()
        return {
            name: total * weight / all_weight if total else 1.0
            for name, total in zip(self.divided, totals, strict=True)
            if weight < all_weight or not total
        }

    @property
    def tensors(self) -> dict[str, Array]:
        return {
            term.weights_tensor: np.array(term.weights, np.float32)
            for term in self.terms
            if term.weights_tensor and term.weights
        }


def _divisor(term: Term, feeds: Mapping[str, Array]) -> float:
    """What a term's mean divides by, but for a factor that is the same in every batch."""
    assert term.target
    target = feeds[term.target]
    if term.is_soft or not term.chooses_class:
        return target.size
    if term.weights:
        return float(_class_sums(term, target, [0])[0])
    return int(np.count_nonzero(target != term.ignored))


def _class_sums(term: Term, target: Array, starts: Sequence[int] | Array) -> Array:
    """The weights of the targets that are not ignored, added up from each start to the next."""
    classes = target.ravel()
    counted = classes != term.ignored
    if term.weights:
        counted = counted * np.take(term.weights, classes.astype(np.intp), mode="clip")
    return np.add.reduceat(counted, starts, dtype=np.float64)


def most_targets(signature: Signature) -> int:
    """What a full batch of the longest samples weighs, if its classes all weigh 1."""
    return signature.batch * prod(axis_size(one, signature.longest) for one in signature.positions)


def given_tensors(meta: Meta, learned: Learned) -> dict[str, Array]:
    """Those that an artifact has values for. The others are zeros."""
    tensors = Weighing(Signature.from_meta(meta), learned).tensors
    if RUN_LENGTH in meta.get("given", ()):
        tensors[RUN_LENGTH] = np.array(learned.counters.run_length, np.float32)
    return tensors
