"""What every layer has: a shape rule, parameters, and a lowering to primitives."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from compiler.layers.arguments import Configured, Refusal, show
from compiler.layers.site import Arranged, Site
from compiler.sizes import Shape, Size


@dataclass(frozen=True)
class Uniform:
    """Drawn evenly from -bound to bound."""

    bound: float


@dataclass(frozen=True)
class Normal:
    """Drawn from N(0, 1)."""


@dataclass(frozen=True)
class Constant:
    value: float


Initial: TypeAlias = Uniform | Normal | Constant


@dataclass(frozen=True)
class Parameter:
    shape: tuple[int, ...]
    initial: Initial
    is_statistic: bool = False


@dataclass(frozen=True)
class Layer(Configured, ABC):
    """Shapes are those of one sample. A negative `axis` field stays as the spec wrote it."""

    joins: ClassVar[bool] = False  # takes two or more sources, where others take one
    only_rearranges: ClassVar[bool] = False  # moves elements, so it passes i32 values on

    @abstractmethod
    def infer(self, *sources: Shape) -> Shape:
        """The result's shape. Raises Refusal for sources that the layer cannot take."""

    @abstractmethod
    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        """Apply primitives. The result's axes may lie in any order."""

    def parameters(self, *sources: Shape) -> dict[str, Parameter]:
        """In the order of PyTorch's state_dict, for sources that `infer` accepts."""
        return {}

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


def weight_and_bias(
    weight: tuple[int, ...], fan_in: int, biases: int | None
) -> dict[str, Parameter]:
    """The parameters of PyTorch's linear and convolution modules."""
    initial = Uniform(fan_in**-0.5)
    bias = {} if biases is None else {"bias": Parameter((biases,), initial)}
    return {"weight": Parameter(weight, initial), **bias}
