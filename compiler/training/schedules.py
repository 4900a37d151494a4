"""Learning-rate schedules. Both count updates from 0."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import pi

from compiler.layers.arguments import Configured, Count, Natural, NonNegative, Refusal
from compiler.primitives.base import Tensor
from compiler.primitives.elementwise import Formula
from compiler.scalar.expression import Scalar, constant, where
from compiler.scalar.functions import cos, floor, power


class Schedule(Configured, ABC):
    """How the learning rate changes from one update to the next."""

    @abstractmethod
    def rate(self, base: Scalar, updates: Scalar) -> Scalar:
        """In float64."""

    def lower(self, base: Tensor, updates: Tensor) -> Tensor:
        return _scheduled_rate(base, updates, schedule=self)


@Formula
def _scheduled_rate(base: Scalar, updates: Scalar, *, schedule: Schedule) -> Scalar:
    return schedule.rate(base.astype("float64"), updates.astype("float64")).astype("float32")


@dataclass(frozen=True)
class Step(Schedule):
    name = "step"
    every: Count
    factor: NonNegative = 0.1

    def rate(self, base: Scalar, updates: Scalar) -> Scalar:
        return base * power(constant(self.factor, "float64"), floor(updates / self.every))


@dataclass(frozen=True)
class Cosine(Schedule):
    name = "cosine"
    steps: Count
    warmup: Natural = 0
    min_lr: NonNegative = 0.0

    def __post_init__(self) -> None:
        if self.warmup > self.steps:
            message = f"`warmup` is {self.warmup}, more than all {self.steps} `steps`"
            raise Refusal(message, argument="warmup")

    def rate(self, base: Scalar, updates: Scalar) -> Scalar:
        progress = (updates - self.warmup) / max(self.steps - self.warmup, 1)
        falling = (base - self.min_lr) * (cos(progress * pi) + 1) * 0.5 + self.min_lr
        rising = base * (updates + 1) / max(self.warmup, 1)
        return where(
            updates < self.warmup, rising, where(updates < self.steps, falling, self.min_lr)
        )
