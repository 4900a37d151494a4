"""Values that follow from no other: parameters, constants, lengths and noise."""

from dataclasses import dataclass

from compiler.layers.base import Layer
from compiler.layers.parameters import Parameter
from compiler.layers.site import Arranged, Site
from compiler.primitives.dropout import standard_normal
from compiler.primitives.elementwise import Count, Fill, OwnCount, broadcast_to
from compiler.primitives.movement import reshape
from compiler.sizes import Shape, Varying, is_ragged


@dataclass(frozen=True)
class Unsourced(Layer):
    """A spec cannot call these, so their names are for the reader alone."""

    arity = 0
    is_shareable = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", type(self).__name__.lower())


@dataclass(frozen=True)
class Param(Unsourced):
    parameter: Parameter

    def infer(self, *sources: Shape) -> Shape:
        return self.parameter.shape

    def parameters(self, *sources: Shape) -> dict[str, Parameter]:
        return {"": self.parameter}

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        x = Arranged.plain(reshape(site.parameter(""), [1, *self.parameter.shape]))
        # Under `reuse`, the node has the first use's parameter in place of the layer's own.
        return Arranged(x.tensor, x.order, site.node.parameters[""])


@dataclass(frozen=True)
class Numbers(Unsourced):
    value: float | tuple[float, ...]

    def infer(self, *sources: Shape) -> Shape:
        return (len(self.value),) if isinstance(self.value, tuple) else ()

    def copies(self, sources: int) -> int:
        return 0

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        if isinstance(self.value, tuple):
            return Arranged.plain(reshape(site.storage.constant(self.value), [1, len(self.value)]))
        return Arranged.plain(site.storage.leaf(Fill((1,), self.value)))


@dataclass(frozen=True)
class Dim(Unsourced):
    """A varying size, as a number."""

    size: Varying

    def infer(self, *sources: Shape) -> Shape:
        return ()

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        if is_ragged(self.size):
            own = site.storage.leaf(OwnCount((self.size,), (site.batch, 1)))
            return Arranged.plain(reshape(own, [site.batch]))
        return Arranged.plain(broadcast_to(site.storage.leaf(Count((self.size,))), (1,)))


class RandnLike(Layer):
    name = "randn_like"

    @property
    def is_random(self) -> bool:
        return True

    def passes_gradient(self, source: int) -> bool:
        return False

    def infer(self, *sources: Shape) -> Shape:
        return sources[0]

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        (x,) = sources
        if not site.is_training:
            return x.holding(site.storage.leaf(Fill(x.tensor.shape, 0)))
        return x.holding(standard_normal(x.tensor.shape, site.random_keys))
