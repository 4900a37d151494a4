"""Loss and accuracy over many batches, as if they had been one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import nan
from typing import Any

import numpy as np

from runtime.data.ragged import Ragged
from runtime.data.signature import Array, Batch, Signature
from runtime.data.terms import Output, Term
from runtime.executors.base import OUTPUT, best_name

ReadOutput = Callable[[str], Array]


@dataclass(slots=True)
class Tally:
    samples: int = 0
    weight: float = 0.0  # of the batches, as `Weighing` gives it
    loss_sum: float = 0.0
    # By output: how many of its choices were right, and how many were held against a target.
    correct: dict[str, int] = field(default_factory=dict)
    judged: dict[str, int] = field(default_factory=dict)

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> Tally:
        if "targets" in stored:  # format 1
            count, correct = stored["targets"], {OUTPUT: stored["correct"]}
            return Tally(stored["samples"], count, stored["loss_sum"], correct, {OUTPUT: count})
        return Tally(**{**stored, "correct": {**stored["correct"]}, "judged": {**stored["judged"]}})

    def add(
        self, signature: Signature, batch: Batch, loss: float, weight: float, read: ReadOutput
    ) -> None:
        for output, term in signature.choices:
            correct, judged = _judge(output, term, *_compared(signature, term, batch, read))
            self._count(output.name, correct, judged)
        if batch.target_scale:
            loss = loss_in_target_units(signature, batch, read)
        self.samples += batch.sizes["batch"]
        # The mean of no targets is NaN, and says nothing about the model.
        if weight:
            self.weight += weight
            self.loss_sum += loss * weight

    def as_array(self, signature: Signature) -> Array:
        """For ranks to add up, and give to `add_array`."""
        names = (output.name for output, _ in signature.choices)
        counts = (one.get(name, 0) for name in names for one in (self.correct, self.judged))
        return np.array([self.samples, self.weight, self.loss_sum, *counts], np.float64)

    def add_array(self, signature: Signature, sums: Array) -> None:
        samples, weight, loss_sum = sums[:3].tolist()
        self.samples += int(samples)
        self.weight += weight
        self.loss_sum += loss_sum
        for (output, _), counts in zip(signature.choices, sums[3:].reshape(-1, 2), strict=True):
            self._count(output.name, *map(int, counts))

    @property
    def loss(self) -> float:
        return self.loss_sum / self.weight if self.weight else nan

    def scores(self, signature: Signature) -> dict[str, float]:
        """The loss, and for classes and `bce` the accuracy: the first output's, and then each's."""
        each = {
            f"accuracy_{name}": self.correct[name] / self.judged[name]
            if self.judged.get(name)
            else nan
            for name in (output.name for output, _ in signature.choices)
        }
        first = {"accuracy": next(iter(each.values()))} if each else {}
        return {"loss": self.loss, **first, **(each if len(each) > 1 else {})}

    def _count(self, output: str, correct: int, judged: int) -> None:
        self.correct[output] = self.correct.get(output, 0) + correct
        self.judged[output] = self.judged.get(output, 0) + judged


def _compared(
    signature: Signature, term: Term, batch: Batch, read: ReadOutput
) -> tuple[Array, Array]:
    """A term's output and its target, as rectangles."""
    assert term.output and term.target
    output = next(output for output in signature.outputs if output.name == term.output)
    values = read(best_name(output.name) if output.gives_best else output.name)
    if term.target not in batch.ragged:
        return values, batch.feeds[term.target]
    axes = (*output.shape[:-1], 1) if output.gives_best else output.shape
    outputs, targets = Ragged.of(values, axes, batch.sizes), batch.ragged[term.target]
    return outputs.by_position(), targets.by_position()


def _judge(output: Output, term: Term, values: Array, target: Array) -> tuple[int, int]:
    """How many of an output's choices are right, and of how many."""
    if not term.chooses_class:
        chosen = values > (0.5 if output.activation == "sigmoid" else 0.0)
        target = target > 0.5
    else:
        chosen = values if output.gives_best else values.argmax(term.batch_axis)
        target = target.reshape(values.shape).argmax(term.batch_axis) if term.is_soft else target
    # The two may differ by axes of size 1, which must not broadcast.
    hits = chosen.ravel() == target.ravel()
    if (
        term.chooses_class
        and not term.is_soft
        and (ignored := np.count_nonzero(target == term.ignored))
    ):
        hits &= target.ravel() != term.ignored
        return int(np.count_nonzero(hits)), hits.size - int(ignored)
    return int(np.count_nonzero(hits)), hits.size


def loss_in_target_units(signature: Signature, batch: Batch, read: ReadOutput) -> float:
    """The loss of a regression whose compiled code has seen only scaled targets."""
    term = signature.regression
    assert batch.target_scale and term
    output, target = _compared(signature, term, batch, read)
    target = target.reshape(output.shape)
    _, std = batch.target_scale.along(output.ndim - 1)
    with np.errstate(invalid="ignore"):
        errors: Array = (np.abs(output - target) * std).ravel()
        if term.loss == "mse":
            return float(errors.dot(errors)) / errors.size
        if term.loss == "huber":
            near = np.minimum(errors, term.huber_delta)
            return float(near.dot(errors - near / 2)) / errors.size
        return float(errors.sum()) / errors.size
