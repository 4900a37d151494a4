"""Random batches for a network, and the arithmetic that a step on one costs."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from compiler.layers.products import Product
from compiler.network import Input, Network, Node, ancestors
from compiler.sizes import Shape, evaluate, largest, lengths_in, most_elements
from compiler.training.settings import Training
from runtime.errors import UserError
from runtime.executors.base import TARGET

_COMPARED_INDICES = 4  # the values of an i32 input that only comparisons read


class Batch(NamedTuple):
    """The arguments of `Model.step`."""

    inputs: dict[str, Any]  # arrays, or lists of samples
    target: Any  # an array if it is implicit, a dict if they are declared, or None

    @property
    def feeds(self) -> dict[str, Any]:
        """The inputs and then the targets, by name."""
        is_implicit = isinstance(self.target, np.ndarray | list)
        return self.inputs | ({TARGET: self.target} if is_implicit else self.target or {})

    @property
    def is_ragged(self) -> bool:
        return any(isinstance(fed, list) for fed in self.feeds.values())


def training_of(network: Network) -> Training:
    if network.training is None:
        raise UserError(f"model {network.name} has no train section")
    return network.training


def sized(shape: Shape, lengths: Mapping[str, int]) -> tuple[int, ...]:
    """A shape at the given lengths; any not given is at its limit."""
    return tuple(evaluate(size, lambda at: lengths.get(at.name, at.limit)) for size in shape)


def draw_batch(
    network: Network, rng: np.random.Generator, samples: int, lengths: Mapping[str, Any]
) -> Batch:
    """A length that is a list has a value for each sample, and gives lists of samples."""
    listed = {name: own for name, own in lengths.items() if isinstance(own, list)}

    def draw(fed: Input) -> Any:
        if not any(one.name in listed for size in fed.shape for one in lengths_in(size)):
            return draw_array(fed, (samples, *sized(fed.shape, lengths)))
        each = ({name: own[number] for name, own in listed.items()} for number in range(samples))
        return [draw_array(fed, sized(fed.shape, {**lengths, **own})) for own in each]

    def draw_array(fed: Input, size: tuple[int, ...]) -> NDArray[Any]:
        if fed.dtype == "int32":
            return rng.integers(fed.index_limit or _COMPARED_INDICES, size=size)
        values = rng.standard_normal(size, dtype=np.float32)
        return 1 / (1 + np.exp(values)) if fed.is_probability else values

    inputs = {fed.name: draw(fed) for fed in network.inputs}
    targets = {fed.name: draw(fed) for fed in network.targets}
    return Batch(inputs, targets.get(TARGET, targets or None))


def forward_flops(network: Network) -> int:
    """The matrix arithmetic of predicting one sample."""
    needed = ancestors(network.outputs.values(), network.nodes)
    return 2 * sum(map(_forward_products, filter(needed.__contains__, network.nodes)))


def step_flops(network: Network) -> int:
    """The matrix arithmetic of training on one sample, done plainly and without recomputation."""
    differentiated: set[Input | Node] = set()
    total = 0
    for node in network.all_nodes:
        is_trained = any(parameter.is_trained for parameter in node.parameters.values())
        gradients = sum(
            source in differentiated and node.layer.passes_gradient(place)
            for place, source in enumerate(node.sources)
        )
        if is_trained or gradients:
            differentiated.add(node)
        total += _forward_products(node) * (1 + min(is_trained + gradients, 2))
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
        case "attend":
            return 2 * most_elements(node.shape) * largest(node.sources[1].shape[0])
        case "@" | "einsum" if isinstance(node.layer, Product):
            left, right = (source.shape for source in node.sources)
            labels = "".join(node.layer.equation_for(left, right)[:2])
            return prod(dict(sorted(zip(labels, map(largest, left + right), strict=True))).values())
    return 0
