"""The layer graph: a spec with every block expanded and every shape known."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from compiler.sizes import Shape
from runtime.executors.base import OUTPUT, TARGET

if TYPE_CHECKING:
    from compiler.diagnostics import Span
    from compiler.layers.base import Layer, Parameter
    from compiler.training.settings import Training

# The batch that a spec without a `train` section predicts at a time.
PREDICTION_BATCH = 32


@dataclass(frozen=True, eq=False)
class Input:
    name: str
    dtype: Literal["float32", "int32"]
    shape: Shape  # of one sample
    span: Span
    # How many rows the smallest embedding that it indexes has.
    index_limit: int | None = None


@dataclass(frozen=True, eq=False)
class Node:
    """One application of a layer."""

    path: str  # what its parameters' names start with, such as "layer2.0.conv1"
    layer: Layer
    sources: tuple[Input | Node, ...]
    shape: Shape  # of one sample, in PyTorch's axis order
    parameters: Mapping[str, Parameter]  # by PyTorch's own name, such as "weight"
    span: Span


@dataclass(frozen=True)
class Checkpoint:
    """The nodes from `start` up to `stop`, whose values the backward pass recomputes."""

    start: int
    stop: int


@dataclass(frozen=True)
class Scores:
    """What the loss reads in place of probabilities: the output, with some layers left out."""

    activations: frozenset[Node]  # those left out: all `sigmoid`, or all `softmax`
    later: frozenset[Node]  # between them and the output; these only move elements

    @property
    def activation(self) -> str:
        return next(iter(self.activations)).layer.name


@dataclass(frozen=True)
class Network:
    name: str
    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]  # in source order, so each follows its sources
    output: Input | Node
    checkpoints: tuple[Checkpoint, ...]  # nested or disjoint; an outer one precedes its inner ones
    training: Training | None
    trained: frozenset[str]  # the full names of the parameters that a step updates
    # The least value of each length at which no axis of any node is empty.
    least_lengths: Mapping[str, int]
    scores: Scores | None = None  # None if the loss reads the output itself
    notes: tuple[str, ...] = ()  # what `check` and `build` tell the user

    @property
    def batch(self) -> int:
        """The most samples in a call."""
        return self.training.batch if self.training else PREDICTION_BATCH

    @property
    def outputs(self) -> dict[str, Input | Node]:
        return {OUTPUT: self.output}

    @property
    def targets(self) -> tuple[Input, ...]:
        if not self.training:
            return ()
        loss, shape = self.training.loss, self.output.shape
        return (Input(TARGET, *loss.target(shape), self.output.span, loss.classes(shape)),)

    @property
    def averaged(self) -> tuple[str, ...]:
        return ()

    @property
    def given(self) -> dict[str, tuple[int, ...]]:
        return {}

    @property
    def precision(self) -> str:
        return self.training.precision if self.training else "f32"

    @property
    def memory(self) -> int | None:
        return self.training.memory if self.training else None

    @property
    def seed(self) -> int:
        return self.training.seed if self.training else 0

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """Parameters and running statistics by full name, in source order."""
        return {
            f"{node.path}.{name}": parameter
            for node in self.nodes
            for name, parameter in node.parameters.items()
        }
