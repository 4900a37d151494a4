"""NumPy's basic indexing. A sample too short for a bound is refused, where NumPy would clip."""

from dataclasses import dataclass
from types import EllipsisType
from typing import NamedTuple, TypeAlias

from compiler.layers.arguments import Refusal, show
from compiler.layers.shaping import Rearrangement
from compiler.layers.site import Arranged, Site
from compiler.primitives.base import Tensor
from compiler.primitives.elementwise import broadcast_to
from compiler.primitives.movement import reshape, take_every, take_for_each
from compiler.sizes import Shape, Size, Varying, is_ragged, largest, never_shrinks


class Span(NamedTuple):
    start: Size | None = None
    stop: Size | None = None
    step: int = 1


Subscript: TypeAlias = int | Span | EllipsisType | None  # None adds an axis


class Cut(NamedTuple):
    """What is taken from one axis of the source."""

    start: Size
    size: Size
    step: int
    place: int | None  # the axis of the result, unless it is dropped
    spares: Shape = ()  # what is left out on either side, which must not be negative


@dataclass(frozen=True)
class Index(Rearrangement):
    subscripts: tuple[Subscript, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", "index")

    def cuts(self, source: Shape) -> list[Cut]:
        cuts: list[Cut] = []
        place = 0
        for subscript in self._spelled_out(source):
            if isinstance(subscript, int):
                cuts.append(_element(subscript, source, len(cuts)))
                continue
            if subscript is not None:
                cuts.append(_run(subscript, source, len(cuts), place))
            place += 1
        return cuts

    def infer(self, *sources: Shape) -> Shape:
        sizes = {cut.place: cut.size for cut in self.cuts(sources[0])}
        rank = sum(not isinstance(one, int) for one in self._spelled_out(sources[0]))
        return tuple(sizes.get(axis, 1) for axis in range(rank))

    def positive_sizes(self, *sources: Shape) -> Shape:
        return tuple(spare + 1 for cut in self.cuts(sources[0]) for spare in cut.spares)

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        (x,), shape = sources, site.node.shape
        cuts, tensor = self.cuts(x.shape), x.tensor
        for place, axis in enumerate(x.order, 1):
            tensor = _cut(tensor, place, cuts[axis], site.batch)
        kept = [own for axis in x.order if (own := cuts[axis].place) is not None]
        order = [axis for axis in range(len(shape)) if axis not in kept] + kept
        return Arranged(reshape(tensor, [tensor.shape[0], *(shape[a] for a in order)]), (*order,))

    def _spelled_out(self, source: Shape) -> list[int | Span | None]:
        given = sum(isinstance(one, int | Span) for one in self.subscripts)
        if given > len(source):
            help = "indices are for one sample, without the batch axis"
            raise Refusal(f"{given} indices are too many for {show(source)}", help=help)
        if self.subscripts.count(...) > 1:
            raise Refusal("an index can have only one `...`")
        spelled: list[int | Span | None] = []
        for one in self.subscripts if ... in self.subscripts else (*self.subscripts, ...):
            spelled += [Span()] * (len(source) - given) if isinstance(one, EllipsisType) else [one]
        return spelled


def _cut(x: Tensor, axis: int, cut: Cut, batch: Size) -> Tensor:
    if x.shape[0] == 1 and is_ragged(cut.start, cut.size):
        if axis == 1 and is_ragged(cut.size) and not x.type.is_batched:
            return take_for_each(reshape(x, x.shape[1:]), batch, *cut[:3])
        x = broadcast_to(x, (batch, *x.shape[1:]))
    return take_every(x, axis, *cut[:3])


def _element(index: int, source: Shape, axis: int) -> Cut:
    size = source[axis]
    if not -largest(size) <= index < largest(size):
        raise Refusal(f"index {index} is outside axis {axis} of {show(source)}")
    return Cut(size + index if index < 0 else index, 1, 1, None, (size - max(index + 1, -index),))


def _run(span: Span, source: Shape, axis: int, place: int) -> Cut:
    size = source[axis]
    start, stop = _bound(span.start, size, 0), _bound(span.stop, size, size)
    length, after = stop + start * -1, size + stop * -1
    if largest(length) < 1:
        raise Refusal(f"this takes nothing from axis {axis} of {show(source)}")
    if isinstance(size, int) and (reach := largest(stop)) > size:
        raise Refusal(
            f"a bound here can reach {reach}, and axis {axis} of {show(source)} has only {size}",
            help="lower the input's longest length, or make that axis longer",
        )
    is_within = largest(after) >= 0 and (isinstance(size, int) or never_shrinks(after))
    if not (is_within and never_shrinks(length) and never_shrinks(start)):
        help = "count both ends from the front, or both from the back"
        raise Refusal(f"this does not stay within axis {axis} of {show(source)}", help=help)
    spares = (start, after) if isinstance(size, Varying) else (start,)
    return Cut(start, (length + span.step - 1) // span.step, span.step, place, spares)


def _bound(bound: Size | None, size: Size, default: Size) -> Size:
    if not isinstance(bound, int):
        return default if bound is None else bound
    if abs(bound) >= largest(size):
        return 0 if bound < 0 else size
    return size + bound if bound < 0 else bound
