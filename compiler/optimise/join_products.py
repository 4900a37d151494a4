"""Lets a shallow product, such as an adapter's, ride on the deep one that it is added to.

Alone it would be a pass over memory with next to no arithmetic. Joined, it is a few more terms.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import permutations

from compiler.optimise.graph import ADD, COPY, Graph, Op, Value, rewritten
from compiler.primitives.contraction import Convolve, ConvolveTransposed, ProductSum
from compiler.sizes import largest
from compiler.targets import Target

_LEAST_OUTPUTS = 8  # with fewer, a tile's lanes may run along the sum


def join_products(graph: Graph, target: Target) -> Graph:
    if target.backend == "cuda":
        return graph
    uses = Counter([*(value for op in graph.ops for value in op.operands), *graph.writes.values()])
    places = {op: number for number, op in enumerate(graph.ops)}
    replaced: dict[Op, Op] = {}

    def own_maker(value: Value) -> Op | None:
        return value.op if uses[value] == 1 and value.op not in replaced else None

    def terms(total: Op) -> Iterator[tuple[Value, Value, list[Value]]]:
        """Each way to see a sum as two terms and at most one other."""
        for left, right in permutations(total.operands):
            yield left, right, []
            if (inner := own_maker(left)) and inner.primitive == ADD:
                yield from ((one, right, [other]) for one, other in permutations(inner.operands))

    for total in (op for op in graph.ops if op.primitive == ADD):
        for one, other, rest in terms(total):
            first, second = own_maker(one), own_maker(other)
            if first and second and (joined := _joined(first, second)):
                later = max(first, second, key=places.__getitem__)
                operands = [*later.results, *rest]
                replaced[later] = joined
                replaced[total] = Op(ADD if rest else COPY, operands, total.layer, total.phase)
                break
    return rewritten(graph, lambda op: [replaced.get(op, op)]) if replaced else graph


def _joined(first: Op, second: Op) -> Op | None:
    """Within one layer, so that checkpoints still part what they did."""
    if not (_is_dense(first) and _is_dense(second)):
        return None
    result = first.results[0].type
    if (first.layer, first.phase, result) != (second.layer, second.phase, second.results[0].type):
        return None
    if largest(result.columns) < _LEAST_OUTPUTS:
        return None
    shallow, deep = sorted((first, second), key=lambda op: largest(op.operands[0].type.columns))
    assert isinstance(deep.primitive, Convolve | ConvolveTransposed)
    assert isinstance(shallow.primitive, Convolve | ConvolveTransposed)
    joined = ProductSum(deep.primitive, shallow.primitive)
    return Op(joined, [*deep.operands, *shallow.operands], deep.layer, deep.phase)


def _is_dense(op: Op) -> bool:
    return (
        isinstance(op.primitive, Convolve | ConvolveTransposed) and not op.primitive.filter.window
    )
