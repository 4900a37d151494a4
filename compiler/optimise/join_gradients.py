"""Takes both gradients of a small depthwise convolution in one pass.

Either alone does too little arithmetic for the memory that it reads, and they read the same.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from compiler.optimise.graph import COPY, Graph, Op, rewritten
from compiler.primitives.contraction import ConvolveTransposed, DepthwiseBack, WeightGradient
from compiler.sizes import is_ragged
from compiler.targets import Target

_MOST_TAPS = 9  # with more, the weights alone would crowd 16 registers
_MOST_PHASES = 4  # of the strides, each of which has its own copy of the epilogue


def is_small_depthwise(op: Op, target: Target) -> bool:
    """Of a product with weights: whether a vector's whole window stays in registers."""
    filter = getattr(op.primitive, "filter", None)
    if not (filter and filter.depthwise and target.backend != "cuda"):
        return False
    return (
        1 < filter.taps <= _MOST_TAPS
        and prod(slide.stride for slide in filter.window) <= _MOST_PHASES
        and op.operands[0].type.is_batched
        and not is_ragged(*op.operands[0].shape, *op.results[0].shape)
    )


def join_gradients(graph: Graph, target: Target) -> Graph:
    if target.is_microcontroller:
        return graph  # the joined kernel stores its weights' gradient, and RAM is scarcer than time
    backward = [op for op in graph.ops if op.phase == "backward" and is_small_depthwise(op, target)]
    of_weights = {
        (op.layer, op.primitive, op.operands[1]): op
        for op in backward
        if isinstance(op.primitive, WeightGradient)
    }
    replaced: dict[Op, Sequence[Op]] = {}
    for op in backward:
        if not isinstance(op.primitive, ConvolveTransposed):
            continue
        (y, weights), filter = op.operands, op.primitive.filter
        if other := of_weights.pop((op.layer, WeightGradient(filter), y), None):
            both = Op(DepthwiseBack(filter), [y, other.operands[0], weights], op.layer, op.phase)
            for_x, for_weights = (Op(COPY, [one], op.layer, op.phase) for one in both.results)
            replaced |= {op: [both, for_x], other: [for_weights]}
    return rewritten(graph, lambda op: replaced.get(op, [op])) if replaced else graph
