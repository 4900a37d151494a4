"""Loss and accuracy over many batches, as if they had been one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import isfinite, nan, prod

import numpy as np

from runtime.data.signature import Array, Batch, Signature
from runtime.executors.base import TARGET


@dataclass(slots=True)
class Tally:
    samples: int = 0
    targets: int = 0  # the elements that the loss averages over, so none that it ignores
    correct: int = 0
    loss_sum: float = 0.0

    def add(self, signature: Signature, batch: Batch, loss: float, output: Array) -> None:
        slot, target = signature.require_target(), batch.feeds[TARGET]
        count = count_targets(signature, batch)
        if slot.is_integer:
            axis = signature.class_axis
            hits = output.argmax(axis if axis < 0 else axis + 1) == target
            if count < target.size:
                hits &= target != slot.ignored
            self.correct += int(np.count_nonzero(hits))
        elif slot.is_probability:
            even = 0.5 if signature.activation == "sigmoid" else 0.0
            self.correct += int(np.count_nonzero((output > even) == (target > 0.5)))
        elif batch.target_scale:
            loss = loss_in_target_units(signature, batch, output)
        self.samples += len(target)
        # The mean of no targets is NaN, and says nothing about the model.
        if count:
            self.targets += count
            self.loss_sum += loss * count

    @property
    def loss(self) -> float:
        return self.loss_sum / self.targets if self.targets else nan

    def scores(self, signature: Signature) -> dict[str, float]:
        """The loss, and for classes and `bce` the accuracy."""
        if not signature.class_count:
            return {"loss": self.loss}
        return {"loss": self.loss, "accuracy": self.correct / self.targets if self.targets else nan}


def count_targets(signature: Signature, batch: Batch) -> int:
    """How many elements the batch's loss is a mean of."""
    ignored, target = signature.require_target().ignored, batch.feeds[TARGET]
    return target.size if ignored is None else int(np.count_nonzero(target != ignored))


def most_targets(signature: Signature) -> int:
    """Those of a full batch of the longest samples."""
    return signature.batch * prod(signature.require_target().sized(signature.longest))


def loss_in_target_units(signature: Signature, batch: Batch, output: Array) -> float:
    """The loss of a regression whose compiled code has seen only scaled targets."""
    assert batch.target_scale
    _, std = batch.target_scale.along(output.ndim - 1)
    with np.errstate(invalid="ignore"):
        errors: Array = (np.abs(output - batch.feeds[TARGET]) * std).ravel()
        if signature.loss == "mse":
            return float(errors.dot(errors)) / errors.size
        if signature.loss == "huber":
            near = np.minimum(errors, signature.huber_delta)
            return float(near.dot(errors - near / 2)) / errors.size
        return float(errors.sum()) / errors.size


def as_json(scores: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN or infinity, so those become null."""
    return {name: value if isfinite(value) else None for name, value in scores.items()}
