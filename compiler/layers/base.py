"""What every layer has: a shape rule, parameters, and a lowering to primitives."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import ClassVar

from compiler.layers.arguments import Configured, Refusal, show
from compiler.layers.parameters import Channels, Parameter, Uniform
from compiler.layers.site import Arranged, Site
from compiler.sizes import Shape, Size


@dataclass(frozen=True)
class Layer(Configured, ABC):
    """Shapes are those of one sample. A negative `axis` field stays as the spec wrote it."""

    arity: ClassVar[int | None] = 1  # how many sources it takes; None for two or more
    # The last sources, where a formula may name them or leave them out.
    source_defaults: ClassVar[Mapping[str, float]] = {}
    # Whether it can work once for all samples, on sources that are the same for all.
    is_shareable: ClassVar[bool] = False
    only_rearranges: ClassVar[bool] = False  # moves elements, so it passes i32 values on

    @property
    def is_random(self) -> bool:
        return False

    def takes_indices(self, source: int) -> bool:
        """Whether that source may be i32."""
        return self.only_rearranges

    def passes_gradient(self, source: int) -> bool:
        return True

    @abstractmethod
    def infer(self, *sources: Shape) -> Shape:
        """The result's shape. Raises Refusal for sources that the layer cannot take."""

    @abstractmethod
    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        """Apply primitives. The result's axes may lie in any order."""

    def parameters(self, *sources: Shape) -> dict[str, Parameter]:
        """In the order of PyTorch's state_dict, for sources that `infer` accepts."""
        return {}

    def borrowed(self) -> dict[str, str]:
        """Those of its parameters that are existing ones, with their full names."""
        return {}

    def positive_sizes(self, *sources: Shape) -> Shape:
        """Sizes besides its result's that must be at least 1, which may raise the least length."""
        return ()

    def working_shapes(self, *sources: Shape) -> tuple[Shape, ...]:
        """Values inside the layer that may outgrow its result, and so must be checked for size."""
        return ()

    def copies(self, sources: int) -> int:
        """How many plain layers it amounts to, for the limit on a model's size."""
        return max(sources - 1, 1)

    def require_axes(self, shape: Shape, layout: str, help: str | None = None) -> None:
        """Check the rank against a layout such as "C, H, W", where "..." is any axes or none."""
        names = layout.split(", ")
        fits = len(shape) >= len(names) - 1 if "..." in names else len(shape) == len(names)
        if not fits:
            message = f"`{self.name}` takes [{layout}], but its input is {show(shape)}"
            raise Refusal(message, help=help)

    def fixed(self, shape: Shape, axis: int) -> int:
        return fixed_size(self.name, shape, axis)

    def require_divisor(self, argument: str, total: int, what: str) -> None:
        divisor = getattr(self, argument)
        if total % divisor:
            message = f"`{argument}` is {divisor}, which does not divide the {total} {what}"
            raise Refusal(message, argument=argument)


class Mismatch(Refusal):
    """Sources whose shapes do not fit. The elaborator may mend it by tying two lengths."""

    def __init__(self, message: str, sizes: tuple[Size, Size], help: str) -> None:
        super().__init__(message, help=help)
        self.sizes = sizes


def fixed_size(user: str, shape: Shape, axis: int) -> int:
    size: Size = shape[axis]
    if not isinstance(size, int):
        raise Refusal(
            f"`{user}` needs a fixed size on axis {axis % len(shape)}, "
            f"but that axis of {show(shape)} varies",
            help="move the varying axis with `transpose`, or remove it with `mean` or `last`",
        )
    return size


def axis_within(shape: Shape, axis: int, argument: str = "axis") -> int:
    """The axis counted from the front."""
    if not -len(shape) <= axis < len(shape):
        help = "axes count from 0 within one sample, without the batch axis"
        raise Refusal(f"{show(shape)} has no axis {axis}", argument=argument, help=help)
    return axis % len(shape)


def broadcast(failure: str, *shapes: Shape) -> Shape:
    """Shapes line up at their last axes, and an axis of 1, or a missing one, stretches."""
    rule = "counted from the last axis, sizes must be equal or 1"
    backwards = [
        common_size([size for size in sizes if size != 1] or [1], failure, rule)
        for sizes in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    ]
    return tuple(reversed(backwards))


def common_size(sizes: Sequence[Size], failure: str, rule: str) -> Size:
    for size in sizes:
        if size != sizes[0]:
            raise Mismatch(failure, (sizes[0], size), rule)
    return sizes[0]


def listed(shapes: Sequence[Shape]) -> str:
    *others, final = map(show, shapes)
    return f"{', '.join(others)} and {final}"


def weight_and_bias(
    weight: tuple[int, ...], fan_in: int, biases: int | None, channels: Channels | None = None
) -> dict[str, Parameter]:
    """The parameters of PyTorch's linear and convolution modules."""
    initial = Uniform(fan_in**-0.5)
    bias = {} if biases is None else {"bias": Parameter((biases,), initial)}
    return {"weight": Parameter(weight, initial, channels=channels), **bias}
