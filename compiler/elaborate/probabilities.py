"""Follows the results of `sigmoid`, `softmax` and `log_softmax` through the layers after them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from compiler.layers.activation import Activation, Dropout, Sigmoid, Softmax
from compiler.layers.functions import Clamp, Maximum, Minimum
from compiler.layers.indexing import Index
from compiler.layers.joining import Add, Broadcasting, Concat
from compiler.layers.pooling import AvgPool, GlobalAvgPool, MaxPool, Pool, Upsample
from compiler.layers.reductions import Amax, Mean, Reduction
from compiler.layers.shaping import Last, Rearrangement, Transpose
from compiler.network import Node, Source
from compiler.sizes import most_elements

# None of these can stretch probabilities into scores of any size.
_KEEP_RANGE = (
    *(Rearrangement, Concat, Upsample, Pool, GlobalAvgPool, Mean, Amax, Broadcasting),
    *(Activation, Dropout, Clamp, Minimum, Maximum),
)
_SUMS = AvgPool | GlobalAvgPool | Mean | Add


@dataclass(frozen=True)
class Probabilities:
    """What is known of a value that comes from probabilities, or from their logarithms."""

    origin: Node  # the layer that made them
    axis: int | None  # along which they add up to 1, if there still is one
    changed_by: Node | None = None  # the first layer that did more than move them
    are_only_summed: bool = True  # if changed at all

    @property
    def activation(self) -> str:
        return self.origin.layer.name


def find_probabilities(nodes: Sequence[Node]) -> dict[Source, Probabilities]:
    found: dict[Source, Probabilities] = {}
    for node in nodes:
        if isinstance(node.layer, Sigmoid):
            found[node] = Probabilities(node, None)
        elif isinstance(node.layer, Softmax):
            found[node] = Probabilities(node, node.layer.axis % len(node.shape))
        elif isinstance(node.layer, _KEEP_RANGE) and (own := _carried(node, found)):
            found[node] = own
    return found


def _carried(node: Node, found: Mapping[Source, Probabilities]) -> Probabilities | None:
    known = {source: found[source] for source in node.sources if source in found}
    is_whole = all(source in known for source in node.sources)
    if not known or (isinstance(node.layer, Broadcasting) and not is_whole):
        return None
    first, *others = known.values()
    is_mixed = not is_whole or any(one.activation != first.activation for one in others)
    is_changed = is_mixed or not _only_moves(node, first)
    is_summed = isinstance(node.layer, _SUMS) and not is_mixed
    earlier = (one.changed_by for one in known.values() if one.changed_by)
    axes = {_axis_after(node, source, one.axis) for source, one in known.items()}
    return Probabilities(
        first.origin,
        axis=axes.pop() if len(axes) == 1 else None,
        changed_by=next(earlier, node if is_changed else None),
        are_only_summed=(is_summed or not is_changed)
        and all(one.are_only_summed for one in known.values()),
    )


def _only_moves(node: Node, probabilities: Probabilities) -> bool:
    """Whether the layer gives the same result before the activation as after it."""
    match node.layer:
        case Dropout(p=p):
            return not p
        case MaxPool():
            return isinstance(probabilities.origin.layer, Sigmoid)
    return isinstance(node.layer, Rearrangement | Concat | Upsample)


def _axis_after(node: Node, source: Source, axis: int | None) -> int | None:
    """Where a source's axis lies in the result, unless it is cut up, merged or removed."""
    if axis is None:
        return None
    before, after = source.shape, node.shape
    match node.layer:
        case Transpose(axes=axes):
            return axes.index(axis)
        case Last():
            return axis - 1 if axis else None
        case Reduction(keepdim=keeps_axes):
            removed = node.layer.axes(before)
            earlier = 0 if keeps_axes else sum(own < axis for own in removed)
            return None if axis in removed else axis - earlier
        case Index():
            cut = node.layer.cuts(before)[axis]
            return cut.place if cut.size == before[axis] else None
        case Rearrangement():
            place = before[axis], most_elements(before[axis:])
            places = [(size, most_elements(after[own:])) for own, size in enumerate(after)]
            return places.index(place) if place in places else None
        case Concat(axis=joined):
            return None if axis == joined % len(before) else axis
        case Upsample() | Pool() | GlobalAvgPool():
            return 0 if axis == 0 else None
    moved = axis + len(after) - len(before)
    return moved if after[moved] == before[axis] else None
