"""A fused kernel: at most one heavy primitive, with elementwise work before and after it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from compiler.lower.tracer import Phase
from compiler.optimise.graph import Op, Value, needed
from compiler.optimise.scopes import Scope
from compiler.primitives.base import Leaf
from compiler.primitives.reduction import ColumnReduction, RowReduction
from compiler.sizes import Shape


@dataclass(frozen=True, eq=False)
class Kernel:
    """`ops` is all that it computes, in order; it loads any other operand.

    What the anchor's operands depend on is the prologue. The rest is the epilogue, which runs once
    for each element of the domain.
    """

    domain: Shape
    anchor: Op | None
    ops: tuple[Op, ...]
    writes: tuple[Value, ...]
    layer: int | None
    phase: Phase
    starts: Value | None = None  # of the samples, if any of its tensors is ragged
    wave: int | None = None  # the kernels of one do not depend on one another
    scopes: tuple[Scope, ...] = ()  # from the outermost. Neighbours share those that are equal

    @cached_property
    def computed(self) -> frozenset[Value]:
        return frozenset(result for op in self.ops for result in op.results)

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        operands = (operand for op in self.ops for operand in op.operands)
        loaded = dict.fromkeys(value for value in operands if value not in self.computed)
        return (*loaded, self.starts) if self.starts else (*loaded,)

    @cached_property
    def read_roots(self) -> frozenset[Value]:
        return frozenset(value.root for value in self.reads)

    @cached_property
    def column_reductions(self) -> tuple[Op, ...]:
        return tuple(op for op in self.ops if isinstance(op.primitive, ColumnReduction))

    @cached_property
    def row_ops(self) -> tuple[Op, ...]:
        """Those that give one number for each row, which are computed before the row's elements."""
        if not any(isinstance(op.primitive, RowReduction) for op in self.ops):
            return ()
        return tuple(
            op
            for op in self.ops
            if op.results[0].shape == (*self.domain[:-1], 1)
            and not isinstance(op.primitive, Leaf | ColumnReduction)
        )

    @cached_property
    def element_writes(self) -> tuple[Value, ...]:
        """The writes that have one value for each element of the domain."""
        apart = {*self.column_reductions, *self.row_ops}
        own = (one for one in self.writes if one.op is not self.anchor or one.shape == self.domain)
        return tuple(value for value in own if value.op not in apart)

    def sources(self, values: Iterable[Value]) -> Iterator[Value]:
        """What the kernel loads, or makes from nothing, to compute the values."""
        values = list(values)
        ops = needed(self.ops, values)
        yield from (op.results[0] for op in ops if not op.operands)
        operands = (*values, *(operand for op in ops for operand in op.operands))
        yield from (value for value in operands if value not in self.computed)

    def may_overwrite(self, old: Value, new: Value) -> bool:
        """Whether `new` can take the memory of `old`: each element is read only in its place."""
        if old not in self.read_roots:
            return True
        if self.anchor and (caches := self.anchor.primitive.caches):
            pairs = zip(self.anchor.operands[-caches:], self.anchor.results[-caches:], strict=True)
            return (old, new) in pairs
        operands = [*self.anchor.operands] if self.anchor else []
        for value in (
            self.anchor.primitive.read_in_place(self.anchor.operands) if self.anchor else ()
        ):
            operands.remove(value)
        gathered = self.sources(operands)
        return (
            new in self.element_writes
            and old.type == new.type
            and all(value is old for value in self.reads if value.root is old)
            and old not in (*gathered, self.starts)
        )

    def writing(self, writes: Sequence[Value]) -> Kernel:
        """The same kernel, with only the work that these writes need."""
        if len(writes) == len(self.writes):
            return self
        ops = tuple(needed(self.ops, writes))
        anchor = self.anchor if self.anchor in ops else None
        return replace(self, anchor=anchor, ops=ops, writes=tuple(writes))

    def signature(self, slots: Mapping[Value, int]) -> Hashable:
        """Equal for kernels that can share their code, given each value's argument number."""
        values = [*self.reads, *(result for op in self.ops for result in op.results)]
        numbers = {value: number for number, value in enumerate(values)}
        return (
            self.domain,
            tuple((value.type, value.part, slots.get(value)) for value in values),
            tuple((op.primitive, *(numbers[value] for value in op.operands)) for op in self.ops),
        )

    @property
    def name(self) -> str:
        """What it does, in a few words."""
        named = [op for op in self.ops if op.operands] or self.ops
        lead = self.anchor or named[0]
        return "_".join(dict.fromkeys(op.primitive.name for op in (lead, named[-1])))

    @property
    def flops(self) -> int:
        return sum(op.flops for op in self.ops if op.operands)


Schedules = dict[str, list[Kernel]]  # each entry's kernels, in the order that they run
