"""Every product with weights as one shape of problem: images of lines of pixels of channels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from compiler.kernels.frame import Frame
from compiler.kernels.samples import Sample
from compiler.optimise.graph import Op, Value
from compiler.primitives.contraction import Convolve, ConvolveTransposed, Filter, ProductSum
from compiler.primitives.window import Slide
from compiler.sizes import Shape, is_ragged
from compiler.tir.builder import Index, let


@dataclass(frozen=True)
class Images:
    """A tensor's rows as three axes, each the product of some of its own."""

    value: Value
    count: Shape
    height: Shape
    width: Shape

    @staticmethod
    def of(value: Value, filter: Filter) -> Images:
        rows = value.shape[:-1]
        if all(slide == Slide() for slide in filter.window):
            return Images(value, (), rows, ())
        return Images(value, rows[:1], rows[1:2], rows[2:])

    @property
    def is_ragged(self) -> bool:
        """Whether the images differ in size."""
        return bool(self.count) and is_ragged(*self.height, *self.width)

    def image(self, frame: Frame, number: Index) -> Image:
        if not self.count:
            return Image(0, frame.count(self.height), 1)
        own = Sample(frame, number)
        return Image(
            own.start(self.value.shape[:-1]), own.count(self.height), own.count(self.width)
        )


class Image(NamedTuple):
    first_row: Index
    height: Index
    width: Index

    def row(self, line: Index) -> Index:
        """Of that line's first pixel."""
        return let(self.first_row + line * self.width, "row")


def slides(filter: Filter) -> tuple[Slide, Slide]:
    """Down the lines, and along each."""
    down, along, *_ = (*filter.window, Slide(), Slide())
    return down, along


class Direction(NamedTuple):
    """The channels of a convolution, or of its transpose, which swaps inputs and outputs."""

    groups: int
    inputs: int  # that each output sums over
    outputs: int  # in each group

    @staticmethod
    def of(filter: Filter, transposed: bool) -> Direction:
        if transposed and filter.spanned:
            return Direction(1, filter.outputs // filter.spanned, filter.input_channels)
        if transposed:
            return Direction(filter.groups, filter.outputs, filter.inputs)
        return Direction(filter.groups, filter.inputs, filter.outputs)


class Factors(NamedTuple):
    """Of one product with weights."""

    source: Value
    weights: Value
    filter: Filter
    is_transposed: bool

    @staticmethod
    def of(op: Op) -> list[Factors]:
        """Of each product that the op adds up, the deepest first."""
        own = op.primitive
        products = (own.deep, own.shallow) if isinstance(own, ProductSum) else (own,)
        found = []
        for product, source, weights in zip(
            products, op.operands[::2], op.operands[1::2], strict=True
        ):
            assert isinstance(product, Convolve | ConvolveTransposed)
            is_transposed = isinstance(product, ConvolveTransposed)
            found.append(Factors(source, weights, product.filter, is_transposed))
        return found
