"""Random batches for a network, and the arithmetic that a step on one costs."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from compiler.network import Input, Network, Node
from compiler.sizes import Shape, evaluate, largest, most_elements
from compiler.training.settings import Training
from runtime.errors import UserError


class Batch(NamedTuple):
    inputs: dict[str, NDArray[Any]]
    target: NDArray[Any]


def training_of(network: Network) -> Training:
    if network.training is None:
        raise UserError(f"model {network.name} has no train section")
    return network.training


def sole_loss(network: Network) -> tuple[Any, str | None]:
    """The loss, and the activation that it reads past, if any."""
    assert network.objective
    ((node, (_, activation)),) = network.objective.terms.items()
    return node.layer.loss, activation


def sized(shape: Shape, lengths: Mapping[str, int]) -> tuple[int, ...]:
    """A shape at the given lengths; any not given is at its limit."""
    return tuple(evaluate(size, lambda at: lengths.get(at.name, at.limit)) for size in shape)


def draw_batch(
    network: Network, rng: np.random.Generator, samples: int, lengths: Mapping[str, int]
) -> Batch:
    def draw(shape: Shape, classes: int | None) -> NDArray[Any]:
        size = (samples, *sized(shape, lengths))
        if classes is None:
            return rng.standard_normal(size, dtype=np.float32)
        return rng.integers(classes, size=size)

    inputs = {source.name: draw(source.shape, source.index_limit) for source in network.inputs}
    loss, output = sole_loss(network)[0], network.output.shape
    target = draw(loss.target(output)[1], loss.classes(output))
    return Batch(inputs, 1 / (1 + np.exp(target)) if loss.name == "bce" else target)


def forward_flops(network: Network) -> int:
    """The matrix arithmetic of predicting one sample."""
    return 2 * sum(map(_forward_products, network.nodes))


def step_flops(network: Network) -> int:
    """The matrix arithmetic of training on one sample, done plainly and without recomputation."""
    differentiated: set[Input | Node] = set()
    total = 0
    for node in network.nodes:
        is_trained = any(f"{node.path}.{name}" in network.trained for name in node.parameters)
        passes_gradient = not differentiated.isdisjoint(node.sources)
        if is_trained or passes_gradient:
            differentiated.add(node)
        total += _forward_products(node) * (1 + is_trained + passes_gradient)
    return 2 * total


def _forward_products(node: Node) -> int:
    """Multiply-adds per sample."""
    shapes = [parameter.shape for parameter in node.parameters.values()]
    weights = sum(prod(shape) for shape in shapes if len(shape) > 1)
    match node.layer.name:
        case "dense" | "lstm" | "gru":
            return weights * most_elements(node.shape[:-1])
        case "conv1d" | "conv2d":
            return weights * most_elements(node.shape[1:])
        case "conv_transpose2d":
            return weights * most_elements(node.sources[0].shape[1:])
        case "attention":
            return (weights + 2 * most_elements(node.shape)) * largest(node.shape[0])
    return 0
