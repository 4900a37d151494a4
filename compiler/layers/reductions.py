"""Layers that reduce some axes of a sample, or all."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar

from compiler.layers.arguments import Flag, Refusal, any_integer, one_or_more, show
from compiler.layers.base import Layer, axis_within
from compiler.layers.site import Arranged, Site
from compiler.primitives import reduction
from compiler.primitives.base import Tensor
from compiler.sizes import Shape


@dataclass(frozen=True)
class Reduction(Layer):
    is_shareable = True
    reduce_to: ClassVar[Callable[[Tensor, Shape], Tensor]]
    axis: Annotated[tuple[int, ...] | None, one_or_more(any_integer)] = None
    keepdim: Flag = False

    def axes(self, source: Shape) -> list[int]:
        """Counted from the front."""
        if self.axis is None:
            return list(range(len(source)))
        axes = [axis_within(source, axis) for axis in self.axis]
        if len(set(axes)) < len(axes):
            raise Refusal(
                f"{show(self.axis)} names an axis of {show(source)} twice", argument="axis"
            )
        return axes

    def infer(self, *sources: Shape) -> Shape:
        (source,) = sources
        axes = self.axes(source)
        kept = (axis for axis in range(len(source)) if self.keepdim or axis not in axes)
        return tuple(1 if axis in axes else source[axis] for axis in kept)

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        (x,) = sources
        return x.reduced(self.axes(x.shape), type(self).reduce_to, self.keepdim)


class Sum(Reduction):
    name = "sum"
    reduce_to = reduction.sum_to


class Mean(Reduction):
    name = "mean"
    reduce_to = reduction.mean_to


class Amax(Reduction):
    name = "amax"
    reduce_to = reduction.max_to


class LogSumExp(Reduction):
    name = "logsumexp"
    reduce_to = reduction.log_sum_exp_to
