"""Rewrites that let an embedding's gradient go into its readers without being stored."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from compiler.optimise.graph import ADD, Graph, Op, Value, only_reduced, rewritten
from compiler.primitives.movement import AddRows
from compiler.primitives.sorted_rows import AddSortedRows, SortByDigit
from compiler.sizes import largest
from compiler.targets import Target

_L1_BYTES_FOR_BUCKET = 32  # so that a pass's counts take a small part of that cache


def sort_rows(graph: Graph, target: Target) -> Graph:
    if target.backend == "cuda" or not any(isinstance(op.primitive, AddRows) for op in graph.ops):
        return graph
    most_bits = (target.l1 // _L1_BYTES_FOR_BUCKET).bit_length() - 1
    graph = rewritten(graph, lambda op: _sorted(op, most_bits))
    return _again_for_update(_joined(graph))


def _sorted(op: Op, most_bits: int) -> Sequence[Op]:
    if not isinstance(op.primitive, AddRows):
        return [op]
    rows, indices = op.operands
    bits = max((largest(op.primitive.count) - 1).bit_length(), 1)
    digit = -(-bits // -(-bits // most_bits))
    ops: list[Op] = []
    order: tuple[Value, ...] = ()
    for shift in range(0, bits, digit):
        ops.append(Op(SortByDigit(shift, digit), [indices, *order], op.layer, op.phase))
        order = ops[-1].results
    total = AddSortedRows(op.primitive.count)
    return [*ops, Op(total, [rows, indices, *order], op.layer, op.phase)]


def _joined(graph: Graph) -> Graph:
    """The gradients of several embeddings on one table become one op."""
    uses = Counter([*(value for op in graph.ops for value in op.operands), *graph.writes.values()])

    def join(op: Op) -> Sequence[Op]:
        makers = [maker for one in op.operands if uses[one] == 1 and (maker := _rows_maker(one))]
        if op.primitive != ADD or len(makers) < 2 or makers[0].primitive != makers[1].primitive:
            return [op]
        # It adds its terms from the left, as the adjoints were added.
        first, second = sorted(makers, key=lambda maker: -len(maker.operands))
        return [Op(first.primitive, first.operands + second.operands, op.layer, op.phase)]

    return rewritten(graph, join)


def _again_for_update(graph: Graph) -> Graph:
    """Clipping reads a gradient twice. Adding up its rows again costs less than storing it."""
    reduced = only_reduced(graph)
    measured = {one for op in graph.ops if op.results[0] in reduced for one in op.operands}
    copies: dict[Value, Value] = {}

    def reread(op: Op) -> Sequence[Op]:
        if op.phase != "update" or op.results[0] in reduced:
            return [op]
        made = []
        for value in op.operands:
            if value in measured and value not in copies and (maker := _rows_maker(value)):
                made.append(Op(maker.primitive, maker.operands, op.layer, op.phase))
                copies[value] = made[-1].results[0]
        op.operands = tuple(copies.get(value, value) for value in op.operands)
        return [*made, op]

    return rewritten(graph, reread)


def _rows_maker(value: Value) -> Op | None:
    return value.op if value.op and isinstance(value.op.primitive, AddSortedRows) else None
