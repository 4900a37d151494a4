"""Multi-head self-attention."""

from dataclasses import dataclass
from math import sqrt

from compiler.layers.arguments import Count, Flag, show
from compiler.layers.base import Constant, Layer, Parameter, Uniform
from compiler.layers.dense import project
from compiler.layers.site import Arranged, Site
from compiler.primitives.contraction import Attend
from compiler.sizes import Shape


@dataclass(frozen=True)
class Attention(Layer):
    name = "attention"
    heads: Count
    causal: Flag = False

    def infer(self, *sources: Shape) -> Shape:
        (source,) = sources
        self.require_axes(source, "T, C")
        self.require_divisor("heads", self.fixed(source, 1), f"channels of {show(source)}")
        return source

    def working_shapes(self, *sources: Shape) -> tuple[Shape, ...]:
        steps, width = sources[0]
        return ((steps, 3 * width),)

    def parameters(self, *sources: Shape) -> dict[str, Parameter]:
        width = self.fixed(sources[0], 1)
        xavier = Uniform(sqrt(6 / (width + 3 * width)))
        return {
            "in_proj_weight": Parameter((3 * width, width), xavier),
            "in_proj_bias": Parameter((3 * width,), Constant(0.0)),
            "out_proj.weight": Parameter((width, width), Uniform(width**-0.5)),
            "out_proj.bias": Parameter((width,), Constant(0.0)),
        }

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        packed = project(site, sources[0].row_major().tensor, "in_proj_weight", "in_proj_bias")
        mixed = Attend(self.heads, self.causal)(packed)
        return Arranged.plain(project(site, mixed, "out_proj.weight", "out_proj.bias"))
