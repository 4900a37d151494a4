"""Rewrites that let the backward pass do without an activation's full result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.optimise.graph import Graph, Op, Value, rewritten
from compiler.primitives.base import BIT, TensorType
from compiler.primitives.elementwise import Elementwise
from compiler.primitives.pooling import MaxUnpool
from compiler.scalar.expression import Scalar, constant, variable, where
from compiler.sizes import with_axis
from compiler.targets import Target

_ADJOINT, _SAVED = variable(0), variable(1)
_GATED = Elementwise(where(variable(1, "uint8").equals(0), 0, _ADJOINT), "gated", ())


@dataclass(frozen=True)
class _BitGate(Elementwise):
    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(operands[0].shape, BIT),)


def shrink_saved(graph: Graph, target: Target) -> Graph:
    # Elsewhere, lanes and threads would write to one word at once.
    gate = _BitGate if target.backend == "c" else Elementwise
    return _keep_sources_only(_keep_gates_only(rewritten(graph, _before_unpooling), gate))


def _before_unpooling(op: Op) -> Sequence[Op]:
    """Only a window's winner gets an adjoint, and its value is the pooled one, which is smaller."""
    if not _slope(op):
        return [op]
    adjoint, activated = op.operands
    unpool = adjoint.op
    if not (unpool and isinstance(unpool.primitive, MaxUnpool)):
        return [op]
    pooled_adjoint, winners = unpool.operands
    pool = winners.op
    if not pool or pool.operands[0] is not activated:
        return [op]
    early = Op(op.primitive, [pooled_adjoint, pool.results[0]], unpool.layer, op.phase)
    return [early, Op(unpool.primitive, [early.results[0], winners], unpool.layer, op.phase)]


def _keep_gates_only(graph: Graph, kind: type[Elementwise]) -> Graph:
    """Keep only whether a ReLU let each element through, if nothing needs its value."""
    readers = _later_readers(graph)

    def is_at_hand(value: Value) -> bool:
        """For the backward pass: kept anyway, or cheap to compute from something that is."""
        while not readers[value] and value.op and isinstance(value.op.primitive, Elementwise):
            value = value.op.operands[0]
        return bool(readers[value] or value.stored_as)

    gates: dict[Op, Op] = {}  # by the op whose result it stands for, and by the op that reads it
    for value, (reader, *others) in [item for item in readers.items() if item[1]]:
        gate = _gate(reader)
        is_alone = gate and not others and reader.operands[1] is value
        maker = value.op if value.op and value.op.phase == "forward" else None
        if gate and is_alone and maker and maker.operands and not is_at_hand(maker.operands[0]):
            gates[maker] = gates[reader] = Op(
                kind(gate, "gate", ()), [value], maker.layer, "forward"
            )

    def rewrite(op: Op) -> Sequence[Op]:
        if op not in gates:
            return [op]
        if op.phase == "forward":
            return [op, gates[op]]
        return [Op(_GATED, [op.operands[0], *gates[op].results], op.layer, op.phase)]

    return rewritten(graph, rewrite)


def _keep_sources_only(graph: Graph) -> Graph:
    """In `silu(a) * b`, the backward pass reads `a` anyway, and can work `silu(a)` out again.

    Only as a factor: a second computation may differ in its last bit, which a subtraction of the
    first one's mean would lay bare.
    """
    readers = _later_readers(graph)

    def is_product(op: Op) -> bool:
        match op.primitive, op.operands:
            case Elementwise(expression=expression), (left, right):
                return left.shape == right.shape and expression == _ADJOINT * _SAVED
        return False

    def is_redundant(value: Value) -> bool:
        match value.op:
            case Op(primitive=Elementwise(), operands=(source,), phase="forward"):
                is_kept = source.type == value.type == TensorType(value.shape) and bool(
                    readers.get(source)
                )
                return is_kept and value.type.is_batched and all(map(is_product, readers[value]))
        return False

    redundant = set(filter(is_redundant, readers))
    redundant -= {one for one in redundant if one.op and one.op.operands[0] in redundant}

    def rewrite(op: Op) -> Sequence[Op]:
        for number, value in enumerate(op.operands) if op.phase != "forward" else ():
            if value in redundant and (maker := value.op):
                own, again = op.primitive, maker.primitive
                assert isinstance(own, Elementwise) and isinstance(again, Elementwise)
                inner = again.expression.replacing({variable(0): variable(number)})
                expression = own.expression.replacing({variable(number): inner})
                joined = Elementwise(expression, f"{own.name}_of_{again.name}")
                operands = with_axis(op.operands, number, maker.operands[0])
                op = Op(joined, operands, op.layer, op.phase)
        return [op]

    return rewritten(graph, rewrite) if redundant else graph


def _later_readers(graph: Graph) -> defaultdict[Value, list[Op]]:
    readers: defaultdict[Value, list[Op]] = defaultdict(list)
    for op in graph.ops:
        for operand in op.operands if op.phase != "forward" else ():
            readers[operand.root].append(op)
    return readers


def _slope(op: Op) -> Scalar | None:
    """The op's expression, if it scales an adjoint by a function of one like value."""
    match op.primitive, op.operands:
        case Elementwise(expression, is_adjoint=True), (adjoint, saved):
            return expression if adjoint.type == saved.type else None
    return None


def _gate(op: Op) -> Scalar | None:
    """If the op only passes or blocks an adjoint: what says which, as 1 or 0."""
    slope = _slope(op)
    if not slope or slope.function is not where or slope.operands[1:] != (_ADJOINT, constant(0)):
        return None
    is_open = slope.operands[0].replacing({_SAVED: variable(0)})
    return where(is_open, constant(1, "uint8"), 0)
