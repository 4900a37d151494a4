"""Layers that shift and scale values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

from compiler.layers.arguments import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    Refusal,
    any_number,
    one_or_more,
    real,
    show,
)
from compiler.layers.base import Layer
from compiler.layers.parameters import Constant, Fold, Parameter
from compiler.layers.site import Arranged, Site
from compiler.primitives.base import Tensor
from compiler.primitives.elementwise import Fill, count_between, multiply
from compiler.primitives.movement import reshape
from compiler.primitives.normalization import (
    batch_norm,
    group_norm,
    inverse_deviation,
    layer_norm,
    moving_mean,
    moving_variance,
    rescale,
    scale_and_shift,
)
from compiler.sizes import Shape


class Norm(Layer):
    """A normalisation with a learned weight and bias along one axis."""

    channel_axis: ClassVar[int]

    def infer(self, *sources: Shape) -> Shape:
        (source,) = sources
        self.require_axes(source, "C, ..." if self.channel_axis == 0 else "..., C")
        self.fixed(source, self.channel_axis)
        return source

    def parameters(self, *sources: Shape) -> dict[str, Parameter]:
        shape = (self.fixed(sources[0], self.channel_axis),)
        return {"weight": Parameter(shape, Constant(1.0)), "bias": Parameter(shape, Constant(0.0))}


@dataclass(frozen=True)
class BatchNorm(Norm):
    name = "batch_norm"
    channel_axis = 0
    eps: Positive = 1e-5
    momentum: Fraction = 0.1

    def parameters(self, *sources: Shape) -> dict[str, Parameter]:
        learned = super().parameters(*sources)
        shape = learned["weight"].shape
        return learned | {
            "running_mean": Parameter(shape, Constant(0.0), is_statistic=True),
            "running_var": Parameter(shape, Constant(1.0), is_statistic=True),
        }

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        x = sources[0].channels_last()
        if folded := self._folded(site, x.tensor):
            return x.holding(folded)
        weight, bias, mean, variance = map(site.parameter, site.node.parameters)
        if not site.updates("running_mean"):
            scale = multiply(weight, inverse_deviation(variance, eps=self.eps))
            return x.holding(rescale(x.tensor, mean, scale, bias))
        result, own_mean, own_variance = batch_norm(x.tensor, weight, bias, self.eps)
        count = count_between(x.tensor, mean.shape)
        site.update("running_mean", moving_mean(mean, own_mean, momentum=self.momentum))
        site.update(
            "running_var", moving_variance(variance, own_variance, count, momentum=self.momentum)
        )
        return x.holding(result)

    def _folded(self, site: Site, x: Tensor) -> Tensor | None:
        """By constants, if at most its bias trains and the target has such constants."""
        weight, bias, mean, variance = site.node.parameters.values()
        if weight.is_updated or mean.is_updated:
            return None
        fold = Fold(weight.name, variance.name, self.eps)
        if not (scale := site.storage.folded(fold, weight.shape)):
            return None
        if bias.is_updated:
            return rescale(x, site.parameter("running_mean"), scale, site.parameter("bias"))
        shift = site.storage.folded(fold._replace(mean=mean.name, bias=bias.name), bias.shape)
        return shift and scale_and_shift(x, scale, shift)


@dataclass(frozen=True)
class LayerNorm(Norm):
    name = "layer_norm"
    channel_axis = -1
    eps: NonNegative = 1e-5

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        x = sources[0].with_last(-1)
        return x.holding(
            layer_norm(x.tensor, *map(site.parameter, site.node.parameters), eps=self.eps)
        )


@dataclass(frozen=True)
class RmsNorm(LayerNorm):
    name = "rms_norm"
    eps: NonNegative = 1.1920929e-7  # the spacing of float32 at 1

    def parameters(self, *sources: Shape) -> dict[str, Parameter]:
        return {"weight": super().parameters(*sources)["weight"]}


@dataclass(frozen=True)
class GroupNorm(Norm):
    name = "group_norm"
    channel_axis = 0
    groups: Count
    eps: NonNegative = 1e-5

    def infer(self, *sources: Shape) -> Shape:
        shape = super().infer(*sources)
        self.require_divisor("groups", self.fixed(shape, 0), f"channels of {show(shape)}")
        return shape

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        x = sources[0].channels_last()
        weight, bias = map(site.parameter, site.node.parameters)
        return x.holding(group_norm(x.tensor, weight, bias, self.groups, self.eps))


# Below this, the reciprocal overflows float32.
_read_divisor = real("far enough from 0 to divide by", lambda number: abs(number) >= 1e-38)


@dataclass(frozen=True)
class Normalize(Layer):
    """(x - mean) / std. Each holds one number for all, or one per entry of axis 0."""

    name = "normalize"
    mean: Annotated[tuple[float, ...], one_or_more(any_number)] = (0.0,)
    std: Annotated[tuple[float, ...], one_or_more(_read_divisor)] = (1.0,)

    def infer(self, *sources: Shape) -> Shape:
        (source,) = sources
        for argument, values in (("mean", self.mean), ("std", self.std)):
            if len(values) > 1 and source[:1] != (len(values),):
                raise Refusal(
                    f"`{argument}` has {len(values)} numbers, but the input is {show(source)}",
                    argument=argument,
                    help="give one number, or one for each entry of axis 0",
                )
        return source

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        (x,) = sources

        def along_first_axis(values: Sequence[float]) -> Tensor:
            if len(values) == 1:
                return x.tensor.beside(Fill((), values[0]))
            later_axes = len(x.order) - x.place(0)
            return reshape(site.storage.constant(values), [len(values), *[1] * later_axes])

        scale = along_first_axis([1 / deviation for deviation in self.std])
        return x.holding(
            rescale(x.tensor, along_first_axis(self.mean), scale, along_first_axis([0]))
        )
