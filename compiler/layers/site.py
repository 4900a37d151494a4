"""What a layer is given when it lowers itself to primitives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Protocol

from compiler.layers.parameters import Fold, Parameter
from compiler.primitives.base import Leaf, Tensor
from compiler.primitives.contraction import Convolve, ConvolveTransposed, Filter
from compiler.primitives.elementwise import add, broadcast_to
from compiler.primitives.movement import concatenate, crop, reshape, transpose
from compiler.primitives.panels import Panels, pack
from compiler.primitives.reduction import mean_to
from compiler.primitives.window import Window
from compiler.sizes import Shape, Size, largest
from runtime.executors.base import FIRST_SAMPLE


@dataclass(frozen=True)
class Arranged:
    """A batch of samples whose axes are stored in any order, and moved only when a layer asks.

    A value that is the same for all samples has a batch axis of 1.
    """

    tensor: Tensor
    order: tuple[int, ...]  # which of a sample's axes lies at each place after the batch axis
    parameter: Parameter | None = None  # the one that the tensor is, if any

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

    def for_each(self, batch: Size) -> Arranged:
        return self.holding(broadcast_to(self.tensor, (batch, *self.tensor.shape[1:])))

    def reduced(
        self,
        axes: Collection[int],
        reduce_to: Callable[[Tensor, Shape], Tensor] = mean_to,
        keeps_axes: bool = False,
    ) -> Arranged:
        batch, *sample = self.tensor.shape
        sizes = dict(zip(self.order, sample, strict=True))
        result = reduce_to(
            self.tensor, (batch, *(1 if a in axes else sizes[a] for a in self.order))
        )
        if keeps_axes:
            return self.holding(result)
        kept = [axis for axis in self.order if axis not in axes]
        order = tuple(sorted(kept).index(axis) for axis in kept)
        return Arranged(reshape(result, [batch, *(sizes[axis] for axis in kept)]), order)

    def holding(self, tensor: Tensor) -> Arranged:
        return Arranged(tensor, self.order)


def lined_up(sources: Sequence[Arranged]) -> list[Arranged]:
    """At one rank, and in the order that the most data already lies in."""
    rank = max(len(source.order) for source in sources)
    widened = [source.with_rank(rank) for source in sources]
    sizes: Counter[tuple[int, ...]] = Counter()
    for source in widened:
        sizes[source.order] += source.tensor.type.elements
    return [source.in_order(sizes.most_common(1)[0][0]) for source in widened]


def with_own_channels(x: Tensor, weight: Parameter) -> list[tuple[Tensor, Parameter]]:
    """Each of a weight's parts, after the columns of x that it reads.

    So the backward pass keeps only those of the trained part.
    """
    if not (split := weight.split):
        return [(x, weight)]
    axis, columns = len(x.shape) - 1, largest(x.type.columns)
    edge = columns * split.trained // weight.shape[split.axis]
    inputs = crop(x, axis, 0, edge), crop(x, axis, edge, columns - edge)
    return list(zip(inputs, weight.parts, strict=True))


def terms_of(
    x: Tensor, matrix: Parameter, is_transposed: bool
) -> list[tuple[Tensor, Parameter, bool]]:
    """The arguments of the calls of `Site.multiply` that add up to this one."""
    is_along_outputs = matrix.split and matrix.split.axis == int(is_transposed)
    pairs = [(x, matrix)] if is_along_outputs else with_own_channels(x, matrix)
    return [(*pair, is_transposed) for pair in pairs]


def side_by_side(pieces: Sequence[Tensor]) -> Tensor:
    return concatenate(pieces, len(pieces[0].shape) - 1) if pieces[1:] else pieces[0]


class Storage(Protocol):
    """The named tensors that outlive a call."""

    def stored(
        self, parameter: Parameter, wanted: Panels | None = None
    ) -> tuple[Tensor, Panels | None]:
        """As it lies in memory, which is as the first product with it wants it.

        One that is split comes as a copy, in PyTorch's layout.
        """

    def plain(self, parameter: Parameter) -> Tensor:
        """In PyTorch's layout."""

    def update(self, statistic: Parameter, value: Tensor) -> None: ...

    def constant(self, values: Sequence[float]) -> Tensor: ...

    def folded(self, fold: Fold, shape: Shape) -> Tensor | None:
        """None where a user can still set frozen parameters."""

    def leaf(self, leaf: Leaf) -> Tensor: ...

    def given(self, name: str, shape: Shape) -> Tensor:
        """One that the runtime writes."""

    def control(self, name: str) -> Tensor:
        """One of the scalars in `runtime.executors.base.Controls`."""

    def laid_out(self, filter: Filter) -> Filter:
        """As the target's products want it."""


class Applied(Protocol):
    """The layer's node."""

    @property
    def shape(self) -> Shape: ...

    @property
    def parameters(self) -> Mapping[str, Parameter]: ...


@dataclass(frozen=True)
class Site:
    node: Applied
    number: int  # the node's place in the network
    batch: Size
    is_training: bool
    storage: Storage

    @property
    def random_keys(self) -> tuple[Tensor, ...]:
        control, layer = self.storage.control, self.storage.constant([self.number])
        return control("seed"), control("batches"), layer, self.storage.given(FIRST_SAMPLE, ())

    def parameter(self, name: str) -> Tensor:
        return self.storage.plain(self.node.parameters[name])

    def filter(self, outputs: int, inputs: int, window: Window = (), groups: int = 1) -> Filter:
        width = outputs // groups
        return self.storage.laid_out(Filter(window, groups, inputs, width, panel=width))

    def weights(
        self, parameter: Parameter, window: Window = (), groups: int = 1
    ) -> tuple[Filter, Tensor]:
        """A parameter laid out for products, from PyTorch's [outputs, inputs, taps...]."""
        filter = self.filter(parameter.shape[0], parameter.shape[1], window, groups)
        weights, panels = self.storage.stored(parameter, Panels(filter))
        if panels and panels == Panels(replace(filter, storage=panels.filter.storage)):
            return panels.filter, weights
        return filter, pack(self.storage.plain(parameter), Panels(filter))

    def multiply(self, x: Tensor, matrix: Parameter, is_transposed: bool = False) -> Tensor:
        """x [..., I] by a parameter [O, I], or [I, O] if it is transposed, to [..., O]."""
        if len(terms := terms_of(x, matrix, is_transposed)) > 1:
            return reduce(add, (self.multiply(*term) for term in terms))
        if matrix.split:  # for another layer, whose inputs are this one's outputs
            return side_by_side([self.multiply(x, part, is_transposed) for part in matrix.parts])
        outputs, inputs = matrix.shape[::-1] if is_transposed else matrix.shape
        weights, panels = self.storage.stored(
            matrix, Panels(self.filter(outputs, inputs), is_transposed)
        )
        assert panels
        if panels.is_transposed == is_transposed:
            return Convolve(panels.filter)(x, weights)
        return ConvolveTransposed(panels.filter, x.shape[:-1])(x, weights)

    def with_bias(self, x: Tensor, name: str = "bias") -> Tensor:
        return add(x, self.parameter(name)) if name in self.node.parameters else x

    def updates(self, statistic: str) -> bool:
        return self.is_training and self.node.parameters[statistic].is_updated

    def update(self, statistic: str, value: Tensor) -> None:
        self.storage.update(self.node.parameters[statistic], value)
