"""Class weights under which each class of the training samples counts alike."""

from __future__ import annotations

import numpy as np

from runtime.data.dataset import Dataset
from runtime.data.signature import Array, Signature
from runtime.data.terms import Term


def balanced_weights(train: Dataset, signature: Signature) -> dict[str, list[float]]:
    """By feed: n / (classes * count), as scikit-learn has it. A class with no samples weighs 1."""
    terms = {term.target: term for term in signature.terms if term.weights_tensor and term.target}
    counts: dict[str, Array] = {}
    for feeds in train.blocks() if terms else ():
        for name, term in terms.items():
            classes = signature.slots[name].class_count
            counts[name] = counts.get(name, 0) + _counts(feeds[name], term, classes)
    return {
        name: np.divide(one.sum() / len(one), one, out=np.ones(len(one)), where=one > 0).tolist()
        for name, one in counts.items()
    }


def _counts(labels: Array, term: Term, classes: int) -> Array:
    if term.is_soft:
        rows = np.moveaxis(labels, term.batch_axis, -1)
        sums: Array = rows.reshape(-1, rows.shape[-1]).sum(axis=0, dtype=np.float64)
        return sums
    return np.bincount(labels[labels != term.ignored].astype(np.intp), minlength=classes)
