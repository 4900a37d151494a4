"""Layers that keep their input's shape and have no parameters."""

from dataclasses import dataclass

from compiler.layers.arguments import Fraction, Number
from compiler.layers.base import Layer
from compiler.layers.site import Arranged, Site
from compiler.primitives import dropout, elementwise
from compiler.primitives.normalization import softmax
from compiler.scalar import functions
from compiler.scalar.expression import Function, Scalar, variable
from compiler.sizes import Shape


class Elementwise(Layer):
    def formula(self, x: Scalar) -> Scalar:
        function: Function = getattr(functions, self.name)
        return function(x, *vars(self).values())

    def infer(self, *sources: Shape) -> Shape:
        return sources[0]

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        (x,) = sources
        primitive = elementwise.Elementwise(
            self.formula(variable(0)), self.name, tuple(vars(self).items())
        )
        return x.holding(primitive(x.tensor))


class Relu(Elementwise):
    name = "relu"


class Relu6(Elementwise):
    name = "relu6"


class Gelu(Elementwise):
    name = "gelu"

    def formula(self, x: Scalar) -> Scalar:
        return x * functions.normal_cdf(x)


class Silu(Elementwise):
    name = "silu"

    def formula(self, x: Scalar) -> Scalar:
        return x * functions.sigmoid(x)


class Tanh(Elementwise):
    name = "tanh"


class Sigmoid(Elementwise):
    name = "sigmoid"


class Hardswish(Elementwise):
    name = "hardswish"

    def formula(self, x: Scalar) -> Scalar:
        return x * functions.relu6(x + 3) * (1 / 6)


@dataclass(frozen=True)
class LeakyRelu(Elementwise):
    name = "leaky_relu"
    slope: Number = 0.01


@dataclass(frozen=True)
class Dropout(Elementwise):
    name = "dropout"
    p: Fraction = 0.5

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        (x,) = sources
        if not (site.is_training and self.p):
            return x
        keys = site.storage.control("seed"), site.storage.control("batches")
        return x.holding(dropout.dropout(x.tensor, self.p, *keys, layer=site.number))


class Softmax(Layer):
    name = "softmax"

    def infer(self, *sources: Shape) -> Shape:
        self.require_axes(sources[0], "..., C")
        return sources[0]

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        x = sources[0].with_last(-1)
        return x.holding(softmax(x.tensor, logarithm=isinstance(self, LogSoftmax)))


class LogSoftmax(Softmax):
    name = "log_softmax"
