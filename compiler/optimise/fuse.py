"""Fusion: decides which kernel computes each op, and in what order kernels run.

Each heavy primitive opens a kernel. An elementwise op or a reduction then goes one of three ways:

- It *joins* the kernel that makes its latest operand, as an epilogue, if their domains agree.
- Failing that it is *inlined*, if it is cheap and reads no more than its result would store:
  every reader computes it again. So a normalised, activated value never reaches memory.
- Failing that it opens a kernel of its own. One without a batch axis, such as an update, runs as
  early as its operands allow, so that gradients do not pile up.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count

from compiler.lower.tracer import Phase
from compiler.optimise.graph import COPY, Graph, Op, Value, needed, only_reduced
from compiler.optimise.kernel import Kernel
from compiler.primitives.base import Leaf, TensorType
from compiler.primitives.elementwise import Elementwise
from compiler.primitives.movement import Reshape
from compiler.primitives.pixels import ReadPixels
from compiler.primitives.reduction import ColumnReduction, RowReduction
from compiler.sizes import Shape

MOST_OPS_IN_KERNEL = 48  # bounds compile time and register pressure
MOST_OPS_INLINED = 8


def fuse(graph: Graph) -> list[Kernel]:
    return _Fuser(graph).run()


@dataclass(eq=False)
class _Group:
    """A kernel that may still grow."""

    order: tuple[int, int]
    domain: Shape
    anchor: Op | None
    layer: int | None
    phase: Phase
    ops: dict[Op, None] = field(default_factory=dict)  # an ordered set

    def kernel(self, writes: Iterable[Value]) -> Kernel:
        writes = tuple(writes)
        ops = tuple(needed(list(self.ops), writes))
        return Kernel(self.domain, self.anchor, ops, writes, self.layer, self.phase)


class _Fuser:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.groups: list[_Group] = []
        self.home: dict[Value, _Group] = {}
        self.inlined: set[Value] = set()
        self.loaders: defaultdict[Value, list[_Group]] = defaultdict(list)
        self.siblings: dict[tuple[int | None, Shape], _Group] = {}
        self.clock = count(1)
        self.only_reduced = only_reduced(graph)
        self.read_once = _read_once(graph)
        self.overwritten = _overwritten(graph)

    def run(self) -> list[Kernel]:
        for op in self.graph.ops:
            match op.primitive:
                case Leaf() | ReadPixels():
                    self.inlined.update(op.results)
                case Reshape():
                    self._store(op.operands[0], op)
                case Elementwise() | RowReduction() | ColumnReduction():
                    self._place_light(op)
                case _:
                    self._place_heavy(op)
        for name, value in self.graph.writes.items():
            self._assign(name, value)
        groups = sorted(self.groups, key=lambda group: group.order)
        return [group.kernel(self._outputs(group)) for group in groups]

    def _outputs(self, group: _Group) -> Iterable[Value]:
        results = (result for op in group.ops for result in op.results)
        own = (value for value in results if self.home.get(value) is group)
        return (value for value in own if value.stored_as or self.loaders[value])

    def _place_heavy(self, op: Op) -> None:
        for operand in op.operands[op.primitive.fused_operands :]:
            self._store(operand, op)
        self._add(self._open(op, op.results[0].shape, anchor=op), op)

    def _place_light(self, op: Op) -> None:
        domain = _domain(op)
        for operand in op.operands:
            if operand.shape != domain and self._leaves([operand]):
                self._store(operand, op)
        result = op.results[0]
        if result in self.only_reduced and len(self._with_inlined(op)) <= MOST_OPS_INLINED:
            self.inlined.add(result)
            return
        host = self._latest(op)
        if host and self._accepts(host, op):
            self._add(host, op)
        elif self._should_inline(op):
            self.inlined.add(result)
        else:
            self._place_alone(op, op)

    def _should_inline(self, op: Op) -> bool:
        result = op.results[0]
        if not isinstance(op.primitive, Elementwise) or op.primitive.is_costly:
            return False
        if result.type.dtype != "float32":  # it exists to be smaller than its operand
            return False
        bulky = [leaf for leaf in self._leaves(op.operands) if leaf.shape == result.shape]
        is_short = len(self._with_inlined(op)) <= MOST_OPS_INLINED
        # Nothing would read an early start on an update, so it waits for its gradient.
        is_early = op.phase == "update" and bool(bulky) and all(leaf.stored_as for leaf in bulky)
        return (
            (result.type.is_batched or (is_early and result.shape != ()))
            and len(bulky) <= 1 + (result in self.read_once)
            and is_short
        )

    def _store(self, value: Value, reader: Op) -> None:
        if value in self.inlined:
            assert value.op
            self.inlined.remove(value)
            self._place_alone(value.op, reader)

    def _place_alone(self, op: Op, reader: Op) -> None:
        """No producer can take the op, but a kernel over the same domain for the same layer may."""
        domain, latest = _domain(op), self._latest(op)
        group = self.siblings.get((reader.layer, domain))
        is_in_time = group and (not latest or latest.order <= group.order)
        is_same_pass = group and (group.phase == "forward") == (reader.phase == "forward")
        if not (group and is_in_time and is_same_pass and self._accepts(group, op)):
            group = self.siblings[reader.layer, domain] = self._open(reader, domain)
            if not TensorType(domain).is_batched:
                group.order = self._just_after(latest)
        self._add(group, op)

    def _accepts(self, group: _Group, op: Op) -> bool:
        if len(group.ops) >= MOST_OPS_IN_KERNEL:
            return False
        if group.anchor and (
            not group.anchor.primitive.takes_epilogue or isinstance(op.primitive, RowReduction)
        ):
            return False
        own = [leaf for leaf in self._leaves(op.operands) if self.home.get(leaf.root) is group]
        if any(
            leaf.op and isinstance(leaf.op.primitive, Reshape | ColumnReduction) for leaf in own
        ):
            return False
        is_row_op = isinstance(op.primitive, Elementwise) and _domain(op) == (*group.domain[:-1], 1)
        return _domain(op) == group.domain or (is_row_op and bool(own))

    def _assign(self, name: str, value: Value) -> None:
        """Have a kernel write straight to the named tensor if that is safe, or else copy to it."""
        old = self.graph.reads.get(name)
        readers = self.loaders[old] if old else []
        home = self.home.get(value.root)
        if home and not value.root.stored_as and all(r.order <= home.order for r in readers):
            kernel = home.kernel(result for op in home.ops for result in op.results)
            if not old or kernel.may_overwrite(old, value.root):
                value.root.stored_as = name
                return
        latest = _last([*readers, home])
        origin = latest or value.op
        layer, phase = (origin.layer, origin.phase) if origin else (None, "forward")
        op = Op(COPY, [value], layer, phase)
        op.results[0].stored_as = name
        group = self._open(op, value.shape)
        if value not in self.inlined:
            group.order = self._just_after(latest)
        self._add(group, op)

    def _open(self, origin: Op, domain: Shape, anchor: Op | None = None) -> _Group:
        self.groups.append(
            _Group((next(self.clock), 0), domain, anchor, origin.layer, origin.phase)
        )
        return self.groups[-1]

    def _just_after(self, group: _Group | None) -> tuple[int, int]:
        return group.order[0] if group else 0, next(self.clock)

    def _add(self, group: _Group, op: Op) -> None:
        for leaf in self._leaves(op.operands):
            if self.home.get(leaf.root) is not group:
                self.loaders[leaf.root].append(group)
        group.ops |= dict.fromkeys(self._with_inlined(op))
        self.home |= dict.fromkeys(op.results, group)

    def _latest(self, op: Op) -> _Group | None:
        """The last kernel that makes an operand, or reads the state that this update leads to."""
        makers = (self.home.get(leaf.root) for leaf in self._leaves(op.operands))
        readers = (group for old in self.overwritten.get(op, ()) for group in self.loaders[old])
        return _last([*makers, *readers])

    def _with_inlined(self, op: Op) -> list[Op]:
        """The op, after the inlined ones that it must compute for itself."""
        inlined = (value.op for value in op.operands if value.op and value in self.inlined)
        return [*dict.fromkeys(inner for own in inlined for inner in self._with_inlined(own)), op]

    def _leaves(self, values: Iterable[Value]) -> list[Value]:
        """The values, with each inlined one replaced by what it is computed from."""
        leaves: dict[Value, None] = {}
        for value in values:
            is_inlined = value.op and value in self.inlined
            leaves |= dict.fromkeys(
                self._leaves(value.op.operands) if value.op and is_inlined else [value]
            )
        return list(leaves)


def _last(groups: Iterable[_Group | None]) -> _Group | None:
    return max(filter(None, groups), key=lambda group: group.order, default=None)


def _read_once(graph: Graph) -> set[Value]:
    """The values that it costs no more to inline than to store, whatever they are made from."""
    uses = Counter([*(value for op in graph.ops for value in op.operands), *graph.writes.values()])
    once = (op.operands[number] for op in graph.ops for number in op.primitive.operands_read_once)
    return {value for value in once if uses[value] == 1}


def _overwritten(graph: Graph) -> dict[Op, set[Value]]:
    """For each op of a parameter's update, the state that the update will overwrite."""
    overwritten: defaultdict[Op, set[Value]] = defaultdict(set)
    for name in graph.writes.keys() & graph.reads.keys():
        if op := graph.writes[name].op:
            overwritten[op].add(graph.reads[name])
    for op in reversed(graph.ops):
        for operand in op.operands if op in overwritten else ():
            if operand.op and operand.op.phase == "update" and operand.shape == _domain(op) != ():
                overwritten[operand.op] |= overwritten[op]
    return dict(overwritten)


def _domain(op: Op) -> Shape:
    is_reduction = isinstance(op.primitive, RowReduction | ColumnReduction)
    return (op.operands if is_reduction else op.results)[0].shape
