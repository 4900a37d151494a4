"""The fully connected layer."""

from dataclasses import dataclass

from compiler.layers.arguments import Count, Flag, Name
from compiler.layers.base import Layer, weight_and_bias
from compiler.layers.parameters import Channels, Parameter
from compiler.layers.site import Arranged, Site, terms_of
from compiler.primitives.base import Tensor
from compiler.sizes import Shape


@dataclass(frozen=True)
class Dense(Layer):
    name = "dense"
    is_shareable = True
    out: Count
    bias: Flag = True
    weight: Name = None
    transposed: Flag = False  # the weight is [inputs, outputs]

    def borrowed(self) -> dict[str, str]:
        return {} if self.weight is None else {"weight": self.weight}

    def infer(self, *sources: Shape) -> Shape:
        (source,) = sources
        self.require_axes(source, "..., C")
        self.fixed(source, -1)
        return (*source[:-1], self.out)

    def parameters(self, *sources: Shape) -> dict[str, Parameter]:
        width = self.fixed(sources[0], -1)
        matrix = (width, self.out) if self.transposed else (self.out, width)
        inputs = Channels(0 if self.transposed else 1)
        return weight_and_bias(matrix, width, self.out if self.bias else None, inputs)

    def products(self, site: Site, x: Tensor) -> list[tuple[Tensor, Parameter, bool]]:
        """The arguments of each `Site.multiply`. With the bias, those add up to its result."""
        return terms_of(x, site.node.parameters["weight"], self.transposed)

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        x = sources[0].with_last(-1)
        return x.holding(project(site, x.tensor, "weight", "bias", self.transposed))


def project(site: Site, x: Tensor, weight: str, bias: str, is_transposed: bool = False) -> Tensor:
    """Apply the named parameters along the last axis."""
    return site.with_bias(site.multiply(x, site.node.parameters[weight], is_transposed), bias)
