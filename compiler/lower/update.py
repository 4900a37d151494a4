"""The training entries: the adjoint, followed by accumulation or the optimizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

from compiler.lower.function import Trace
from compiler.network import Network
from compiler.primitives.base import Tensor
from compiler.primitives.elementwise import Fill, Formula, add, multiply
from compiler.primitives.reduction import Total
from compiler.scalar.expression import Scalar
from compiler.scalar.functions import at_most, sqrt
from runtime.executors.base import gradient_name, optimizer_name

_RUN = 128


def trained_layers(network: Network) -> dict[str, int]:
    """The number of each trained parameter's node, in source order."""
    return {
        name: number
        for number, node in enumerate(network.nodes)
        for name in (f"{node.path}.{own}" for own in node.parameters)
        if name in network.trained
    }


def trace_step(trace: Trace, network: Network, adjoint: Any) -> None:
    _trace_optimizer(trace, network, _trace_gradients(trace, network, adjoint))


def trace_backward(trace: Trace, network: Network, adjoint: Any) -> None:
    gradients = _trace_gradients(trace, network, adjoint)
    for name, trace.tracer.layer in trained_layers(network).items():
        total = trace.read_like(gradient_name(name), name)
        weight = trace.control("loss_weight")
        trace.write(gradient_name(name), _accumulate(total, gradients[name], weight))


def trace_apply(trace: Trace, network: Network) -> None:
    trace.tracer.phase = "update"
    gradients = {
        name: trace.read_like(gradient_name(name), name) for name in trained_layers(network)
    }
    _trace_optimizer(trace, network, gradients)
    for name, trace.tracer.layer in trained_layers(network).items():
        total = gradients[name]
        trace.write(gradient_name(name), total.beside(Fill(total.shape, 0)))


def _trace_gradients(trace: Trace, network: Network, adjoint: Any) -> dict[str, Tensor]:
    results = trace.inline(adjoint)
    gradients = {name: results.pop(gradient_name(name)) for name in trained_layers(network)}
    for name, value in results.items():
        trace.write(name, value)
    trace.tracer.phase = "update"
    return gradients


def _trace_optimizer(trace: Trace, network: Network, gradients: Mapping[str, Tensor]) -> None:
    training = network.training
    assert training
    layers = trained_layers(network)
    rate, updates = trace.control("lr"), trace.control("updates")
    if training.schedule:
        rate = training.schedule.lower(rate, updates)
    if training.clip_norm is not None:
        squares = [Total()(multiply(gradient, gradient)) for gradient in gradients.values()]
        shrink = _clip_factor(_add_all(squares), limit=training.clip_norm)
    for name, trace.tracer.layer in layers.items():
        gradient = gradients[name]
        if training.clip_norm is not None:
            gradient = multiply(gradient, shrink)
        slot = partial(_read_slot, trace, name)
        weights = trace.read_like(name, name)
        weights, slots = training.optimizer.lower(weights, gradient, slot, rate, updates)
        trace.write(name, weights)
        for slot_name, value in slots.items():
            trace.write(optimizer_name(slot_name, name), value)


def _add_all(terms: Sequence[Tensor]) -> Tensor:
    """Many are added in runs, which keeps the rounding error small."""
    while len(terms) > _RUN:
        terms = [reduce(add, terms[first : first + _RUN]) for first in range(0, len(terms), _RUN)]
    return reduce(add, terms)


def _read_slot(trace: Trace, parameter: str, slot: str) -> Tensor:
    return trace.read_like(optimizer_name(slot, parameter), parameter)


@Formula
def _accumulate(total: Scalar, gradient: Scalar, weight: Scalar) -> Scalar:
    return gradient * weight + total


@Formula
def _clip_factor(squared_norm: Scalar, *, limit: float) -> Scalar:
    return at_most(limit / (sqrt(squared_norm) + 1e-6), 1)
