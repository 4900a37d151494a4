"""The layer graph: a spec with every block expanded and every shape known."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeAlias

from compiler.diagnostics import Span
from compiler.layers.arguments import Value
from compiler.layers.base import Layer
from compiler.layers.embedding import PositionEmbedding
from compiler.layers.parameters import Parameter
from compiler.layers.products import Product
from compiler.layers.sound import LogMel
from compiler.layers.values import Param
from compiler.sizes import Length, Shape, Varying, lengths_in
from compiler.training.losses import Term
from compiler.training.sections import Data, Pretrained
from compiler.training.settings import Settings, Training
from runtime.executors.base import RUN_LENGTH
from runtime.executors.words import Storage

Dtype: TypeAlias = Literal["float32", "int32"]


@dataclass(eq=False)
class Input:
    """An input or a target. The elaborator fills in the later fields as it meets the readers."""

    name: str
    dtype: Dtype
    shape: Shape  # of one sample
    span: Span
    # The fewest rows or classes that some columns choose from, or under None that all do.
    limits: dict[range | None, int] = field(default_factory=dict)
    ignore_index: int | None = None  # allowed besides
    is_probability: bool = False

    is_batched = True

    @property
    def index_limit(self) -> int | None:
        """Any element may hold the indices below this."""
        return min(self.limits.values(), default=None)


@dataclass(frozen=True, eq=False)
class Node:
    """One application of a layer."""

    path: str  # such as "layer2.0.conv1"
    layer: Layer
    sources: tuple[Source, ...]
    shape: Shape  # of one sample, in PyTorch's axis order
    parameters: Mapping[str, Parameter]  # by PyTorch's own name, such as "weight"
    span: Span
    dtype: Dtype = "float32"
    is_batched: bool = True  # otherwise it is the same for all samples, and computed once
    # A formula has a node for each operation, and the last gives its result.
    role: Literal["layer", "formula", "operand"] = "layer"

    @property
    def title(self) -> str:
        return self.layer.name if self.role == "layer" else "formula"

    @property
    def uses_batch_statistics(self) -> bool:
        """In training."""
        return any(one.is_statistic and one.is_updated for one in self.parameters.values())

    @property
    def matrices(self) -> list[Parameter]:
        """The parameters that it multiplies by, or looks rows up in."""
        if isinstance(self.layer, Product):
            nodes = (one for one in self.sources if isinstance(one, Node) and len(one.shape) == 2)
            return [one.parameters[""] for one in nodes if isinstance(one.layer, Param)]
        if isinstance(self.layer, Param | PositionEmbedding):
            return []
        return [one for one in self.parameters.values() if len(one.shape) > 1]


Source: TypeAlias = Input | Node


@dataclass(frozen=True)
class Checkpoint:
    """The nodes from `start` up to `stop`, whose values the backward pass recomputes."""

    start: int
    stop: int


@dataclass(frozen=True)
class Objective:
    """Training minimises the mean of `value`, over its elements and samples."""

    nodes: tuple[Node, ...]  # those that the `loss` setting adds to the model's
    value: Source
    # For each loss call: the value that it scores, and the activation that it reads past, if any.
    terms: Mapping[Node, tuple[Source, str | None]]

    @property
    def positions(self) -> Shape:
        """The varying sizes that all of its means are over. There are none if they differ."""
        shapes = [node.sources[1].shape for node in self.terms if not node.shape]
        if self.value.shape or not shapes:
            shapes.append(self.value.shape)
        varying = {
            tuple(sorted((size for size in shape if isinstance(size, Varying)), key=str))
            for shape in shapes
        }
        return varying.pop() if len(varying) == 1 else ()


@dataclass(frozen=True)
class Network:
    name: str
    inputs: tuple[Input, ...]
    targets: tuple[Input, ...]  # the implicit one too
    nodes: tuple[Node, ...]  # in source order, so each follows its sources
    outputs: Mapping[str, Source]
    checkpoints: tuple[Checkpoint, ...]  # nested or disjoint; an outer one precedes its inner ones
    settings: Settings
    objective: Objective | None
    # The least value of each length at which no axis of any node is empty.
    least_lengths: Mapping[str, int]
    notes: tuple[str, ...] = ()  # what `check` and `build` tell the user
    constants: Mapping[str, Value | None] = field(default_factory=dict)
    pretrained: Pretrained | None = None
    data: Data = field(default_factory=Data)
    # The frozen matrices that lose nothing in bfloat16. A build finds them among its weights.
    exact_in_bfloat16: frozenset[str] = frozenset()
    # The inputs that those weights have a scale for, if it is the compiled code that applies it.
    scaled_inputs: frozenset[str] = frozenset()

    @property
    def training(self) -> Training | None:
        return self.settings if isinstance(self.settings, Training) else None

    @property
    def batch(self) -> int:
        """The most samples in a call."""
        return self.settings.batch

    @property
    def samples(self) -> Length:
        """How many a call has."""
        return Length("batch", self.batch)

    @cached_property
    def per_sample_lengths(self) -> tuple[Length, ...]:
        sizes = (size for fed in self.inputs + self.targets for size in fed.shape)
        lengths = dict.fromkeys(length for size in sizes for length in lengths_in(size))
        return tuple(length for length in lengths if length.is_per_sample)

    @property
    def byte_images(self) -> tuple[Input, ...]:
        """The inputs that C takes as bytes."""
        images = (one for one in self.inputs if one.dtype == "float32" and len(one.shape) == 3)
        fixed = (one for one in images if all(isinstance(size, int) for size in one.shape))
        return tuple(fixed) if self.settings.pixels else ()

    @property
    def int16_sounds(self) -> tuple[Input, ...]:
        """The inputs that C takes as a microphone gives them."""
        floats = [one for one in self.inputs if one.dtype == "float32"]
        if self.settings.sounds != "int16":
            return ()
        if self.data.sample_rate and len(self.inputs) == 1:
            return tuple(floats)
        signals = [node.sources[0] for node in self.nodes if isinstance(node.layer, LogMel)]
        heard, lengths = ancestors(signals, self.nodes), [one.shape[-1:] for one in signals]
        return tuple(one for one in floats if one in heard and one.shape[-1:] in lengths)

    @property
    def precision(self) -> str:
        return self.settings.precision

    @property
    def memory(self) -> int | None:
        return self.settings.memory

    @property
    def seed(self) -> int:
        return self.settings.seed

    @property
    def output(self) -> Source:
        """The first."""
        return next(iter(self.outputs.values()))

    @cached_property
    def all_nodes(self) -> tuple[Node, ...]:
        return self.nodes + (self.objective.nodes if self.objective else ())

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """Parameters and running statistics by full name, in source order."""
        return {one.name: one for node in self.nodes for one in node.parameters.values()}

    @cached_property
    def held(self) -> dict[str, Parameter]:
        """As memory holds them: one that trains only some channels is two."""
        return {part.name: part for one in self.parameters.values() for part in one.parts}

    @cached_property
    def trained(self) -> frozenset[str]:
        return frozenset(name for name, one in self.parameters.items() if one.is_trained)

    @cached_property
    def frozen_matrices(self) -> list[str]:
        """What the setting `frozen` applies to. Never an adapter, trained or not."""
        matrices = (one for node in self.all_nodes for one in node.matrices if not one.is_adapter)
        parts = (part for one in matrices for part in one.parts)
        return list(dict.fromkeys(part.name for part in parts if not part.is_trained))

    @cached_property
    def storage(self) -> dict[str, Storage]:
        """Of the held parameters that are not float32."""
        if asked := self.settings.frozen:
            return {} if asked == "f32" else dict.fromkeys(self.frozen_matrices, asked)
        return {name: "bf16" for name in self.frozen_matrices if name in self.exact_in_bfloat16}

    @property
    def averaged(self) -> tuple[str, ...]:
        """The parameters whose moving average is what evaluation uses."""
        has_average = self.training and self.training.ema is not None
        return tuple(filter(self.trained.__contains__, self.parameters)) if has_average else ()

    @property
    def given(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors that the runtime writes."""
        shapes: dict[str | None, tuple[int, ...]] = {}
        if self.training and self.training.schedule and self.training.schedule.needs_run_length:
            shapes[RUN_LENGTH] = ()
        for node in self.objective.terms if self.objective else ():
            assert isinstance(node.layer, Term)
            classes = node.layer.loss.classes(node.sources[0].shape) or 0
            shapes |= {node.layer.class_weights: (classes,), node.layer.divisor: ()}
        return {name: shape for name, shape in shapes.items() if name}


def ancestors(
    results: Iterable[Source],
    nodes: Sequence[Node],
    follows: Callable[[Node, int], bool] = lambda node, source: True,
) -> set[Source]:
    """The results, and all that they depend on by way of the sources that `follows` accepts."""
    found = set(results)
    for node in reversed(nodes):
        if node in found:
            found.update(one for number, one in enumerate(node.sources) if follows(node, number))
    return found
