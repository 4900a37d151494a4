"""Whether a batch's results follow from those of its pieces.

The runtime weighs each piece as `runtime.weighing` weighs a batch, and adds up their losses and
gradients. That is exact if no value looks across samples but the loss's means, if the loss is
linear in those, and if each mean divides by something that the runtime can count.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from compiler.layers.functions import Operator
from compiler.layers.indexing import Index
from compiler.layers.joining import Add
from compiler.layers.values import Dim
from compiler.network import Input, Network, Node, Source, ancestors
from compiler.sizes import Shape, ragged_sizes
from compiler.training.losses import ClassLoss, Contrastive, Term


def binding_reason(network: Network) -> str | None:
    """What keeps the samples of a batch together, if anything does."""
    if (objective := network.objective) is None:
        return None
    for node in network.all_nodes:
        if node.uses_batch_statistics:
            return f"the batch norm `{node.path}` takes statistics over it"
        if isinstance(node.layer, Term) and isinstance(node.layer.loss, Contrastive):
            return "`contrastive` compares its samples"
    means = [node for node in objective.terms if not node.is_batched]
    own = _per_sample(network, means)
    if not _is_linear(objective.nodes, means, own):
        return "the loss is not a weighted sum of its means"
    counted = [_counted_shape(mean, network) for mean in means]
    counted.append(objective.value.shape if objective.value in own else objective.positions)
    positions = ragged_sizes(objective.positions)
    if any(shape is None or ragged_sizes(shape) != positions for shape in counted):
        return "the loss's means cannot all be weighed from the targets"
    return None


def _per_sample(network: Network, means: Collection[Node]) -> set[Source]:
    """The values that may differ between samples. So may an index or a `dim`, by their lengths."""
    own: set[Source] = {*network.inputs, *network.targets}
    for node in network.all_nodes:
        reads_length = network.per_sample_lengths and isinstance(node.layer, Dim | Index)
        if node not in means and (
            node.is_batched or reads_length or own.intersection(node.sources)
        ):
            own.add(node)
    return own


def _is_linear(nodes: Sequence[Node], means: Collection[Node], own: Collection[Source]) -> bool:
    """A mean may be added to anything, but scaled only by what is the same for all samples."""
    mixed: set[Source] = set(means)
    for node in nodes:
        if mixed.isdisjoint(node.sources):
            continue
        match node.layer, node.sources:
            case Add() | Operator("+" | "-"), _:
                pass
            case Operator("*" | "/"), (_, factor) if not (factor in mixed or factor in own):
                pass
            case Operator("*"), (factor, _) if not (factor in mixed or factor in own):
                pass
            case _:
                return False
        mixed.add(node)
    return True


def _counted_shape(mean: Node, network: Network) -> Shape | None:
    """The shape whose elements weigh a piece rightly for this mean. None if there is none."""
    assert isinstance(mean.layer, Term) and network.objective
    loss, (scores, target) = mean.layer.loss, mean.sources
    if not (isinstance(loss, ClassLoss) and target.dtype == "int32"):
        return target.shape
    if isinstance(target, Input):
        # The runtime counts these targets itself. A piece of no weight must add nothing, though.
        may_weigh_nothing = loss.weight == "balanced" or (
            isinstance(loss.weight, tuple) and 0 in loss.weight
        )
        is_lost = may_weigh_nothing and vars(loss).get("label_smoothing") and not mean.layer.divisor
        return None if is_lost else network.objective.positions
    origins = (one for one in ancestors([target], network.all_nodes) if isinstance(one, Input))
    may_ignore = 0 <= loss.ignore_index < loss.classes(scores.shape) or any(
        one.ignore_index is not None for one in origins
    )
    return None if may_ignore or loss.weight else target.shape
