"""A Relax function as plain Python objects, with common and dead work removed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm import relax

from compiler.lower.function import Lowering
from compiler.lower.tracer import Phase
from compiler.primitives.base import Primitive, TensorType
from compiler.primitives.elementwise import Elementwise, Fill
from compiler.primitives.movement import Reshape
from compiler.primitives.reduction import AxisSum, ColumnReduction, RowReduction
from compiler.scalar.expression import variable
from compiler.sizes import Shape, Size

ADD = Elementwise(variable(0) + variable(1), "add", ())
COPY = Elementwise(variable(0), "copy", ())


class Part(NamedTuple):
    """Where the rows of a view lie among its root's, which have `pitch` columns."""

    pitch: int
    row: Size = 0  # of its first
    column: Size = 0
    wrap: int = 0  # if the root is a ring: its rows
    run: tuple[int, int] | None = None  # it has only so many rows of each so many


@dataclass(eq=False, slots=True)
class Value:
    type: TensorType
    op: Op | None = None
    stored_as: str | None = None  # the name of the tensor that holds it between calls
    viewed: Value | None = None  # its root, unless it is its own
    part: Part | None = None  # unless it is all of its root

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def root(self) -> Value:
        """The value whose memory this one views."""
        return self.viewed or self

    @property
    def is_scattered(self) -> bool:
        """Whether its rows do not simply follow one another in memory."""
        if not (part := self.part):
            return False
        has_gaps = part.pitch != self.type.columns and self.type.elements != self.type.columns
        return bool(part.wrap or part.run or has_gaps)


class Op:
    def __init__(
        self, primitive: Primitive, operands: Sequence[Value], layer: int | None, phase: Phase
    ) -> None:
        self.primitive, self.operands = primitive, tuple(operands)
        self.layer, self.phase = layer, phase
        types = primitive.infer(*(operand.type for operand in operands))
        viewed = operands[0].root if isinstance(primitive, Reshape) else None
        self.results = tuple(Value(type, self, viewed=viewed) for type in types)

    @property
    def flops(self) -> int:
        return self.primitive.flops(*(operand.type for operand in self.operands))


@dataclass
class Graph:
    ops: list[Op]
    reads: dict[str, Value]
    writes: dict[str, Value]


def needed(ops: Sequence[Op], results: Iterable[Value]) -> list[Op]:
    """Those of the ops, which are in order, that the results depend on."""
    wanted, kept = set(results), []
    for op in reversed(ops):
        if not wanted.isdisjoint(op.results):
            wanted.update(op.operands)
            kept.append(op)
    return kept[::-1]


def rewritten(graph: Graph, rewrite: Callable[[Op], Sequence[Op]]) -> Graph:
    """If an op is not among those that take its place, the last of them takes over its results."""
    ops: list[Op] = []
    for op in graph.ops:
        ops += (replacements := rewrite(op))
        if op not in replacements:
            ops[-1].results = op.results
            for result in op.results:
                result.op = ops[-1]
    return Graph(needed(ops, graph.writes.values()), graph.reads, graph.writes)


def only_reduced(graph: Graph) -> set[Value]:
    """Elementwise results that lead to nothing but reductions, and so are never worth storing."""
    otherwise_used = set(graph.writes.values())
    reduced = set()
    for op in reversed(graph.ops):
        result = op.results[0]
        is_plain = isinstance(op.primitive, Elementwise) and result.type.dtype == "float32"
        if is_plain and result not in otherwise_used:
            reduced.add(result)
            otherwise_used.update(value for value in op.operands if value.shape != result.shape)
        elif not isinstance(op.primitive, RowReduction | ColumnReduction | AxisSum):
            otherwise_used.update(op.operands)
    return reduced


def read_function(lowering: Lowering, function: Any) -> Graph:
    names = [variable.name for variable in function.params]
    reads = {name: Value(lowering.stored[name].type, stored_as=name) for name in names}
    known: dict[Any, Any] = dict(zip(function.params, reads.values(), strict=True))
    ops: dict[tuple[Primitive, tuple[Value, ...]], Op] = {}
    layer: int | None = None
    phase: Phase = "forward"

    def read(expression: Any) -> Any:
        nonlocal layer, phase
        if isinstance(expression, relax.Var):
            return known[expression]
        if isinstance(expression, relax.Tuple):
            return tuple(map(read, expression.fields))
        if isinstance(expression, relax.TupleGetItem):
            return read(expression.tuple_value)[expression.index]
        if application := lowering.dialect.application(expression):
            primitive, layer, phase = application.primitive, application.layer, application.phase
        else:
            primitive, phase = _INSERTED_BY_GRADIENT[expression.op.name], "backward"
        operands = () if isinstance(primitive, Fill) else tuple(map(read, expression.args))
        if (primitive, operands) not in ops:
            ops[primitive, operands] = Op(primitive, operands, layer, phase)
        results = ops[primitive, operands].results
        if isinstance(primitive, Reshape) and operands[0].viewed:
            return operands[0].root if operands[0].root.type == results[0].type else results[0]
        if isinstance(primitive, Elementwise) and (copied := primitive.copied) is not None:
            return operands[copied] if operands[copied].type == results[0].type else results[0]
        return results if len(results) > 1 else results[0]

    for binding in function.body.blocks[0].bindings:
        known[binding.var] = read(binding.value)
    written = read(function.body.body)
    writes = dict(zip(map(str, function.attrs["writes"]), written, strict=True))
    return Graph(needed(list(ops.values()), written), reads, writes)


# The ones are the loss's adjoint, and the zeros those of results that nothing differentiates.
_INSERTED_BY_GRADIENT: dict[str, Primitive] = {
    "relax.add": ADD,
    "relax.ones": Fill((), 1),
    "relax.zeros": Fill((), 0),
}
