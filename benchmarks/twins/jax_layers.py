"""The JAX function for each layer of the language."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.twins.axes import batched_axis, reshaped_sizes
from compiler.network import Node


@dataclass
class Call:
    """One application of a layer. A batch norm leaves its new statistics in `state`."""

    node: Node
    layer: Any
    state: dict[str, Array]
    training: bool
    key: Callable[[], Array]


def stored_axes(node: Node, name: str) -> tuple[int, ...]:
    """The order in which JAX keeps the axes of a PyTorch parameter: kernel, then in, then out."""
    axes = tuple(range(len(node.parameters[name].shape)))
    if node.layer.name in ("embedding", "position_embedding") or vars(node.layer).get("transposed"):
        return axes
    return axes[2:] + axes[:2][::-1]


def _embedding(call: Call, x: Array) -> Array:
    rows, padding = call.state["weight"][x], call.node.layer.padding_row
    return (
        rows
        if padding is None
        else jnp.where(x[..., None] == padding, lax.stop_gradient(rows), rows)
    )


def _affine(x: Array, call: Call, weight: str = "weight", bias: str = "bias") -> Array:
    return _biased(x @ call.state[weight], call, bias)


def _biased(x: Array, call: Call, name: str = "bias") -> Array:
    return x + call.state[name] if name in call.state else x


def _convolve(call: Call, x: Array, kernel: Array, **geometry: Any) -> Array:
    spatial = "HW"[: call.layer.rank]
    convolved = lax.conv_general_dilated(
        x,
        kernel,
        rhs_dilation=call.layer.dilation,
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=call.layer.groups,
        **geometry,
    )
    return _biased(convolved, call)


def _convolution(call: Call, x: Array) -> Array:
    layer = call.layer
    return _convolve(
        call, x, call.state["weight"], window_strides=layer.stride, padding=layer.margins
    )


def _transposed_convolution(call: Call, x: Array) -> Array:
    layer, weight = call.layer, call.state["weight"][::-1, ::-1]
    by_group = weight.reshape(*weight.shape[:3], layer.groups, -1)
    kernel = by_group.swapaxes(2, 4).reshape(*layer.kernel, -1, layer.out)
    padding = [(r - 1 - p,) * 2 for r, p in zip(layer.reach, layer.padding, strict=True)]
    return _convolve(
        call, x, kernel, window_strides=(1, 1), padding=padding, lhs_dilation=layer.stride
    )


def _pool(call: Call, x: Array, start: float, combine: Callable[..., Array]) -> Array:
    layer = call.layer
    padding = [(margin, margin) for margin in (0, *layer.padding, 0)]
    window, stride = (1, *layer.kernel, 1), (1, *layer.stride, 1)
    pooled: Array = lax.reduce_window(x, start, combine, window, stride, padding)
    return pooled


def _max_pool(call: Call, x: Array) -> Array:
    return _pool(call, x, -jnp.inf, lax.max)


def _avg_pool(call: Call, x: Array) -> Array:
    window: int = prod(call.layer.kernel)
    return _pool(call, x, 0.0, lax.add) / window


def _upsample(call: Call, x: Array) -> Array:
    return reduce(lambda y, axis: y.repeat(call.layer.scale, axis), range(1, x.ndim - 1), x)


def _batch_norm(call: Call, x: Array) -> Array:
    state, momentum = call.state, call.layer.momentum
    mean, variance = state["running_mean"], state["running_var"]
    if call.training:
        rows = x.reshape(-1, x.shape[-1])
        mean, variance = rows.mean(0), rows.var(0)
        unbiased = variance * (len(rows) / (len(rows) - 1))
        for name, value in ("running_mean", mean), ("running_var", unbiased):
            state[name] = state[name] + momentum * (value - state[name])
    return _biased((x - mean) * (lax.rsqrt(variance + call.layer.eps) * state["weight"]), call)


def _standardized(call: Call, x: Array, axes: tuple[int, ...]) -> Array:
    variance = x.var(axes, keepdims=True)
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(variance + call.layer.eps)


def _layer_norm(call: Call, x: Array) -> Array:
    return _biased(_standardized(call, x, (-1,)) * call.state["weight"], call)


def _group_norm(call: Call, x: Array) -> Array:
    grouped = x.reshape(len(x), -1, call.layer.groups, x.shape[-1] // call.layer.groups)
    standardized = _standardized(call, grouped, (1, 3)).reshape(x.shape)
    return _biased(standardized * call.state["weight"], call)


def _rms_norm(call: Call, x: Array) -> Array:
    mean_square = jnp.square(x).mean(-1, keepdims=True)
    return x * lax.rsqrt(mean_square + call.layer.eps) * call.state["weight"]


def _dropout(call: Call, x: Array) -> Array:
    if not call.training:
        return x
    keep = 1 - call.layer.p
    return jnp.where(jax.random.bernoulli(call.key(), keep, x.shape), x / keep, 0)


def _attention(call: Call, x: Array) -> Array:
    projected = _affine(x, call, "in_proj_weight", "in_proj_bias")
    query, key, value = jnp.unstack(
        projected.reshape(*x.shape[:2], 3, call.layer.heads, -1), axis=2
    )
    mixed = jax.nn.dot_product_attention(query, key, value, is_causal=call.layer.causal)
    return _affine(mixed.reshape(x.shape), call, "out_proj.weight", "out_proj.bias")


Carry = tuple[Array, ...]  # the hidden state first


def _lstm_cell(carry: Carry, from_input: Array, from_hidden: Array) -> Carry:
    admit, keep, candidate, emit = jnp.split(from_input + from_hidden, 4, -1)
    cell = jax.nn.sigmoid(keep) * carry[1] + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
    return jax.nn.sigmoid(emit) * jnp.tanh(cell), cell


def _gru_cell(carry: Carry, from_input: Array, from_hidden: Array) -> Carry:
    inputs, hiddens = jnp.split(from_input, 3, -1), jnp.split(from_hidden, 3, -1)
    reset, keep = (jax.nn.sigmoid(inputs[gate] + hiddens[gate]) for gate in (0, 1))
    candidate = jnp.tanh(inputs[2] + reset * hiddens[2])
    return (candidate + keep * (carry[0] - candidate),)


def _recurrence(cell: Callable[..., Carry], carried: int, call: Call, x: Array) -> Array:
    start = (jnp.zeros((len(x), call.layer.hidden)),) * carried

    def sweep(steps: Array, suffix: str) -> Array:
        def advance(carry: Carry, from_input: Array) -> tuple[Carry, Array]:
            from_hidden = _affine(carry[0], call, f"weight_hh_{suffix}", f"bias_hh_{suffix}")
            carry = cell(carry, from_input, from_hidden)
            return carry, carry[0]

        projected = _affine(steps, call, f"weight_ih_{suffix}", f"bias_ih_{suffix}")
        return lax.scan(advance, start, projected, reverse=suffix.endswith("reverse"))[1]

    steps = x.swapaxes(0, 1)
    for level in range(call.layer.layers):
        sweeps = [sweep(steps, f"l{level}{direction}") for direction in call.layer.directions]
        steps = jnp.concatenate(sweeps, -1)
    return steps.swapaxes(0, 1)


def _broadcast(operation: Callable[[Array, Array], Array], call: Call, *sources: Array) -> Array:
    rank = len(call.node.shape) + 1
    return reduce(operation, (jnp.expand_dims(x, range(1, 1 + rank - x.ndim)) for x in sources))


def _reshape(call: Call, x: Array) -> Array:
    return x.reshape(reshaped_sizes(call.node)(x.shape))


def _plain(function: Callable[[Array], Any]) -> Callable[..., Array]:
    return lambda call, x: function(x)


Table = dict[str, Callable[..., Array]]

# These take and give [N, ..., C] where PyTorch has [N, C, ...].
CHANNELS_LAST: Table = {
    "conv1d": _convolution,
    "conv2d": _convolution,
    "conv_transpose2d": _transposed_convolution,
    "max_pool1d": _max_pool,
    "max_pool2d": _max_pool,
    "avg_pool1d": _avg_pool,
    "avg_pool2d": _avg_pool,
    "global_avg_pool": lambda call, x: x.mean(range(1, x.ndim - 1)),
    "upsample": _upsample,
    "batch_norm": _batch_norm,
    "group_norm": _group_norm,
    "normalize": lambda call, x: (x - jnp.array(call.layer.mean)) / jnp.array(call.layer.std),
}

# These work in either order, if their sources agree in it and in rank.
ANY_ORDER: Table = {
    "dropout": _dropout,
    "relu": _plain(jax.nn.relu),
    "relu6": _plain(jax.nn.relu6),
    "leaky_relu": lambda call, x: jnp.where(x > 0, x, x * call.layer.slope),
    "gelu": _plain(partial(jax.nn.gelu, approximate=False)),
    "silu": _plain(jax.nn.silu),
    "tanh": _plain(jnp.tanh),
    "sigmoid": _plain(jax.nn.sigmoid),
    "hardswish": _plain(jax.nn.hard_swish),
    "add": partial(_broadcast, jnp.add),
    "mul": partial(_broadcast, jnp.multiply),
}

PYTORCH_ORDER: Table = {
    "dense": lambda call, x: _affine(x, call),
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "embedding": _embedding,
    "position_embedding": lambda call, x: x + call.state["weight"][: x.shape[1]],
    "lstm": partial(_recurrence, _lstm_cell, 2),
    "gru": partial(_recurrence, _gru_cell, 1),
    "attention": _attention,
    "softmax": _plain(jax.nn.softmax),
    "log_softmax": _plain(jax.nn.log_softmax),
    "flatten": _reshape,
    "reshape": _reshape,
    "transpose": lambda call, x: x.transpose(0, *map(batched_axis, call.layer.axes)),
    "mean": lambda call, x: x.mean(batched_axis(call.layer.axis[0])),
    "last": lambda call, x: x[:, -1],
    "concat": lambda call, *parts: jnp.concatenate(parts, batched_axis(call.layer.axis)),
}
