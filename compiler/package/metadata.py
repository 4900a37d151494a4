"""Describes a network in the terms of meta.json."""

from __future__ import annotations

from dataclasses import fields
from math import prod
from typing import Any

from compiler.layers.arguments import Configured, show
from compiler.layers.normalization import BatchNorm
from compiler.network import Input, Network, Node
from compiler.sizes import Length, Varying, describe_shape
from compiler.training.settings import Training


def describe(network: Network) -> dict[str, Any]:
    """The part of meta.json that the spec alone decides."""
    training = network.training
    return {
        "name": network.name,
        "batch": network.batch,
        "lengths": {
            length.name: {"min": network.least_lengths[length.name], "max": length.limit}
            for length in input_lengths(network)
        },
        "inputs": [_input(one) for one in network.inputs],
        "outputs": [_output(network)],
        "notes": list(network.notes),
        "parameters": [
            {
                "name": name,
                "shape": list(parameter.shape),
                "trained": name in network.trained,
                "is_statistic": parameter.is_statistic,
            }
            for name, parameter in network.parameters.items()
        ],
        "layers": [_layer(node, network) for node in network.nodes],
        "training": _training(training, network) if training else None,
    }


def input_lengths(network: Network) -> dict[Length, tuple[Input, int]]:
    """Each length, with an input and an axis of its samples that give it."""
    return {
        _sole_length(size): (one, axis)
        for one in network.inputs
        for axis, size in enumerate(one.shape)
        if isinstance(size, Varying)
    }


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
    }


def _output(network: Network) -> dict[str, Any]:
    activation = {"activation": network.scores.activation} if network.scores else {}
    return {"shape": describe_shape(network.output.shape), **activation}


def _layer(node: Node, network: Network) -> dict[str, Any]:
    counts = {
        f"{node.path}.{name}": prod(parameter.shape)
        for name, parameter in node.parameters.items()
        if not parameter.is_statistic
    }
    return {
        "path": node.path,
        "layer": node.layer.name,
        "shape": show(node.shape),
        "parameters": sum(counts.values()),
        "trained": sum(count for name, count in counts.items() if name in network.trained),
    }


def _training(training: Training, network: Network) -> dict[str, Any]:
    dtype, shape = training.loss.target(network.output.shape)
    classes = training.loss.classes(network.output.shape)
    return {
        **_arguments(training),
        "target": {"dtype": dtype, "shape": describe_shape(shape), "classes": classes},
        "batch_norm_shapes": {
            node.path: describe_shape(node.shape[1:])
            for node in network.nodes
            if isinstance(node.layer, BatchNorm) and f"{node.path}.weight" in network.trained
        },
    }


def _arguments(configured: Configured) -> dict[str, Any]:
    return {field.name: _plain(getattr(configured, field.name)) for field in fields(configured)}


def _plain(value: object) -> object:
    if isinstance(value, Configured):
        return {"name": value.name, **_arguments(value)}
    return list(value) if isinstance(value, tuple) else value
