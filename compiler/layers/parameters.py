"""Parameters, and the distributions that they start from."""

from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from math import ceil
from typing import NamedTuple, Self

from compiler.layers.arguments import Configured, NonNegative
from runtime.executors.split import Split, frozen_name


class Initial(Configured):
    pass


@dataclass(frozen=True)
class Uniform(Initial):
    """Drawn evenly from -bound to bound."""

    name = "uniform"
    bound: NonNegative


@dataclass(frozen=True)
class Normal(Initial):
    name = "normal"
    std: NonNegative = 1.0


@dataclass(frozen=True)
class Constant(Initial):
    value: float


class Group(NamedTuple):
    """What the parameter groups that match a parameter give it, in place of the optimizer's."""

    lr: float | None = None
    weight_decay: float | None = None
    channels: float | None = None  # the share of them that trains


class Channels(NamedTuple):
    """Where a parameter's channels lie. A weight's are those of its layer's input."""

    axis: int
    width: int = 1  # the entries along that axis that train together or not at all


class Fold(NamedTuple):
    """A frozen batch norm's scale or, given a mean and a bias, its shift. Parameters go by name."""

    weight: str
    variance: str
    eps: float
    mean: str | None = None
    bias: str | None = None


@dataclass(eq=False)
class Parameter:
    """One object, however many layers use it. The elaborator fills in the later fields."""

    shape: tuple[int, ...]
    initial: Initial
    is_statistic: bool = False
    is_adapter: bool = False
    zero_row: int | None = None  # which starts as zeros, whatever `initial` is
    channels: Channels | None = None  # unless they lie as in PyTorch's [outputs, inputs, ...]
    name: str = ""
    is_updated: bool = False  # in training: by the optimizer, or a statistic by its layer
    group: Group = field(default_factory=Group)

    @property
    def is_trained(self) -> bool:
        return self.is_updated and not self.is_statistic

    @property
    def split(self) -> Split | None:
        """If only some of its channels train: the first, rounded up."""
        if self.group.channels is None or not self.is_trained or not self.shape:
            return None
        axis, width = self.channels or Channels(min(len(self.shape) - 1, 1))
        # As written: in binary, 0.07 of 100 is above 7.
        trained = ceil(Fraction(str(self.group.channels)) * self.shape[axis] / width) * width
        return Split(axis, trained) if trained < self.shape[axis] else None

    @property
    def parts(self) -> tuple[Self, ...]:
        """As memory holds it: whole, or the trained part and then the frozen part."""
        return self._split_parts if self.split else (self,)

    @cached_property
    def _split_parts(self) -> tuple[Self, Self]:
        assert self.split
        trained, frozen = self.split.shapes(self.shape)
        return (
            replace(self, shape=trained, group=self.group._replace(channels=None)),
            replace(self, shape=frozen, name=frozen_name(self.name), is_updated=False),
        )
