"""Reads checkpoints back from the markers in the forward function."""

from __future__ import annotations

from typing import Any

from tvm import relax

from compiler.lower.function import rebuilt
from compiler.lower.tracer import Dialect
from compiler.network import Checkpoint


def take_checkpoints(dialect: Dialect, forward: Any) -> tuple[Any, list[Checkpoint]]:
    """Remove the checkpoint markers, and give the runs of layers that they enclose.

    Left in, they would make `Gradient` copy bindings, which neither nests nor survives fusion.
    Recomputing whole fused kernels instead gives results that are the same to the bit.
    """
    bindings, checkpoints = [], []
    starts: list[int] = []
    next_layer = 0
    unstarted = 0  # checkpoints that are open but have met no layer yet
    for binding in forward.body.blocks[0].bindings:
        value = binding.value
        operator = value.op.name if isinstance(value, relax.Call) else None
        if operator == "relax.grad.start_checkpoint":
            unstarted += 1
        elif operator == "relax.grad.end_checkpoint":
            if unstarted:
                unstarted -= 1
            else:
                checkpoints.append(Checkpoint(starts.pop(), next_layer))
        elif operator and (call := dialect.application(value)) and call.layer is not None:
            starts += [call.layer] * unstarted
            next_layer, unstarted = call.layer + 1, 0
        is_marker = operator and operator.startswith("relax.grad.")
        bindings.append(relax.VarBinding(binding.var, value.args[0]) if is_marker else binding)
    return rebuilt(forward, bindings, forward.body.body), checkpoints
