"""The training entries: the adjoint, followed by accumulation or the optimizer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from compiler.layers.parameters import Parameter
from compiler.lower.function import Trace
from compiler.network import Network
from compiler.primitives.base import Tensor
from compiler.primitives.elementwise import Fill, Formula, add, affine, multiply
from compiler.primitives.reduction import Total
from compiler.scalar.expression import Scalar, where
from compiler.scalar.functions import at_most, sqrt
from compiler.training.optimizers import Optimizer
from runtime.executors.base import RUN_LENGTH, average_name, gradient_name, optimizer_name

_RUN = 128


def trained_layers(network: Network) -> dict[str, int]:
    """The number of each trained parameter's first node, in source order."""
    numbers: dict[str, int] = {}
    for number, node in enumerate(network.nodes):
        for parameter in node.parameters.values():
            if parameter.is_trained:
                numbers.setdefault(parameter.name, number)
    return numbers


def _each_trained(trace: Trace, network: Network) -> Iterator[str]:
    """What is traced in the loop's body counts as the work of the parameter's layer."""
    for name, number in trained_layers(network).items():
        trace.tracer.layer = number
        yield name


def trace_step(trace: Trace, network: Network, adjoint: Any) -> None:
    _trace_optimizer(trace, network, _trace_gradients(trace, network, adjoint))


def trace_backward(trace: Trace, network: Network, adjoint: Any) -> None:
    gradients = _trace_gradients(trace, network, adjoint)
    for name in _each_trained(trace, network):
        total = trace.read_like(gradient_name(name), name)
        weight = trace.control("loss_weight")
        trace.write(gradient_name(name), _accumulate(total, gradients[name], weight))


def trace_apply(trace: Trace, network: Network) -> None:
    trace.tracer.phase = "update"
    gradients = {
        name: trace.read_like(gradient_name(name), name) for name in trained_layers(network)
    }
    _trace_optimizer(trace, network, gradients)
    for name in _each_trained(trace, network):
        trace.write(gradient_name(name), trace.leaf(Fill(gradients[name].shape, 0)))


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
    rate, updates = trace.control("lr"), trace.control("updates")
    if schedule := training.schedule:
        run_length = [trace.given(RUN_LENGTH, ())] if schedule.needs_run_length else []
        rate = schedule.lower(rate, updates, *run_length)
    if training.clip_norm is not None:
        squares = [Total()(multiply(gradient, gradient)) for gradient in gradients.values()]
        shrink = _clip_factor(_add_all(squares), limit=training.clip_norm)
    for name in _each_trained(trace, network):
        gradient = gradients[name]
        if training.clip_norm is not None:
            gradient = multiply(gradient, shrink)
        optimizer, own_rate = _in_group(training.optimizer, rate, network.parameters[name])
        slot = partial(_read_slot, trace, name)
        weights = trace.read_like(name, name)
        weights, slots = optimizer.lower(weights, gradient, slot, own_rate, updates)
        trace.write(name, weights)
        for slot_name, value in slots.items():
            trace.write(optimizer_name(slot_name, name), value)
        if training.ema is not None:
            average = trace.read_like(average_name(name), name)
            trace.write(average_name(name), _follow(average, weights, updates, decay=training.ema))


def _in_group(optimizer: Optimizer, rate: Tensor, parameter: Parameter) -> tuple[Optimizer, Tensor]:
    lr, weight_decay = parameter.group.lr, parameter.group.weight_decay
    if weight_decay is not None:
        optimizer = replace(optimizer, weight_decay=weight_decay)  # type: ignore[call-arg]
    return optimizer, rate if lr is None else affine(rate, factor=lr / optimizer.lr)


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


@Formula
def _follow(average: Scalar, weights: Scalar, updates: Scalar, *, decay: float) -> Scalar:
    """The first update starts the average, as in PyTorch's `AveragedModel`."""
    return where(updates.equals(0), weights, (weights - average) * (1 - decay) + average)
