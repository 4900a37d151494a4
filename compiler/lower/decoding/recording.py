"""One sample's forward pass, as tensors that know what they were made from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple, TypeVar

from compiler.lower.forward import Mode, trace_forward
from compiler.lower.function import Lowering, Trace
from compiler.lower.tracer import ShapeTracer
from compiler.network import Network
from compiler.primitives.base import Primitive, Tensor, TensorType
from compiler.sizes import Varying, evaluate
from runtime.executors.base import input_name, output_name


class Made(NamedTuple):
    primitive: Primitive
    operands: tuple[Tensor, ...]
    layer: int | None


class Recording(ShapeTracer):
    """In evaluation mode, nothing reads any result of a primitive but its first."""

    def __init__(self, lowering: Lowering, network: Network) -> None:
        super().__init__(lowering.dialect, None)
        self.made: dict[Tensor, Made] = {}  # in order
        trace, alone = Trace(lowering, self), replace(network.settings, batch=1)
        trace_forward(trace, replace(network, settings=alone), Mode(False, has_loss=False))
        self.names = {tensor: name for name, tensor in trace.parameters.items()}
        self.tokens = trace.parameters[input_name(network.inputs[0].name)]
        self.outputs = {name: trace.written[output_name(name)] for name in network.outputs}

    def apply(self, primitive: Primitive, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
        results = super().apply(primitive, operands)
        self.made[results[0]] = Made(primitive, tuple(operands), self.layer)
        return results


Sized = TypeVar("Sized", Primitive, TensorType)


def for_one_sample(recorded: Sized) -> Sized:
    """With the number 1 for the batch's size, which layers would have taken for a shared value."""

    def fixed(constant: Any) -> Any:
        if isinstance(constant, Varying):
            return evaluate(constant, lambda length: 1 if length.limit == 1 else length.size)
        return (*map(fixed, constant),) if type(constant) is tuple else constant

    constants = {one.name: fixed(getattr(recorded, one.name)) for one in fields(recorded)}
    changed = {name: one for name, one in constants.items() if one != getattr(recorded, name)}
    return replace(recorded, **changed) if changed else recorded
