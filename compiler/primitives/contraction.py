"""Products with weights. A dense layer is the convolution whose window has no axes.

Activations are [batch, spatial axes..., channels].
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from compiler.primitives.base import Partials, Primitive, Tensor, TensorType
from compiler.primitives.window import Window, phase_steps, window_outputs, window_taps
from compiler.sizes import Shape
from runtime.executors.words import Storage, Words


@dataclass(frozen=True)
class Filter:
    """The weights of a convolution, stored as [group and panel, tap and input, output in panel].

    A panel is as many outputs as a register tile is wide, so a tile reads its weights in order.
    A group's last panel is filled up with zeros. Groups that are narrower than a vector, as a
    depthwise filter's are, are `spanned`: stored as one, in which each output still reads only its
    own group's inputs. In a narrower storage, `Words` take the place of the taps and inputs.
    """

    window: Window
    groups: int
    inputs: int  # in each group
    outputs: int
    panel: int
    spanned: int = 0  # how many groups are stored as one, if any
    storage: Storage = "f32"

    @property
    def depthwise(self) -> bool:
        return self.inputs == 1 and self.spanned == self.outputs

    @property
    def is_spread(self) -> bool:
        """Whether outputs read channels other than their own, in groups that are spanned."""
        return bool(self.spanned) and not self.depthwise

    @property
    def taps(self) -> int:
        return window_taps(self.window)

    @property
    def panels(self) -> int:
        """In each group."""
        return -(-self.outputs // self.panel)

    @property
    def shape(self) -> tuple[int, int, int]:
        """In float32."""
        return self.groups * self.panels, self.depth, self.panel

    @property
    def depth(self) -> int:
        """The terms of each output's sum."""
        return self.taps * self.inputs

    @property
    def words(self) -> Words:
        return Words(self.storage)

    @property
    def type(self) -> TensorType:
        """As it is stored."""
        shape = self.groups * self.panels, self.words.count(self.depth), self.panel
        return TensorType(shape, "float32" if self.storage == "f32" else "int32")

    @property
    def input_channels(self) -> int:
        return (self.spanned or self.groups) * self.inputs

    @property
    def output_channels(self) -> int:
        return self.groups * self.outputs

    def flops(self, outputs: TensorType) -> int:
        return 2 * outputs.elements * self.taps * self.inputs

    def __str__(self) -> str:
        groups = f"{self.spanned} spanned" if self.spanned else self.groups
        grouping = "depthwise" if self.depthwise else f"{groups} x {self.inputs} ->"
        window = "".join(f", {slide}" for slide in self.window)
        storage = "" if self.storage == "f32" else f", {self.storage}"
        return f"{grouping} {self.outputs}, panel={self.panel}{window}{storage}"


@dataclass(frozen=True)
class Convolve(Primitive):
    """x [batch, *inputs, input channels] and weights `filter.type` give y.

    y is [batch, *outputs, output channels], with an input and an output axis for each window axis.
    """

    filter: Filter

    fused_operands: ClassVar[int] = 1
    takes_epilogue: ClassVar[bool] = True

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        rows, window = operands[0].shape[:-1], self.filter.window
        rows = (rows[0], *window_outputs(window, rows[1:])) if window else rows
        return (TensorType((*rows, self.filter.output_channels)),)

    def gradient(self, adjoint: Tensor, results: Sequence[Tensor], *operands: Tensor) -> Partials:
        x, weights = operands
        # In this order the weights' last reader runs first, so their update can ride on the second.
        return (
            ConvolveTransposed(self.filter, x.shape[:-1])(adjoint, weights),
            WeightGradient(self.filter)(x, adjoint),
        )

    def flops(self, *operands: TensorType) -> int:
        return self.filter.flops(self.infer(*operands)[0])


@dataclass(frozen=True)
class ConvolveTransposed(Primitive):
    """The transpose of `Convolve` as a linear map of x.

    y [batch, *outputs, output channels] and weights `filter.type` give [*rows, input channels].
    """

    filter: Filter
    rows: Shape  # of the result, which a stride leaves open

    fused_operands: ClassVar[int] = 1
    takes_epilogue: ClassVar[bool] = True

    @property
    def steps(self) -> Shape:
        """As many of the result's rows as one phase of the strides has, at most."""
        leading = len(self.rows) - len(self.filter.window)
        return self.rows[:leading] + phase_steps(self.filter.window, self.rows[leading:])

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType((*self.rows, self.filter.input_channels)),)

    def gradient(self, adjoint: Tensor, results: Sequence[Tensor], *operands: Tensor) -> Partials:
        y, weights = operands
        return Convolve(self.filter)(adjoint, weights), WeightGradient(self.filter)(adjoint, y)

    def flops(self, *operands: TensorType) -> int:
        return self.filter.flops(operands[0])


@dataclass(frozen=True)
class WeightGradient(Primitive):
    """The transpose of `Convolve` as a linear map of the weights.

    x [batch, *inputs, input channels] and y [batch, *outputs, output channels] give `filter.shape`.
    """

    filter: Filter

    fused_operands: ClassVar[int] = 2
    takes_epilogue: ClassVar[bool] = True

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(self.filter.shape),)

    def flops(self, *operands: TensorType) -> int:
        return self.filter.flops(operands[1])


@dataclass(frozen=True)
class DepthwiseBack(Primitive):
    """(y, x, weights) to what `ConvolveTransposed` and `WeightGradient` give, in that order."""

    filter: Filter

    fused_operands: ClassVar[int] = 2
    takes_epilogue: ClassVar[bool] = True
    operands_read_once: ClassVar[tuple[int, ...]] = (0,)

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return operands[1], TensorType(self.filter.shape)

    def flops(self, *operands: TensorType) -> int:
        return 2 * self.filter.flops(operands[0])


@dataclass(frozen=True)
class ProductSum(Primitive):
    """Two products with no window, added. The operands are those of `deep`, then of `shallow`."""

    deep: Convolve | ConvolveTransposed
    shallow: Convolve | ConvolveTransposed

    fused_operands: ClassVar[int] = 1
    takes_epilogue: ClassVar[bool] = True

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return self.deep.infer(*operands[:2])

    def flops(self, *operands: TensorType) -> int:
        return self.deep.flops(*operands[:2]) + self.shallow.flops(*operands[2:])

    def attributes(self) -> dict[str, object]:
        return {name: f"{one.name}({one.filter})" for name, one in vars(self).items()}
