"""Describes a network in the terms of meta.json."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from itertools import product
from math import prod
from typing import Any

from compiler.layers.adapter import UP
from compiler.layers.arguments import Configured, show
from compiler.layers.parameters import Group, Parameter
from compiler.layers.sound import LogMel
from compiler.network import Input, Network, Node, Objective, Source, ancestors
from compiler.package.units import Units, ending
from compiler.sizes import Length, Varying, describe_shape, largest
from compiler.training.losses import Contrastive, Term
from compiler.training.settings import Training
from runtime.executors.base import TARGET
from runtime.executors.split import held_parameters


def describe(network: Network) -> dict[str, Any]:
    """The part of meta.json that the spec alone decides."""
    training, objective, units = network.training, network.objective, Units(network)
    read = ancestors([objective.value], network.all_nodes) if objective else set()
    for_loss = read - ancestors(network.outputs.values(), network.nodes)
    activations = dict(objective.terms.values()) if objective else {}
    return {
        "name": network.name,
        "batch": network.batch,
        "precision": network.precision,
        "frozen": network.settings.frozen,
        "seed": network.seed,
        "adapter": _adapter(network),
        "lengths": {
            length.name: {"min": network.least_lengths[length.name], "max": length.limit}
            | ({"per_sample": True} if length.is_per_sample else {})
            for length in input_lengths(network.inputs + _declared_targets(network))
        },
        "inputs": [
            _input(one)
            | _units(one, units)
            | _twin(one, network, units)
            | ({"is_for_loss": True} if one in for_loss else {})
            for one in network.inputs
        ],
        "targets": [
            _input(one) | _units(one, units) | {"ignore_index": one.ignore_index}
            for one in _declared_targets(network)
        ],
        "outputs": [
            {"name": name, "shape": describe_shape(one.shape)}
            | {"origin": units.origin(one), "ending": list(ending(one))}
            | {"heads": sorted(node.path for node in units.heads(one))}
            | ({"activation": activations[one]} if activations.get(one) else {})
            for name, one in network.outputs.items()
        ],
        "pretrained": network.pretrained and _arguments(network.pretrained),
        "data": _sample_rate(network)
        | {name: one for name, one in _arguments(network.data).items() if one is not None},
        "notes": list(network.notes),
        "parameters": [
            {
                "name": name,
                "shape": list(parameter.shape),
                "trained": parameter.is_trained,
                "is_statistic": parameter.is_statistic,
            }
            | ({"split": parameter.split._asdict()} if parameter.split else {})
            | _storage([parameter], network)
            for name, parameter in network.parameters.items()
        ],
        "averages": list(network.averaged),
        "given": {name: list(shape) for name, shape in network.given.items()},
        "layers": list(_layers(network)),
        "training": _training(training, objective, network, units)
        if training and objective
        else None,
    }


def storage_of(meta: Mapping[str, Any]) -> dict[str, str]:
    """As `Network.storage` was."""
    return {one["name"]: one["storage"] for one in held_parameters(meta) if "storage" in one}


def _storage(parameters: Iterable[Parameter], network: Network) -> dict[str, str]:
    """That of any part of them which is not float32."""
    names = (part.name for one in parameters for part in one.parts)
    storage = next(filter(None, map(network.storage.get, names)), None)
    return {"storage": storage} if storage else {}


def input_lengths(inputs: Iterable[Input]) -> dict[Length, tuple[Input, int]]:
    """Each length, with an input and an axis of its samples that give it."""
    return {
        _sole_length(size): (one, axis)
        for one in inputs
        for axis, size in enumerate(one.shape)
        if isinstance(size, Varying)
    }


def _sample_rate(network: Network) -> dict[str, int]:
    """That of a lone input which `log_mel` reads, at a length that nothing has changed."""
    rates = {
        node.layer.rate
        for node in network.nodes
        if isinstance(node.layer, LogMel)
        and [node.sources[0].shape[-1:]] == [one.shape[-1:] for one in network.inputs]
    }
    return {"sample_rate": rates.pop()} if len(rates) == 1 else {}


def _declared_targets(network: Network) -> tuple[Input, ...]:
    return tuple(target for target in network.targets if target.name != TARGET)


def _units(fed: Input, units: Units) -> dict[str, bool]:
    is_raw = fed.dtype == "float32" and units.is_raw(fed)
    return {"is_raw": is_raw, "is_rescaled": units.is_rescaled(fed)}


def _twin(own: Input, network: Network, units: Units) -> dict[str, str]:
    """The first input that other layers take through the same weights, as in a siamese network."""
    readers = units.first_with_weights(own)
    for other in network.inputs[: network.inputs.index(own)]:
        theirs = units.first_with_weights(other)
        pairs = product(readers - theirs, theirs - readers)
        if own.shape == other.shape and any(a.parameters == b.parameters for a, b in pairs):
            return {"twin": other.name}
    return {}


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
            "trained": sum(prod(one.parts[0].shape) for one in own if one.is_trained),
            **({"is_operand": True} if node.role == "operand" else {}),
            **_storage(own, network),
        }


def _adapter(network: Network) -> dict[str, Any] | None:
    if (adapter := network.settings.adapter) is None:
        return None
    ups = (name for name, one in network.parameters.items() if one.is_adapter and name.endswith(UP))
    layers = [name.removesuffix(f".{UP}") for name in ups]
    return {
        "rank": adapter.rank,
        "alpha": adapter.alpha,
        "dropout": adapter.dropout,
        "layers": layers,
    }


def _training(
    training: Training, objective: Objective, network: Network, units: Units
) -> dict[str, Any]:
    implicit = next((one for one in network.targets if one.name == TARGET), None)
    return {
        **_arguments(training),
        "adapter": _adapter(network),
        "loss": _whole_loss(objective),
        "terms": [_term(node, objective.terms[node][0], network) for node in objective.terms],
        "positions": describe_shape(objective.positions),
        "target": implicit
        and {
            "dtype": implicit.dtype,
            "shape": describe_shape(implicit.shape),
            "classes": implicit.index_limit,
            **_units(implicit, units),
        },
        "groups": {
            name: one.group._asdict()
            for name, one in network.parameters.items()
            if one.group != Group()
        },
        "batch_norm_shapes": {
            node.path: describe_shape(node.shape[1:])
            for node in network.nodes
            if node.uses_batch_statistics
        },
    }


def _whole_loss(objective: Objective) -> dict[str, Any]:
    """The mean of a value for each element is a formula like any other."""
    whole = objective.value.layer if isinstance(objective.value, Node) else None
    if not (isinstance(whole, Term) and whole.loss.is_mean):
        return {"name": "formula"}
    arguments = {name: one for name, one in _arguments(whole.loss).items() if name != "reduction"}
    return {"name": whole.name, **arguments}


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
        "class_weights": term.class_weights,
        "divisor": term.divisor,
    }


def _arguments(configured: Configured) -> dict[str, Any]:
    return {field.name: _plain(getattr(configured, field.name)) for field in fields(configured)}


def _plain(value: object) -> object:
    if isinstance(value, Configured):
        return {"name": value.name, **_arguments(value)}
    return list(value) if isinstance(value, tuple) else value
