"""Convolutions: plain, grouped, dilated and transposed."""

from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Annotated, ClassVar, Literal

from compiler import limits
from compiler.layers.arguments import Count, Flag, Refusal, Value, expected, show
from compiler.layers.base import weight_and_bias
from compiler.layers.parameters import Channels, Parameter
from compiler.layers.site import Arranged, Site, side_by_side, with_own_channels
from compiler.layers.window import PerAxis, Window, padded, read_margins
from compiler.primitives.contraction import Convolve, ConvolveTransposed, Filter
from compiler.primitives.elementwise import add
from compiler.primitives.window import Slide
from compiler.sizes import Shape, Size, largest

Padding = tuple[int, ...] | Literal["same"]


def _read_padding(value: Value) -> Padding:
    if value == "same":
        return "same"
    if isinstance(value, str):
        raise expected('an integer, a list of integers or "same"', value)
    return read_margins(value)


@dataclass(frozen=True)
class Convolution(Window):
    out: Count
    kernel: PerAxis
    stride: PerAxis = (1,)
    padding: Annotated[Padding, _read_padding] = (0,)
    dilation: PerAxis = (1,)
    groups: Count = 1
    bias: Flag = True

    _input_axis: ClassVar[int] = 1  # of the weight

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_divisor("groups", self.out, "output channels")
        if max(self.stride) > limits.STRIDE:
            message = f"`stride` is more than the limit of {limits.STRIDE:,}"
            raise Refusal(message, argument="stride")
        if self.padding == "same" and max(self.stride) > 1:
            help = f"give the padding as numbers: {show(tuple(r // 2 for r in self.reach))}"
            raise Refusal('padding="same" needs a stride of 1', argument="padding", help=help)

    @property
    def reach(self) -> tuple[int, ...]:
        """How many input elements the dilated kernel spans on each axis."""
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    def margins(self) -> tuple[tuple[int, int], ...]:
        """The padding before and after each axis. "same" puts an odd one's extra after."""
        if self.padding == "same":
            return tuple(((reach - 1) // 2, reach // 2) for reach in self.reach)
        return tuple((margin, margin) for margin in self.padding)

    def infer(self, *sources: Shape) -> Shape:
        (source,) = sources
        self.spatial_axes(source)
        self.require_divisor("groups", self.fixed(source, 0), f"channels of {show(source)}")
        return (self.out, *(self._output_size(source, axis) for axis in range(self.rank)))

    def working_shapes(self, *sources: Shape) -> tuple[Shape, ...]:
        return (padded(self._slid_over(sources[0]), map(sum, self.margins)),)

    def _slid_over(self, source: Shape) -> Shape:
        return source

    def _output_size(self, source: Shape, axis: int) -> Size:
        padding = sum(self.margins[axis])
        return self.positions(source, axis, self.reach[axis], self.stride[axis], padding)

    def _weight_channels(self, channels: int) -> tuple[int, int]:
        return self.out, channels // self.groups

    def parameters(self, *sources: Shape) -> dict[str, Parameter]:
        weight = (*self._weight_channels(self.fixed(sources[0], 0)), *self.kernel)
        by_groups = Channels(0, weight[0] // self.groups)
        inputs = by_groups if self.groups > 1 else Channels(self._input_axis)
        return weight_and_bias(weight, prod(weight[1:]), self.out if self.bias else None, inputs)

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        x = sources[0].channels_last()
        axes = zip(self.kernel, self.stride, self.margins, self.dilation, strict=True)
        window = tuple(Slide(taps, stride, *margin, gap) for taps, stride, margin, gap in axes)
        weight, rows = site.node.parameters["weight"], (x.tensor.shape[0], *site.node.shape[1:])
        products = []
        for channels, part in with_own_channels(x.tensor, weight):
            groups = max(self.groups * part.shape[0] // weight.shape[0], 1)
            filter, weights = site.weights(part, window, groups)
            products.append(self._product(filter, rows)(channels, weights))
        result = side_by_side(products) if self.groups > 1 else reduce(add, products)
        return x.holding(site.with_bias(result))

    def _product(self, filter: Filter, rows: Shape) -> Convolve | ConvolveTransposed:
        return Convolve(filter)


class Conv1d(Convolution):
    name = "conv1d"
    rank = 1


class Conv2d(Convolution):
    name = "conv2d"
    rank = 2


class ConvTranspose2d(Convolution):
    name = "conv_transpose2d"
    rank = 2
    _input_axis = 0

    def __post_init__(self) -> None:
        if self.padding == "same":
            help = "give the padding as numbers"
            raise Refusal(f'`{self.name}` has no padding="same"', argument="padding", help=help)
        super().__post_init__()

    def _slid_over(self, source: Shape) -> Shape:
        return self.infer(source)

    def _output_size(self, source: Shape, axis: int) -> Size:
        spread = (source[axis + 1] - 1) * self.stride[axis] + self.reach[axis]
        size = spread - sum(self.margins[axis])
        if largest(size) < 1:
            message = f"the padding crops all {largest(spread)} outputs on axis {axis + 1}"
            raise Refusal(message, argument="padding")
        return size

    def _weight_channels(self, channels: int) -> tuple[int, int]:
        return channels, self.out // self.groups

    def _product(self, filter: Filter, rows: Shape) -> ConvolveTransposed:
        return ConvolveTransposed(filter, rows)
