"""Describes a network in the terms of meta.json."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import fields
from itertools import product
from math import prod
from typing import Any

from compiler.layers.activation import Activation
from compiler.layers.arguments import Configured, show
from compiler.layers.joining import Concat
from compiler.layers.parameters import Parameter
from compiler.layers.pointwise import Pointwise
from compiler.layers.values import Numbers
from compiler.network import Input, Network, Node, Objective, Source
from compiler.sizes import Length, Varying, describe_shape, largest
from compiler.training.losses import Contrastive, Term
from compiler.training.settings import Training
from runtime.executors.base import TARGET


def describe(network: Network) -> dict[str, Any]:
    """The part of meta.json that the spec alone decides."""
    training, objective, raw = network.training, network.objective, _raw_values(network)
    activations = dict(objective.terms.values()) if objective else {}
    return {
        "name": network.name,
        "batch": network.batch,
        "precision": network.precision,
        "seed": network.seed,
        "lengths": {
            length.name: {"min": network.least_lengths[length.name], "max": length.limit}
            for length in input_lengths(network.inputs + _declared_targets(network))
        },
        "inputs": [
            _input(one) | {"is_raw": one in raw} | _twin(one, network) for one in network.inputs
        ],
        "targets": [
            _input(one) | {"ignore_index": one.ignore_index} for one in _declared_targets(network)
        ],
        "outputs": [
            {"name": name, "shape": describe_shape(one.shape)}
            | ({"activation": activations[one]} if activations.get(one) else {})
            for name, one in network.outputs.items()
        ],
        "pretrained": network.pretrained and _arguments(network.pretrained),
        "data": {name: one for name, one in _arguments(network.data).items() if one is not None},
        "notes": list(network.notes),
        "parameters": [
            {
                "name": name,
                "shape": list(parameter.shape),
                "trained": parameter.is_trained,
                "is_statistic": parameter.is_statistic,
            }
            for name, parameter in network.parameters.items()
        ],
        "averages": list(network.averaged),
        "given": {name: list(shape) for name, shape in network.given.items()},
        "layers": list(_layers(network)),
        "training": _training(training, objective, network) if training and objective else None,
    }


def input_lengths(inputs: Iterable[Input]) -> dict[Length, tuple[Input, int]]:
    """Each length, with an input and an axis of its samples that give it."""
    return {
        _sole_length(size): (one, axis)
        for one in inputs
        for axis, size in enumerate(one.shape)
        if isinstance(size, Varying)
    }


def _declared_targets(network: Network) -> tuple[Input, ...]:
    return tuple(target for target in network.targets if target.name != TARGET)


def _raw_values(network: Network) -> set[Source]:
    """Those whose scale matters to a formula or a loss that reads them."""
    raw: set[Source] = set()
    for node in reversed(network.all_nodes):
        layer = node.layer
        if layer.only_rearranges or isinstance(layer, Concat):
            is_raw = node in raw
        else:
            is_function = isinstance(layer, Pointwise) and not isinstance(layer, Activation)
            is_raw = node.role != "layer" or is_function
        raw.update(node.sources if is_raw else ())
    return raw


def _twin(own: Input, network: Network) -> dict[str, str]:
    """The first input that other layers take through the same weights, as in a siamese network."""
    readers = _first_with_weights(own, network)
    for other in network.inputs[: network.inputs.index(own)]:
        theirs = _first_with_weights(other, network)
        pairs = product(readers - theirs, theirs - readers)
        if own.shape == other.shape and any(a.parameters == b.parameters for a, b in pairs):
            return {"twin": other.name}
    return {}


def _first_with_weights(source: Input, network: Network) -> set[Node]:
    reached: set[Source] = {source}
    readers: set[Node] = set()
    for node in network.nodes:
        if not reached.isdisjoint(node.sources):
            (readers if node.parameters else reached).add(node)
    return readers


def _sole_length(size: Varying) -> Length:
    ((length, _),) = size.terms
    assert isinstance(length, Length), "an input's varying axis is a plain length"
    return length


def _input(one: Input) -> dict[str, Any]:
    return {
        "name": one.name,
        "dtype": one.dtype,
        "shape": [size if isinstance(size, int) else _sole_length(size).name for size in one.shape],
        "index_limit": one.index_limit,
        "is_probability": one.is_probability,
    } | ({"column_limits": _column_limits(one)} if any(one.limits) else {})


def _column_limits(one: Input) -> list[list[int]]:
    """For each run of columns: its start, stop and step, and its limit."""
    limits = ((run or range(largest(one.shape[-1])), limit) for run, limit in one.limits.items())
    return [[run.start, run[-1] + 1, run.step, limit] for run, limit in limits]


def _layers(network: Network) -> Iterator[dict[str, Any]]:
    """A shared parameter counts for its first user."""
    counted: set[Parameter] = set()
    for node in network.nodes:
        own = [one for one in node.parameters.values() if not (one.is_statistic or one in counted)]
        counted.update(own)
        yield {
            "path": node.path,
            "layer": node.title,
            "shape": show(node.shape),
            "parameters": sum(prod(one.shape) for one in own),
            "trained": sum(prod(one.shape) for one in own if one.is_trained),
        } | ({"is_operand": True} if node.role == "operand" else {})


def _training(training: Training, objective: Objective, network: Network) -> dict[str, Any]:
    implicit = next((one for one in network.targets if one.name == TARGET), None)
    whole = objective.value.layer if isinstance(objective.value, Node) else None
    return {
        **_arguments(training),
        "loss": _plain(whole.loss) if isinstance(whole, Term) else {"name": "formula"},
        "terms": [_term(node, objective.terms[node][0], network) for node in objective.terms],
        "target": implicit
        and {
            "dtype": implicit.dtype,
            "shape": describe_shape(implicit.shape),
            "classes": implicit.index_limit,
        },
        "groups": {
            name: one.group._asdict()
            for name, one in network.parameters.items()
            if one.group != (None, None)
        },
        "batch_norm_shapes": {
            node.path: describe_shape(node.shape[1:])
            for node in network.nodes
            if node.uses_batch_statistics
        },
    }


def _is_rescaled(value: Source) -> bool:
    """Whether its formula ends in arithmetic with constants, which may give it any scale."""
    while isinstance(value, Node) and value.layer.only_rearranges:
        value = value.sources[0]
    operands = value.sources if isinstance(value, Node) else ()
    return any(isinstance(one, Node) and isinstance(one.layer, Numbers) for one in operands)


def _term(node: Node, scored: Source, network: Network) -> dict[str, Any]:
    term, target = node.layer, node.sources[1]
    assert isinstance(term, Term)
    outputs = (name for name, output in network.outputs.items() if output is scored)
    is_paired = isinstance(term.loss, Contrastive)
    return {
        "name": term.name,
        **_arguments(term.loss),
        "target": target.name if isinstance(target, Input) and not is_paired else None,
        "output": None if is_paired else next(outputs, None),
        "is_rescaled": _is_rescaled(scored),
        "class_weights": term.class_weights,
        "divisor": term.divisor,
    }


def _arguments(configured: Configured) -> dict[str, Any]:
    return {field.name: _plain(getattr(configured, field.name)) for field in fields(configured)}


def _plain(value: object) -> object:
    if isinstance(value, Configured):
        return {"name": value.name, **_arguments(value)}
    return list(value) if isinstance(value, tuple) else value
