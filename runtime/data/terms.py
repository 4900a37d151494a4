"""A model's outputs, and the calls in its loss that hold them against targets."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from runtime.data.slots import Axis
from runtime.executors.base import OUTPUT, best_name, output_name

CLASS_LOSSES = ("cross_entropy", "nll")
REGRESSION_LOSSES = ("mse", "l1", "huber")


@dataclass(frozen=True)
class Output:
    name: str
    shape: tuple[Axis, ...]
    activation: str | None = None  # "sigmoid" or "softmax", if it is probabilities
    origin: str = ""  # the same for outputs of two specs that give one value from the same weights
    heads: tuple[str, ...] = ()  # the paths of its last layers with parameters
    ending: tuple[str, ...] = ()  # the kinds of its last layers, from the end
    gives_best: bool = False  # entries with a loss give each row's best class in its place

    @staticmethod
    def from_meta(described: Mapping[str, Any], tensors: Collection[str] = ()) -> Output:
        """`tensors` are the program's."""
        name = described.get("name", OUTPUT)
        return Output(
            name,
            tuple(described["shape"]),
            described.get("activation"),
            described.get("origin", ""),
            tuple(described.get("heads", ())),
            tuple(described.get("ending", ())),
            output_name(best_name(name)) in tensors,
        )


class Meaning(NamedTuple):
    """What an output was trained to stand for, which outlasts the spec that said so."""

    target: str
    loss: str
    axis: int  # as in `Term`
    activation: str | None  # this and the rest as in `Output`
    origin: str
    heads: Sequence[str]

    @property
    def squashed_by(self) -> str | None:
        """The layer that would turn the output into probabilities."""
        if self.activation or self.loss in REGRESSION_LOSSES:
            return None
        return "softmax" if self.loss in CLASS_LOSSES else "sigmoid"


@dataclass(frozen=True)
class Term:
    """One call of a loss. Where a value is computed, its name here is None."""

    loss: str
    output: str | None
    target: str | None  # a target's name, or an input's
    is_soft: bool = False  # its target is the classes' probabilities
    axis: int = -1  # of the classes, in one sample's output
    huber_delta: float = 1.0
    ignored: int | None = None
    weights: tuple[float, ...] = ()  # of the classes, if the spec lists them
    # Its tensors that the runtime writes: balanced class weights, and what its mean divides by.
    weights_tensor: str | None = None
    divisor_tensor: str | None = None

    @staticmethod
    def from_meta(described: Mapping[str, Any], real_feeds: Collection[str]) -> Term:
        weights = described.get("weight")
        return Term(
            described["name"],
            described["output"],
            described["target"],
            described["name"] in CLASS_LOSSES and described["target"] in real_feeds,
            described.get("axis", -1),
            described.get("delta", 1.0),
            described.get("ignore_index"),
            tuple(weights) if isinstance(weights, list | tuple) else (),
            described.get("class_weights"),
            described.get("divisor"),
        )

    @cached_property
    def chooses_class(self) -> bool:
        return self.loss in CLASS_LOSSES

    @cached_property
    def batch_axis(self) -> int:
        """`axis`, in an array of many samples."""
        return self.axis if self.axis < 0 else self.axis + 1
