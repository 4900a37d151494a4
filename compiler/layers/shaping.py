"""Layers that rearrange axes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Annotated

from compiler.layers.arguments import Refusal, Value, any_integer, expected, list_of, show
from compiler.layers.base import Layer
from compiler.layers.site import Arranged, Site
from compiler.primitives.movement import Slice, reshape
from compiler.sizes import Shape, Size, Varying, most_elements


class Rearrangement(Layer):
    only_rearranges = True
    is_shareable = True

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        """Keep the elements in PyTorch's order, under the new shape."""
        x = sources[0].row_major().tensor
        return Arranged.plain(reshape(x, [x.shape[0], *site.node.shape]))

    def _merged(self, sizes: Sequence[Size], source: Shape) -> Size:
        """The size of one axis that holds all of these."""
        varying = [size for size in sizes if isinstance(size, Varying)]
        if len(varying) > 1:
            raise Refusal(f"`{self.name}` cannot merge or split two varying axes of {show(source)}")
        fixed = prod(size for size in sizes if isinstance(size, int))
        return varying[0] * fixed if varying else fixed


class Flatten(Rearrangement):
    name = "flatten"

    def infer(self, *sources: Shape) -> Shape:
        (source,) = sources
        return (self._merged(source, source),)


def _read_size(value: Value) -> Size:
    size = value if isinstance(value, Varying) else any_integer(value)
    if isinstance(size, int) and size < 1 and size != -1:
        raise expected("made of sizes of at least 1, or -1", size)
    return size


@dataclass(frozen=True)
class Reshape(Rearrangement):
    name = "reshape"
    shape: Annotated[Shape, list_of(_read_size)]  # -1 stands for what is left

    def __post_init__(self) -> None:
        if self.shape.count(-1) > 1:
            raise Refusal("only one size in `shape` can be -1", argument="shape")

    def infer(self, *sources: Shape) -> Shape:
        (source,) = sources
        had, given = Counter(source), Counter(size for size in self.shape if size != -1)
        # Axes on both sides cancel, so any number of varying ones may pass through.
        total = self._merged(list((had - given).elements()), source)
        taken = self._merged(list((given - had).elements()), source)
        rest = _exact_quotient(total, taken)
        if rest is None or (-1 not in self.shape and rest != 1):
            varies = isinstance(total, Varying)
            raise Refusal(
                f"cannot reshape {show(source)} to {show(self.shape)}",
                argument="shape",
                help="write the varying axis as -1, or with `dim`"
                if varies
                else f"the sizes must multiply to {most_elements(source)}",
            )
        return tuple(rest if size == -1 else size for size in self.shape)


def _exact_quotient(total: Size, part: Size) -> Size | None:
    """What `part` must be multiplied by to give `total` at every length, if anything."""
    if isinstance(part, int):
        quotient = total // part
        return quotient if quotient * part == total else None
    factor = most_elements([total]) // max(most_elements([part]), 1)
    return factor if part * factor == total else None


@dataclass(frozen=True)
class Transpose(Rearrangement):
    """Axis i of the result is axis `axes[i]` of the input. None of `axes` is negative."""

    name = "transpose"
    axes: Annotated[tuple[int, ...], list_of(any_integer)]

    def __post_init__(self) -> None:
        rank = len(self.axes)
        axes = tuple(axis + rank if axis < 0 else axis for axis in self.axes)
        if sorted(axes) != list(range(rank)):
            raise Refusal(
                f"`axes` must list every axis once, not {show(self.axes)}",
                argument="axes",
                help="axes count from 0 within one sample: [1, 0] swaps two",
            )
        object.__setattr__(self, "axes", axes)

    def infer(self, *sources: Shape) -> Shape:
        (source,) = sources
        if len(source) != len(self.axes):
            message = f"`axes` must list all {len(source)} axes of the input {show(source)}"
            raise Refusal(message, argument="axes")
        return tuple(source[axis] for axis in self.axes)

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        (x,) = sources
        return Arranged(x.tensor, tuple(map(self.axes.index, x.order)), x.parameter)


class Last(Rearrangement):
    name = "last"

    def infer(self, *sources: Shape) -> Shape:
        self.require_axes(sources[0], "T, C")
        return sources[0][1:]

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        (x,) = sources
        return super().lower(site, x.holding(Slice(x.place(0), x.shape[0] - 1, 1)(x.tensor)))
