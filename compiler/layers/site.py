"""What a layer is given when it lowers itself to primitives."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from compiler.primitives.base import Tensor, TensorType
from compiler.primitives.contraction import Filter
from compiler.primitives.elementwise import add
from compiler.primitives.movement import reshape, transpose
from compiler.primitives.reduction import mean_to
from compiler.primitives.window import Window, window_taps
from compiler.sizes import Shape

if TYPE_CHECKING:
    from compiler.network import Node


@dataclass(frozen=True)
class Arranged:
    """A batch of samples whose axes are stored in any order, and moved only when a layer asks."""

    tensor: Tensor
    order: tuple[int, ...]  # which of a sample's axes lies at each place after the batch axis

    @staticmethod
    def plain(tensor: Tensor) -> Arranged:
        return Arranged(tensor, tuple(range(len(tensor.shape) - 1)))

    @property
    def shape(self) -> Shape:
        """Of one sample, in PyTorch's axis order."""
        return tuple(self.tensor.shape[self.place(axis)] for axis in range(len(self.order)))

    def place(self, axis: int) -> int:
        """The tensor's axis that holds this axis of a sample."""
        return self.order.index(axis % len(self.order)) + 1

    def in_order(self, order: Sequence[int]) -> Arranged:
        return Arranged(transpose(self.tensor, [0, *map(self.place, order)]), tuple(order))

    def row_major(self) -> Arranged:
        return self.in_order(sorted(self.order))

    def channels_last(self) -> Arranged:
        return self.in_order([*range(1, len(self.order)), 0])

    def with_last(self, axis: int) -> Arranged:
        """Move one axis to the end and leave the others as they lie."""
        return self.in_order(sorted(self.order, key=lambda own: own == axis % len(self.order)))

    def with_rank(self, rank: int) -> Arranged:
        """With axes of size 1 put in front."""
        extra, (batch, *sample) = rank - len(self.order), self.tensor.shape
        order = (*range(extra), *(axis + extra for axis in self.order))
        return Arranged(reshape(self.tensor, [batch, *[1] * extra, *sample]), order)

    def mean(self, axes: Collection[int]) -> Arranged:
        batch, *sample = self.tensor.shape
        sizes = dict(zip(self.order, sample, strict=True))
        kept = [axis for axis in self.order if axis not in axes]
        means = mean_to(self.tensor, (batch, *(sizes[a] if a in kept else 1 for a in self.order)))
        order = tuple(sorted(kept).index(axis) for axis in kept)
        return Arranged(reshape(means, [batch, *(sizes[axis] for axis in kept)]), order)

    def holding(self, tensor: Tensor) -> Arranged:
        return Arranged(tensor, self.order)


class Storage(Protocol):
    """The named tensors that outlive a call."""

    def read(self, name: str, type: TensorType, packing: Filter | None = None) -> Tensor: ...

    def write(self, name: str, value: Tensor) -> None: ...

    def constant(self, values: Sequence[float]) -> Tensor: ...

    def control(self, name: str) -> Tensor:
        """One of the scalars in `runtime.executors.base.Controls`."""

    def panel_width(self, outputs: int, depth: int) -> int: ...


@dataclass(frozen=True)
class Site:
    node: Node
    number: int  # the node's place in the network
    is_training: bool
    trained: frozenset[str]
    storage: Storage

    def full_name(self, name: str) -> str:
        return f"{self.node.path}.{name}"

    def parameter(self, name: str) -> Tensor:
        return self.storage.read(self.full_name(name), TensorType(self.node.parameters[name].shape))

    def weights(self, name: str, window: Window = (), groups: int = 1) -> tuple[Filter, Tensor]:
        """A parameter laid out for products, from PyTorch's [outputs, inputs, taps...]."""
        outputs, inputs, *_ = self.node.parameters[name].shape
        is_depthwise = inputs == 1 and outputs == groups > 1
        groups = 1 if is_depthwise else groups
        panel = self.storage.panel_width(outputs // groups, inputs * window_taps(window))
        filter = Filter(window, groups, inputs, outputs // groups, panel, is_depthwise)
        return filter, self.storage.read(self.full_name(name), TensorType(filter.shape), filter)

    def with_bias(self, x: Tensor, name: str = "bias") -> Tensor:
        return add(x, self.parameter(name)) if name in self.node.parameters else x

    def update(self, name: str, value: Tensor) -> None:
        self.storage.write(self.full_name(name), value)

    def trains(self, name: str) -> bool:
        return self.is_training and self.full_name(name) in self.trained
