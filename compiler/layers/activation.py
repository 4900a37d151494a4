"""Activations, dropout and softmax. An activation is its formula: all else follows from that."""

from dataclasses import dataclass
from math import pi, sqrt
from typing import Annotated

from compiler.layers.arguments import Fraction, Integer, Number, Value, expected
from compiler.layers.base import Layer, axis_within
from compiler.layers.pointwise import Pointwise
from compiler.layers.site import Arranged, Site
from compiler.primitives.dropout import dropout
from compiler.primitives.normalization import softmax
from compiler.scalar import functions
from compiler.scalar.expression import Scalar
from compiler.sizes import Shape


class Activation(Pointwise):
    pass


class Relu(Activation):
    name = "relu"

    def formula(self, x: Scalar) -> Scalar:
        return functions.relu(x)


class Relu6(Activation):
    name = "relu6"

    def formula(self, x: Scalar) -> Scalar:
        return functions.relu6(x)


@dataclass(frozen=True)
class LeakyRelu(Activation):
    name = "leaky_relu"
    slope: Number = 0.01

    def formula(self, x: Scalar) -> Scalar:
        return functions.leaky_relu(x, self.slope)


def _read_approximation(value: Value) -> Value:
    if value not in ("none", "tanh"):
        raise expected('"none" or "tanh"', value)
    return value


@dataclass(frozen=True)
class Gelu(Activation):
    name = "gelu"
    approximate: Annotated[str, _read_approximation] = "none"

    def formula(self, x: Scalar) -> Scalar:
        if self.approximate == "none":
            return x * functions.normal_cdf(x)
        # (1 + tanh(u)) / 2 is sigmoid(2u), which is less work.
        rate = 2 * sqrt(2 / pi)
        return x * functions.sigmoid(x * (x * x * (0.044715 * rate) + rate))


class Silu(Activation):
    name = "silu"

    def formula(self, x: Scalar) -> Scalar:
        return x * functions.sigmoid(x)


class Tanh(Activation):
    name = "tanh"

    def formula(self, x: Scalar) -> Scalar:
        return functions.tanh(x)


class Sigmoid(Activation):
    name = "sigmoid"

    def formula(self, x: Scalar) -> Scalar:
        return functions.sigmoid(x)


class Hardswish(Activation):
    name = "hardswish"

    def formula(self, x: Scalar) -> Scalar:
        return x * functions.relu6(x + 3) * (1 / 6)


@dataclass(frozen=True)
class Dropout(Layer):
    name = "dropout"
    p: Fraction = 0.5

    @property
    def is_random(self) -> bool:
        return True

    def infer(self, *sources: Shape) -> Shape:
        return sources[0]

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        (x,) = sources
        if not (site.is_training and self.p):
            return x
        return x.holding(dropout(x.tensor, self.p, site.random_keys))


@dataclass(frozen=True)
class Softmax(Layer):
    name = "softmax"
    is_shareable = True
    axis: Integer = -1

    def infer(self, *sources: Shape) -> Shape:
        self.require_axes(sources[0], "..., C")
        axis_within(sources[0], self.axis)
        return sources[0]

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        x = sources[0].with_last(self.axis)
        return x.holding(softmax(x.tensor, logarithm=isinstance(self, LogSoftmax)))


class LogSoftmax(Softmax):
    name = "log_softmax"
