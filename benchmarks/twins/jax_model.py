"""A network and its training as jitted JAX functions, with images kept channels-last."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpy.typing import NDArray

from benchmarks.twins.jax_layers import ANY_ORDER, CHANNELS_LAST, PYTORCH_ORDER, Call, stored_axes
from benchmarks.twins.jax_scope import sole_loss
from benchmarks.twins.jax_training import mean_loss, optimizer_for
from benchmarks.workload import Batch, training_of
from compiler.network import Input, Network, Node

Tensors = dict[str, Array]
Placed = tuple[Tensors, Array]  # a batch's inputs and target, on the device


class State(NamedTuple):
    trained: Tensors
    fixed: Tensors  # frozen parameters and running statistics
    optimizer: Any
    batches: Array


class JaxTwin:
    def __init__(self, network: Network, parameters: Mapping[str, NDArray[Any]]) -> None:
        self.network = network
        self.optimizer = optimizer_for(training_of(network))
        self.axes = {
            f"{node.path}.{name}": stored_axes(node, name)
            for node in network.nodes
            for name in node.parameters
        }
        self.channels_last = _channels_last_values(network)
        fixed = {name: jnp.array(parameters[name].transpose(at)) for name, at in self.axes.items()}
        trained = {name: fixed.pop(name) for name in network.trained}
        self.state = State(trained, fixed, self.optimizer.init(trained), jnp.int32(0))
        self._step = jax.jit(self._advance, donate_argnums=0)

    def place(self, batch: Batch) -> Placed:
        inputs = {
            source.name: self._ordered(batch.inputs[source.name], False, source)
            for source in self.network.inputs
        }
        return inputs, jnp.asarray(batch.target)

    def step(self, batch: Placed) -> float:
        self.state, loss = self._step(self.state, batch)
        return float(loss)

    def exported(self, tensors: Tensors) -> dict[str, NDArray[Any]]:
        """Parameters, or their gradients, in PyTorch's layout."""
        return {n: np.array(x).transpose(np.argsort(self.axes[n])) for n, x in tensors.items()}

    def loss(self, trained: Tensors, state: State, batch: Placed) -> tuple[Array, Tensors]:
        """The training loss, and what `state.fixed` becomes."""
        output, fixed = self.forward(trained, state, batch[0], training=True)
        loss, scores = sole_loss(self.network)
        return mean_loss(loss, output, batch[1], scores), fixed

    def forward(
        self, trained: Tensors, state: State, inputs: Tensors, training: bool
    ) -> tuple[Array, Tensors]:
        tensors = trained | state.fixed
        values: dict[Input | Node, Array] = {it: inputs[it.name] for it in self.network.inputs}
        for index, node in enumerate(self.network.nodes):
            name = node.layer.name
            is_frozen = name == "batch_norm" and f"{node.path}.weight" not in trained
            own = {key: tensors[f"{node.path}.{key}"] for key in node.parameters}
            key = partial(_dropout_key, state.batches, index)
            call = Call(node, node.layer, own, training and not is_frozen, key)
            sources = [
                self._ordered(values[s], s in self.channels_last, node) for s in node.sources
            ]
            values[node] = (CHANNELS_LAST | ANY_ORDER | PYTORCH_ORDER)[name](call, *sources)
            tensors |= {f"{node.path}.{key}": tensor for key, tensor in own.items()}

        last = self.network.output
        output = self._ordered(values[last], last in self.channels_last, None)
        return output, {name: tensors[name] for name in state.fixed}

    def _advance(self, state: State, batch: Placed) -> tuple[State, Array]:
        differentiated = jax.value_and_grad(self.loss, has_aux=True)
        (loss, fixed), gradients = differentiated(state.trained, state, batch)
        updates, optimizer = self.optimizer.update(gradients, state.optimizer, state.trained)
        trained = optax.apply_updates(state.trained, updates)
        return State(trained, fixed, optimizer, state.batches + 1), loss

    def _ordered(self, x: Any, is_channels_last: bool, reader: Input | Node | None) -> Array:
        """`x` in the order of axes that `reader` works in."""
        if x.ndim < 3 or is_channels_last == (reader in self.channels_last):
            return jnp.asarray(x)
        return jnp.moveaxis(x, -1, 1) if is_channels_last else jnp.moveaxis(x, 1, -1)


def _dropout_key(batches: Array, layer: int) -> Array:
    return jax.random.fold_in(jax.random.key(layer, impl="rbg"), batches)


def _channels_last_values(network: Network) -> set[Input | Node]:
    readers = [node for node in network.nodes if node.layer.name in CHANNELS_LAST]
    inputs = {source for node in readers for source in node.sources if isinstance(source, Input)}
    found: set[Input | Node] = {*readers, *inputs}
    for node in network.nodes:
        follows = all(s in found and len(s.shape) == len(node.shape) for s in node.sources)
        if node.layer.name in ANY_ORDER and follows:
            found.add(node)
    return found
