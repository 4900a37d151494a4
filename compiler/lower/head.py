"""Finds the wide heads whose scores only a cross-entropy needs, and lowers the two as one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from compiler.layers.activation import Softmax
from compiler.layers.dense import Dense
from compiler.layers.parameters import Parameter
from compiler.layers.site import Arranged, Site
from compiler.network import Network, Node, Source
from compiler.primitives.base import Tensor
from compiler.primitives.contraction import Filter
from compiler.primitives.head import BestClass, Head, HeadOperands, PoolScores
from compiler.primitives.losses import counted_labels, pooled_cross_entropy
from compiler.primitives.panels import Panels, pack
from compiler.sizes import largest, most_elements
from compiler.targets import Target
from compiler.training.losses import ClassLoss, Nll, Term

# A head is wide beyond a feed-forward layer's usual factor: its scores are then the largest tensor.
_CLASSES_FOR_INPUT = 4
_LEAST_SCORES = 2**18  # in a full batch. Fewer stay in a core's caches, and cost little to store
_LEAST_ROWS = 64  # to fill the vectors of a tile, and repay staging the weights
# A trained weight costs a fourth product: worth it where the scores outweigh it and its gradient.
_ROWS_FOR_TRAINED_INPUT = 2
_MOST_PARTS = 8  # each costs a copy of the inputs; more threads share the rows too


@dataclass(frozen=True)
class WideHead:
    nodes: tuple[Node, ...]  # the dense layer, and any softmax of it. The loss stores none of them
    term: Node
    most_parts: int

    def lower(self, site: Site, x: Arranged, target: Arranged) -> tuple[Arranged, Arranged]:
        """The term's value and each row's best class, from the dense layer's site and source."""
        dense, term, x = self.nodes[0], self.term.layer, x.with_last(-1)
        assert isinstance(dense.layer, Dense) and isinstance(term, Term)
        loss = term.loss
        assert isinstance(loss, ClassLoss)
        products = [
            (own, *_in_panels(site, matrix, is_transposed))
            for own, matrix, is_transposed in dense.layer.products(site, x.tensor)
        ]
        inputs, filters, weights = zip(*products, strict=True)
        head = Head(filters, self.most_parts)
        labels = loss.labels(x, term.fitted(dense.shape, target))
        bias = site.parameter("bias") if dense.layer.bias else None
        operands = HeadOperands(
            counted_labels(labels, loss.ignore_index, head.classes), inputs, weights, bias
        )
        pooled, peaks, best, *_ = PoolScores(head).results(*operands.flat)
        smoothing = getattr(loss, "label_smoothing", 0.0)
        class_weights = loss.class_weights(term, site, head.classes)
        each, divisor = pooled_cross_entropy(
            pooled, peaks, head, operands, smoothing, class_weights
        )
        value = loss.combined(term, site, x.holding(each), divisor)
        return value, x.holding(BestClass()(peaks, best))


def _in_panels(site: Site, matrix: Parameter, is_transposed: bool) -> tuple[Filter, Tensor]:
    """With the classes as the outputs, even if another product wants it the other way."""
    outputs, inputs = matrix.shape[::-1] if is_transposed else matrix.shape
    wanted = Panels(site.filter(outputs, inputs), is_transposed)
    weights, panels = site.storage.stored(matrix, wanted)
    if panels and panels.is_transposed == is_transposed:
        return panels.filter, weights
    return wanted.filter, pack(site.storage.plain(matrix), wanted)


def wide_heads(network: Network, target: Target) -> tuple[WideHead, ...]:
    if not network.objective or target.backend == "cuda":
        return ()
    readers: defaultdict[Source, list[Node]] = defaultdict(list)
    for node in network.all_nodes:
        for source in node.sources:
            readers[source].append(node)
    heads = []
    for term, (scored, _) in network.objective.terms.items():
        assert isinstance(term.layer, Term)
        nodes = tuple(_back_to_dense(term.layer, scored))[::-1]
        if not nodes or not isinstance(nodes[0].layer, Dense) or not nodes[0].is_batched:
            continue
        is_private = all(one is term or one in nodes for own in nodes for one in readers[own])
        if is_private and _is_wide(nodes[0], network):
            classes, inputs = largest(nodes[0].shape[-1]), largest(nodes[0].sources[0].shape[-1])
            room = max(int(classes / (_CLASSES_FOR_INPUT * inputs)), 1)
            parts = 1 if target.is_microcontroller else min(_MOST_PARTS, room)
            heads.append(WideHead(nodes, term, parts))
    return tuple(heads)


def _back_to_dense(term: Term, scored: Source) -> Iterator[Node]:
    """What the term scores, and the nodes before that, if it is a cross-entropy of the last's."""
    loss = term.loss
    if not isinstance(loss, ClassLoss) or term.target_type != "int32":
        return
    is_normalised = False
    while isinstance(scored, Node) and loss.axis in (-1, len(scored.shape) - 1):
        if isinstance(scored.layer, Softmax) and scored.layer.axis in (-1, len(scored.shape) - 1):
            is_normalised = True
            yield scored
            scored = scored.sources[0]
            continue
        if is_normalised or not isinstance(loss, Nll):
            yield scored
        return


def _is_wide(dense: Node, network: Network) -> bool:
    rows = network.batch * most_elements(dense.shape[:-1])
    classes, inputs = largest(dense.shape[-1]), largest(dense.sources[0].shape[-1])
    repays_product = rows > _ROWS_FOR_TRAINED_INPUT * inputs or bool(network.memory)
    return (
        classes > _CLASSES_FOR_INPUT * inputs
        and rows >= _LEAST_ROWS
        and rows * classes >= _LEAST_SCORES
        and (repays_product or not dense.parameters["weight"].is_trained)
    )
