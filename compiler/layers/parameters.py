"""Parameters, and the distributions that they start from."""

from dataclasses import dataclass, field
from typing import NamedTuple

from compiler.layers.arguments import Configured, NonNegative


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


@dataclass(eq=False)
class Parameter:
    """One object, however many layers use it. The elaborator fills in the later fields."""

    shape: tuple[int, ...]
    initial: Initial
    is_statistic: bool = False
    is_adapter: bool = False
    zero_row: int | None = None  # which starts as zeros, whatever `initial` is
    name: str = ""
    is_updated: bool = False  # in training: by the optimizer, or a statistic by its layer
    group: Group = field(default_factory=Group)

    @property
    def is_trained(self) -> bool:
        return self.is_updated and not self.is_statistic
