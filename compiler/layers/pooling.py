"""Layers that shrink or enlarge the spatial axes and have no parameters."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from compiler.layers.arguments import Count, Refusal, show
from compiler.layers.base import Layer
from compiler.layers.site import Arranged, Site
from compiler.layers.window import PerAxis, Window, padded, read_margins
from compiler.primitives import pooling
from compiler.primitives.elementwise import broadcast_to
from compiler.primitives.movement import reshape
from compiler.primitives.window import Slide
from compiler.sizes import Shape


@dataclass(frozen=True)
class Pool(Window):
    primitive: ClassVar[type[pooling.MaxPool | pooling.AveragePool]]
    kernel: PerAxis
    stride: PerAxis = ()  # the kernel, unless given
    padding: Annotated[tuple[int, ...], read_margins] = (0,)

    def __post_init__(self) -> None:
        object.__setattr__(self, "stride", self.stride or self.kernel)
        super().__post_init__()
        if any(2 * margin > size for margin, size in zip(self.padding, self.kernel, strict=True)):
            raise Refusal(
                f"padding {show(self.padding)} is more than half of kernel {show(self.kernel)}",
                argument="padding",
            )

    def infer(self, *sources: Shape) -> Shape:
        (source,) = sources
        self.spatial_axes(source)
        sizes = (
            self.positions(source, i, self.kernel[i], self.stride[i], 2 * self.padding[i])
            for i in range(self.rank)
        )
        return (self.fixed(source, 0), *sizes)

    def working_shapes(self, *sources: Shape) -> tuple[Shape, ...]:
        return (padded(sources[0], (2 * margin for margin in self.padding)),)

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        x = sources[0].channels_last()
        window = tuple(map(Slide, self.kernel, self.stride, self.padding, self.padding))
        return x.holding(self.primitive(window)(x.tensor))


class MaxPool(Pool):
    """Of equal values the first wins. Padding never does."""

    primitive = pooling.MaxPool


class AvgPool(Pool):
    """Padding counts as zeros in the average."""

    primitive = pooling.AveragePool


class MaxPool1d(MaxPool):
    name = "max_pool1d"
    rank = 1


class MaxPool2d(MaxPool):
    name = "max_pool2d"
    rank = 2


class AvgPool1d(AvgPool):
    name = "avg_pool1d"
    rank = 1


class AvgPool2d(AvgPool):
    name = "avg_pool2d"
    rank = 2


class GlobalAvgPool(Layer):
    name = "global_avg_pool"

    def infer(self, *sources: Shape) -> Shape:
        (source,) = sources
        self.require_axes(source, "C, T, ...")
        return (self.fixed(source, 0),)

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        (x,) = sources
        return x.reduced(range(1, len(x.order)))


@dataclass(frozen=True)
class Upsample(Layer):
    name = "upsample"
    scale: Count

    def infer(self, *sources: Shape) -> Shape:
        (source,) = sources
        self.require_axes(source, "C, T, ...")
        return (self.fixed(source, 0), *(size * self.scale for size in source[1:]))

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        x = sources[0].channels_last()
        batch, *spatial, channels = x.tensor.shape

        def with_copies(copies: int) -> Shape:
            return (batch, *(own for size in spatial for own in (size, copies)), channels)

        copied = broadcast_to(reshape(x.tensor, with_copies(1)), with_copies(self.scale))
        return x.holding(reshape(copied, [batch, *site.node.shape[1:], channels]))
