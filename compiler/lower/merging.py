"""Joins a formula's elementwise operations into one expression, which is differentiated whole.

Its backward pass then reads the formula's operands and none of the values in between, as that of a
built-in activation does.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from compiler.layers.pointwise import Pointwise
from compiler.layers.values import Numbers
from compiler.network import Network, Node, Source
from compiler.primitives.elementwise import Elementwise
from compiler.scalar.expression import Scalar, constant, variable

_MOST_PARTS = 40


class Merged(NamedTuple):
    expression: Scalar
    sources: tuple[Source, ...]  # one for each variable


def merge_formulas(network: Network, kept: Collection[Source]) -> dict[Node, Merged | None]:
    """None for a node that has become part of its reader. Those that are `kept` never do."""
    readers: defaultdict[Source, set[Node]] = defaultdict(set)
    for node in network.all_nodes:
        for source in node.sources:
            readers[source].add(node)
    edges = {edge for run in network.checkpoints for edge in (run.start, run.stop)}
    merged: dict[Node, Merged | None] = {}
    nearby: dict[Source, Merged] = {}  # since the last layer, so that no value lives longer
    for number, node in enumerate(network.all_nodes):
        if (
            number in edges
            or number == len(network.nodes)
            or (node.role == "layer" and node.sources)
        ):
            nearby = {}
        if node.role == "layer" or not isinstance(node.layer, Pointwise):
            continue
        inner: dict[Source, Merged] = {}
        for source in node.sources:
            is_free = source in nearby and len(readers[source]) == 1 and source not in kept
            if is_free and _pays(node, inner, source, nearby[source]):
                inner[source] = nearby[source]
        merged |= {source: None for source in inner if isinstance(source, Node)}
        merged[node] = nearby[node] = _compose(node, inner)
    return merged


def _pays(node: Node, taken: dict[Source, Merged], source: Source, own: Merged) -> bool:
    """Each operand's derivative is a formula of its own, and must not repeat costly work."""
    if (source.shape, source.is_batched) != (node.shape, node.is_batched):
        return False
    whole = _compose(node, taken | {source: own}).expression
    if len(whole.parts) > _MOST_PARTS:
        return False
    bulky = [one for one in own.sources if one.is_batched and one.shape == node.shape]
    return len(own.sources) == 1 or (len(bulky) <= 1 and not Elementwise(whole).is_costly)


def _compose(node: Node, inner: dict[Source, Merged]) -> Merged:
    assert isinstance(node.layer, Pointwise)
    variables: dict[Source, Scalar] = {}

    def variable_for(source: Source) -> Scalar:
        return variables.setdefault(source, variable(len(variables), source.dtype))

    def element(source: Source) -> Scalar:
        if source in inner:
            expression, sources = inner[source]
            own = {variable(n, one.dtype): variable_for(one) for n, one in enumerate(sources)}
            return expression.replacing(own)
        number = _number(source)
        is_alone = all(_number(one) is not None for one in node.sources)
        return variable_for(source) if number is None or is_alone else constant(number)

    return Merged(node.layer.formula(*map(element, node.sources)), tuple(variables))


def _number(source: Source) -> float | None:
    if isinstance(source, Node) and isinstance(source.layer, Numbers):
        return None if isinstance(source.layer.value, tuple) else source.layer.value
    return None
