"""Layers that combine several sources."""

from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

from compiler.layers.arguments import Integer, Refusal
from compiler.layers.base import Layer, axis_within, broadcast, common_size, listed
from compiler.layers.site import Arranged, Site, lined_up
from compiler.primitives import elementwise
from compiler.primitives.movement import concatenate
from compiler.sizes import Shape


class Join(Layer):
    arity = None
    is_shareable = True

    def _cannot_join(self, sources: tuple[Shape, ...]) -> str:
        return f"`{self.name}` cannot join {listed(sources)}"


class Broadcasting(Join):
    formula: ClassVar[elementwise.Formula]

    def infer(self, *sources: Shape) -> Shape:
        return broadcast(self._cannot_join(sources), *sources)

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        first, *others = lined_up(sources)
        return first.holding(reduce(self.formula, (x.tensor for x in others), first.tensor))


class Add(Broadcasting):
    name = "add"
    formula = elementwise.add


class Mul(Broadcasting):
    name = "mul"
    formula = elementwise.multiply


@dataclass(frozen=True)
class Concat(Join):
    name = "concat"
    axis: Integer = 0

    def infer(self, *sources: Shape) -> Shape:
        if len({len(source) for source in sources}) > 1:
            raise Refusal(self._cannot_join(sources), help="they must have equally many axes")
        joined = axis_within(sources[0], self.axis)
        failure, rule = (
            self._cannot_join(sources),
            f"sizes must be equal on every axis but {joined}",
        )
        return tuple(
            sum(sizes) if axis == joined else common_size(sizes, failure, rule)
            for axis, sizes in enumerate(zip(*sources, strict=True))
        )

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        batch = max((source.tensor.shape[0] for source in sources), key=lambda size: size != 1)
        pieces = lined_up([source.for_each(batch) for source in sources])
        joined = concatenate([piece.tensor for piece in pieces], pieces[0].place(self.axis))
        return pieces[0].holding(joined)
