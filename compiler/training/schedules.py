"""Learning-rate schedules. They count updates from 0, and work in float64."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import pi
from typing import Annotated

from compiler.layers.arguments import Configured, Count, NonNegative, Refusal, Value, whole
from compiler.primitives.base import Tensor
from compiler.primitives.elementwise import Formula
from compiler.scalar.expression import Scalar, constant, where
from compiler.scalar.functions import cos, floor, maximum, power


class Schedule(Configured, ABC):
    """How the learning rate changes from one update to the next."""

    @property
    def needs_run_length(self) -> bool:
        return False

    @abstractmethod
    def rate(self, base: Scalar, updates: Scalar, run_length: Scalar | None = None) -> Scalar: ...

    def lower(self, base: Tensor, updates: Tensor, *run_length: Tensor) -> Tensor:
        return _scheduled_rate(base, updates, *run_length, schedule=self)


@Formula
def _scheduled_rate(*operands: Scalar, schedule: Schedule) -> Scalar:
    return schedule.rate(*(operand.astype("float64") for operand in operands)).astype("float32")


@dataclass(frozen=True)
class Staircase(Schedule):
    name = "step"
    every: Count
    factor: NonNegative = 0.1

    def rate(self, base: Scalar, updates: Scalar, run_length: Scalar | None = None) -> Scalar:
        return base * power(constant(self.factor, "float64"), floor(updates / self.every))


def _read_warmup(value: Value) -> float:
    return value if isinstance(value, float) and 0 < value < 1 else whole(0)(value)


@dataclass(frozen=True)
class Decay(Schedule):
    """Rises for `warmup` updates, or for that share of them, then falls to `min_lr` at `steps`."""

    steps: Annotated[int | None, whole(1)] = None
    warmup: Annotated[float, _read_warmup] = 0
    min_lr: NonNegative = 0.0

    def __post_init__(self) -> None:
        if self.steps and self.warmup > self.steps:
            message = f"`warmup` is {self.warmup}, more than all {self.steps} `steps`"
            raise Refusal(message, argument="warmup")

    @property
    def needs_run_length(self) -> bool:
        return self.steps is None

    @abstractmethod
    def remaining(self, progress: Scalar) -> Scalar:
        """From 1 down to 0."""

    def rate(self, base: Scalar, updates: Scalar, run_length: Scalar | None = None) -> Scalar:
        steps = run_length or constant(self.steps or 0, "float64")
        warmup = constant(self.warmup, "float64")
        if self.warmup < 1:
            # Rounded up, but not for rounding's sake alone: 0.07 * 100 is a little over 7.
            warmup = -floor(steps * warmup * (1e-12 - 1))
        progress = (updates - warmup) / maximum(steps - warmup, 1)
        falling = (base - self.min_lr) * self.remaining(progress) + self.min_lr
        rising = base * (updates + 1) / maximum(warmup, 1)
        rate = where(updates < warmup, rising, where(updates < steps, falling, self.min_lr))
        # Until there has been a run, it has no length to follow.
        return where(run_length > 0, rate, base) if run_length else rate


class Cosine(Decay):
    name = "cosine"

    def remaining(self, progress: Scalar) -> Scalar:
        return (cos(progress * pi) + 1) * 0.5


class Linear(Decay):
    name = "linear"

    def remaining(self, progress: Scalar) -> Scalar:
        return 1 - progress
