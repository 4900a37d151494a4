"""Low-rank adapters, which learn a change to a dense layer while its own weight stays as it is."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from compiler.layers.arguments import Configured, Count, Patterns, Positive, below_one
from compiler.layers.dense import Dense
from compiler.layers.parameters import Constant, Parameter, Uniform
from compiler.layers.site import Arranged, Site, terms_of
from compiler.primitives.base import Tensor
from compiler.primitives.dropout import dropout
from compiler.primitives.elementwise import add, affine
from compiler.sizes import Shape

DOWN, UP = "lora_A.weight", "lora_B.weight"  # [rank, inputs] and [outputs, rank]


@dataclass(frozen=True)
class Lora(Configured):
    name = "lora"
    rank: Count
    alpha: Positive = 0.0  # which stands for the rank
    dropout: Annotated[float, below_one] = 0.0
    on: Patterns = ("*",)

    def __post_init__(self) -> None:
        object.__setattr__(self, "alpha", self.alpha or float(self.rank))

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class Adapted(Dense):
    """dense(x) + scale * up(down(dropout(x))). Only the `adapter` setting makes one."""

    adapter: Lora = field(kw_only=True)

    @property
    def is_random(self) -> bool:
        return self.adapter.dropout > 0

    def working_shapes(self, *sources: Shape) -> tuple[Shape, ...]:
        return ((*sources[0][:-1], self.adapter.rank),)

    def parameters(self, *sources: Shape) -> dict[str, Parameter]:
        width, rank = self.fixed(sources[0], -1), self.adapter.rank
        return super().parameters(*sources) | {
            DOWN: Parameter((rank, width), Uniform(width**-0.5), is_adapter=True),
            UP: Parameter((self.out, rank), Constant(0), is_adapter=True),
        }

    def merged(self, weights: Mapping[str, Any]) -> Any:
        """The weight of a plain layer that predicts the same, from arrays by their own names."""
        change = weights[UP] @ (self.adapter.scale * weights[DOWN])
        return weights["weight"] + (change.T if self.transposed else change)

    def products(self, site: Site, x: Tensor) -> list[tuple[Tensor, Parameter, bool]]:
        return [
            *super().products(site, x),
            *terms_of(self._narrow(site, x), site.node.parameters[UP], False),
        ]

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        source = sources[0].with_last(-1)
        narrow, base = self._narrow(site, source.tensor), super().lower(site, source)
        return base.holding(add(base.tensor, site.multiply(narrow, site.node.parameters[UP])))

    def _narrow(self, site: Site, x: Tensor) -> Tensor:
        adapter = self.adapter
        if site.is_training and adapter.dropout:
            x = dropout(x, adapter.dropout, site.random_keys)
        narrow = site.multiply(x, site.node.parameters[DOWN])
        return narrow if adapter.scale == 1 else affine(narrow, factor=adapter.scale)
