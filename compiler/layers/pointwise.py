"""Layers that are one scalar expression of their sources' elements."""

from collections.abc import Callable, Sequence

from compiler.layers.base import Layer, broadcast, listed
from compiler.layers.site import Arranged, Site, lined_up
from compiler.primitives.elementwise import Elementwise
from compiler.scalar.derivative import adjoints
from compiler.scalar.expression import Scalar, variable
from compiler.sizes import Shape


class Pointwise(Layer):
    """The method `formula` takes an element of each source. Sources broadcast."""

    is_shareable = True
    formula: Callable[..., Scalar]

    def infer(self, *sources: Shape) -> Shape:
        if len(sources) == 1:
            return sources[0]
        return broadcast(f"`{self.name}` cannot combine {listed(sources)}", *sources)

    def passes_gradient(self, source: int) -> bool:
        variables = map(variable, range(self.arity or 0))
        return variable(source) in adjoints(self.formula(*variables), variable(-1))

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        dtypes = [source.tensor.type.dtype for source in sources]
        expression = self.formula(*map(variable, range(len(sources)), dtypes))
        if not self.name.isidentifier():
            return apply_pointwise(Elementwise(expression), sources)
        return apply_pointwise(Elementwise(expression, self.name, (*vars(self).items(),)), sources)


def apply_pointwise(primitive: Elementwise, sources: Sequence[Arranged]) -> Arranged:
    aligned = lined_up(sources)
    return aligned[0].holding(primitive(*(source.tensor for source in aligned)))
