"""Stores values in bfloat16 for the products that would round them anyway. No result changes.

That halves their memory, and a product then reads them in place.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from compiler.optimise.graph import Op, Value
from compiler.optimise.kernel import Kernel
from compiler.primitives.base import BFLOAT16, ITEM_BYTES, TensorType
from compiler.primitives.contraction import (
    Convolve,
    ConvolveTransposed,
    Filter,
    ProductSum,
    WeightGradient,
)
from compiler.primitives.elementwise import Elementwise
from compiler.scalar.expression import variable
from compiler.sizes import is_ragged, largest, most_elements
from compiler.targets import Target

# A product rounds its source again for each L2's third of weights. That takes a tenth of its time
# if those are this many outputs, and a copy repays itself after a few such turns.
_OUTPUTS_TO_HIDE_ROUNDING = 128
_TURNS_TO_REPAY_COPY = 4


@dataclass(frozen=True)
class _Rounding(Elementwise):
    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(operands[0].shape, BFLOAT16),)


def round_operands(kernels: Sequence[Kernel], target: Target) -> list[Kernel]:
    if not target.bfloat16:
        return list(kernels)
    readers: defaultdict[Value, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        for root in kernel.read_roots:
            readers[root].append(kernel)
    substitutes: defaultdict[Kernel, dict[Value, Value]] = defaultdict(dict)
    schedule: list[Kernel] = []
    for kernel in kernels:
        ops, writes, copies = list(kernel.ops), list(kernel.writes), []
        for value in kernel.writes:
            rounding = [one for one in readers[value] if _only_rounds(one, value, target)]
            has_epilogue = not kernel.anchor or kernel.anchor.primitive.takes_epilogue
            may_join = has_epilogue and value in kernel.element_writes
            if may_join and rounding == readers[value] and not value.stored_as:
                writes.remove(value)
            elif any(_rounds_often(one, target) for one in rounding):
                # The backward pass should not keep both.
                rounding = [one for one in rounding if one.phase == rounding[0].phase]
            else:
                continue
            op = Op(_Rounding(variable(0), "round", ()), [value], kernel.layer, kernel.phase)
            for reader in rounding:
                substitutes[reader][value] = op.results[0]
            if may_join:
                ops.append(op)
                writes += op.results
            else:
                copies.append(Kernel(value.shape, None, (op,), op.results, op.layer, op.phase))
        if (anchor := kernel.anchor) and kernel in substitutes:
            anchor.operands = tuple(substitutes[kernel].get(one, one) for one in anchor.operands)
        schedule += [replace(kernel, ops=tuple(ops), writes=tuple(writes)), *copies]
    return schedule


def _only_rounds(kernel: Kernel, value: Value, target: Target) -> bool:
    """Whether it reads the value as a factor in bfloat16, and in no other way."""
    uses = sum(one.root is value for op in kernel.ops for one in op.operands)
    if not (kernel.anchor and value.type.is_batched and largest(value.type.columns) % 2 == 0):
        return False
    return uses == sum(one is value for one in _rounded_operands(kernel.anchor, target))


def _rounded_operands(op: Op, target: Target) -> Sequence[Value]:
    for filter, _ in _product_of(op):
        is_plain = filter.groups == 1 and not (filter.depthwise or filter.spanned)
        is_uneven = bool(filter.window) and is_ragged(*op.operands[0].shape)
        if is_plain and not is_uneven and target.takes_pairs(filter.inputs, filter.outputs):
            return op.operands[: op.primitive.fused_operands]
    return ()


def _rounds_often(kernel: Kernel, target: Target) -> bool:
    assert kernel.anchor
    ((filter, is_transposed),) = _product_of(kernel.anchor)
    if filter.window or isinstance(kernel.anchor.primitive, WeightGradient):
        return False
    terms, outputs = (filter.inputs, filter.outputs)[:: -1 if is_transposed else 1]
    at_once = max(target.l2 // 3 // (terms * ITEM_BYTES[BFLOAT16]), target.lanes)
    is_many = most_elements(kernel.domain[:-1]) > 1 and outputs >= _TURNS_TO_REPAY_COPY * at_once
    return is_many and at_once < _OUTPUTS_TO_HIDE_ROUNDING


def _product_of(op: Op) -> Iterator[tuple[Filter, bool]]:
    """Its filter and whether that is transposed, if it is a product with weights."""
    product = op.primitive.deep if isinstance(op.primitive, ProductSum) else op.primitive
    if isinstance(product, Convolve | ConvolveTransposed | WeightGradient):
        yield product.filter, isinstance(product, ConvolveTransposed)
