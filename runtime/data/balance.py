"""Class weights under which each class of the training samples counts alike."""

from __future__ import annotations

import numpy as np

from runtime.data.dataset import Dataset
from runtime.data.signature import Array, Signature


def balanced_weights(train: Dataset, signature: Signature) -> dict[str, list[float]]:
    """By feed: n / (classes * count), as scikit-learn has it. A class with no samples weighs 1."""
    terms = {term.target: term for term in signature.terms if term.weights_tensor and term.target}
    counts: dict[str, Array] = {}
    for feeds in train.blocks() if terms else ():
        for name, term in terms.items():
            labels = feeds[name][feeds[name] != term.ignored].astype(np.intp)
            classes = signature.slots[name].class_count
            counts[name] = counts.get(name, 0) + np.bincount(labels, minlength=classes)
    return {
        name: np.divide(one.sum() / len(one), one, out=np.ones(len(one)), where=one > 0).tolist()
        for name, one in counts.items()
    }
