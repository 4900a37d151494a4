"""Optimizers, with PyTorch's defaults."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from compiler.layers.arguments import (
    Configured,
    Flag,
    Fraction,
    NonNegative,
    Refusal,
    Value,
    below_one,
    expected,
)
from compiler.primitives.base import Tensor
from compiler.primitives.elementwise import Fill, Formula, affine, multiply
from compiler.scalar.expression import Scalar, constant
from compiler.scalar.functions import power, sqrt

# Gives one of a parameter's optimizer tensors by name. They start as zeros.
Slots = Callable[[str], Tensor]
# The new weights, and the new value of each slot.
Update = tuple[Tensor, dict[str, Tensor]]


def _read_betas(value: Value) -> tuple[float, float]:
    if not isinstance(value, tuple) or len(value) != 2:
        raise expected("a list of two numbers", value)
    return below_one(value[0]), below_one(value[1])


@dataclass(frozen=True)
class Optimizer(Configured, ABC):
    lr: NonNegative = 1e-3

    @abstractmethod
    def lower(
        self, weights: Tensor, gradient: Tensor, slots: Slots, rate: Tensor, updates: Tensor
    ) -> Update:
        """`updates` counts those already made. Work that all parameters share is done once."""


@dataclass(frozen=True)
class Sgd(Optimizer):
    name = "sgd"
    momentum: NonNegative = 0.0
    nesterov: Flag = False
    weight_decay: NonNegative = 0.0

    def __post_init__(self) -> None:
        if self.nesterov and not self.momentum:
            help = "add momentum=0.9"
            raise Refusal("`nesterov` needs a momentum above 0", argument="nesterov", help=help)

    def lower(
        self, weights: Tensor, gradient: Tensor, slots: Slots, rate: Tensor, updates: Tensor
    ) -> Update:
        direction = gradient = _plus(gradient, weights, self.weight_decay)
        changed = {}
        if self.momentum:
            direction = changed["momentum_buffer"] = _plus(
                gradient, slots("momentum_buffer"), self.momentum
            )
        if self.nesterov:
            direction = _plus(gradient, direction, self.momentum)
        return _descend(weights, direction, rate), changed


@dataclass(frozen=True)
class Adam(Optimizer):
    name = "adam"
    betas: Annotated[tuple[float, float], _read_betas] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0

    def lower(
        self, weights: Tensor, gradient: Tensor, slots: Slots, rate: Tensor, updates: Tensor
    ) -> Update:
        weights, gradient = self._decayed(weights, gradient, rate)
        first, second = self.betas
        mean = _blend(slots("exp_avg"), gradient, kept=first)
        square = _blend_square(slots("exp_avg_sq"), gradient, kept=second, added=1 - second)
        stride = _unbiased(rate, updates, beta=first, is_root=False)
        spread = _unbiased(rate.beside(Fill((), 1)), updates, beta=second, is_root=True)
        direction = _over_root(mean, square, spread, eps=self.eps)
        return _descend(weights, direction, stride), {"exp_avg": mean, "exp_avg_sq": square}

    def _decayed(self, weights: Tensor, gradient: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
        return weights, _plus(gradient, weights, self.weight_decay)


@dataclass(frozen=True)
class AdamW(Adam):
    name = "adamw"
    weight_decay: NonNegative = 1e-2

    def _decayed(self, weights: Tensor, gradient: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
        if self.weight_decay:
            weights = multiply(weights, affine(rate, factor=-self.weight_decay, offset=1))
        return weights, gradient


@dataclass(frozen=True)
class RmsProp(Optimizer):
    name = "rmsprop"
    lr: NonNegative = 1e-2
    alpha: Fraction = 0.99
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0

    def lower(
        self, weights: Tensor, gradient: Tensor, slots: Slots, rate: Tensor, updates: Tensor
    ) -> Update:
        gradient = _plus(gradient, weights, self.weight_decay)
        square = _blend_square(slots("square_avg"), gradient, kept=self.alpha, added=1 - self.alpha)
        direction = _over_root(gradient, square, rate.beside(Fill((), 1)), eps=self.eps)
        return _descend(weights, direction, rate), {"square_avg": square}


@dataclass(frozen=True)
class Adagrad(Optimizer):
    name = "adagrad"
    lr: NonNegative = 1e-2
    eps: NonNegative = 1e-10
    weight_decay: NonNegative = 0.0

    def lower(
        self, weights: Tensor, gradient: Tensor, slots: Slots, rate: Tensor, updates: Tensor
    ) -> Update:
        gradient = _plus(gradient, weights, self.weight_decay)
        square = _blend_square(slots("sum"), gradient, kept=1, added=1)
        direction = _over_root(gradient, square, rate.beside(Fill((), 1)), eps=self.eps)
        return _descend(weights, direction, rate), {"sum": square}


def _plus(base: Tensor, term: Tensor, factor: float) -> Tensor:
    return _add_scaled(base, term, factor=factor) if factor else base


@Formula
def _add_scaled(base: Scalar, term: Scalar, *, factor: float) -> Scalar:
    return term * factor + base


@Formula
def _blend(average: Scalar, gradient: Scalar, *, kept: float) -> Scalar:
    return (gradient - average) * (1 - kept) + average


@Formula
def _blend_square(average: Scalar, gradient: Scalar, *, kept: float, added: float) -> Scalar:
    return gradient * added * gradient + average * kept


@Formula
def _unbiased(value: Scalar, updates: Scalar, *, beta: float, is_root: bool) -> Scalar:
    """value / (1 - beta^t), or over its root, in float64 because beta^t starts close to 1."""
    remaining = 1 - power(constant(beta, "float64"), updates.astype("float64") + 1)
    return (value.astype("float64") / (sqrt(remaining) if is_root else remaining)).astype("float32")


@Formula
def _over_root(x: Scalar, square: Scalar, spread: Scalar, *, eps: float) -> Scalar:
    return x / (sqrt(square) * spread + eps)


@Formula
def _descend(weights: Scalar, direction: Scalar, rate: Scalar) -> Scalar:
    return direction * -rate + weights
