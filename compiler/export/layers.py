"""Each layer, in evaluation mode, as ONNX operators."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np
from numpy.typing import ArrayLike

from compiler import layers
from compiler.export import formulas, sequences, sound
from compiler.export.graph import OnnxGraph
from compiler.layers.adapter import Adapted
from compiler.network import Node
from runtime.artifact.learned import Tensors


def translate(node: Node, graph: OnnxGraph, sources: Sequence[str], weights: Tensors) -> str:
    """Add a node's operators to the graph, and return its value."""
    if result := formulas.translate(node, graph, sources, weights):
        return result
    layer, x, rank = node.layer, sources[0], len(node.sources[0].shape)
    match layer:
        case layers.activation.Softmax():
            operator = (
                "LogSoftmax" if isinstance(layer, layers.activation.LogSoftmax) else "Softmax"
            )
            return graph.apply(operator, x, axis=layer.axis % rank + 1)
        case layers.activation.Dropout():
            return x

        case layers.dense.Dense():
            weight = layer.merged(weights) if isinstance(layer, Adapted) else weights["weight"]
            return graph.affine(x, weight.T if layer.transposed else weight, weights.get("bias"))
        case layers.convolution.Convolution():
            return _convolution(layer, graph, x, weights)
        case layers.embedding.Embedding():
            return graph.apply("Gather", graph.floats(weights["weight"]), x)
        case layers.embedding.PositionEmbedding():
            table, start = graph.floats(weights["weight"]), graph.integers([0])
            rows = graph.apply("Slice", table, start, graph.sizes(node.shape[:1]))
            return graph.apply("Add", x, rows)
        case layers.attention.Attention():
            return sequences.attention(layer, graph, x, weights, node.shape)
        case layers.attention.Attend():
            return sequences.attend(layer, graph, sources, [one.shape for one in node.sources])
        case layers.attention.Rotary():
            return sequences.rotary(layer, graph, x, node.shape)
        case layers.recurrent.Recurrent():
            return sequences.recurrence(layer, graph, x, weights)
        case layers.sound.LogMel():
            return sound.log_mel(layer, graph, x, node.sources[0].shape, node.shape)

        case layers.pooling.Pool():
            return _pool(layer, graph, x)
        case layers.pooling.GlobalAvgPool():
            return graph.apply("Flatten", graph.apply("GlobalAveragePool", x))
        case layers.pooling.Upsample():
            return _upsample(layer, graph, x, rank)

        case layers.normalization.BatchNorm():
            tensors = map(graph.floats, weights.values())  # PyTorch's order is ONNX's
            return graph.apply("BatchNormalization", x, *tensors, epsilon=layer.eps)
        case layers.normalization.RmsNorm():  # a kind of LayerNorm, so it comes first
            return graph.apply(
                "Mul", _unit_rms(graph, x, layer.eps), graph.floats(weights["weight"])
            )
        case layers.normalization.LayerNorm():
            tensors = map(graph.floats, weights.values())
            return graph.apply("LayerNormalization", x, *tensors, epsilon=layer.eps)
        case layers.normalization.GroupNorm():
            return _group_norm(layer, graph, x, weights, rank)
        case layers.normalization.Normalize():
            centred = graph.apply("Sub", x, _per_channel(graph, layer.mean, rank))
            return graph.apply("Div", centred, _per_channel(graph, layer.std, rank))

        case layers.shaping.Flatten() | layers.shaping.Reshape():
            return graph.reshape(x, node.shape)
        case layers.shaping.Transpose():
            return graph.apply("Transpose", x, perm=[0, *(axis + 1 for axis in layer.axes)])
        case layers.shaping.Last():
            return graph.apply("Gather", x, graph.integers(-1), axis=1)

        case layers.joining.Concat():
            return graph.apply("Concat", *sources, axis=layer.axis % rank + 1)
        case layers.joining.Add() | layers.joining.Mul():
            operator = "Add" if isinstance(layer, layers.joining.Add) else "Mul"
            return reduce(partial(graph.apply, operator), formulas.lined_up(node, graph, sources))
    raise NotImplementedError(f"`{layer.name}` has no ONNX form")


def _convolution(
    layer: layers.convolution.Convolution, graph: OnnxGraph, x: str, weights: Tensors
) -> str:
    before, after = zip(*layer.margins, strict=True)
    return graph.apply(
        "ConvTranspose" if isinstance(layer, layers.convolution.ConvTranspose2d) else "Conv",
        x,
        *map(graph.floats, weights.values()),
        kernel_shape=layer.kernel,
        strides=layer.stride,
        pads=before + after,
        dilations=layer.dilation,
        group=layer.groups,
    )


def _pool(layer: layers.pooling.Pool, graph: OnnxGraph, x: str) -> str:
    window = {"kernel_shape": layer.kernel, "strides": layer.stride, "pads": layer.padding * 2}
    if isinstance(layer, layers.pooling.MaxPool):
        return graph.apply("MaxPool", x, **window)
    return graph.apply("AveragePool", x, count_include_pad=1, **window)


def _upsample(layer: layers.pooling.Upsample, graph: OnnxGraph, x: str, rank: int) -> str:
    scales = graph.floats([1, 1, *[layer.scale] * (rank - 1)])
    return graph.apply("Resize", x, "", scales, mode="nearest")


def _unit_rms(graph: OnnxGraph, x: str, eps: float) -> str:
    """x over its root mean square along the last axis."""
    square = graph.apply("ReduceMean", graph.apply("Mul", x, x), graph.integers([-1]))
    return graph.apply("Div", x, graph.apply("Sqrt", graph.apply("Add", square, graph.floats(eps))))


def _group_norm(
    layer: layers.normalization.GroupNorm, graph: OnnxGraph, x: str, weights: Tensors, rank: int
) -> str:
    # ONNX's own GroupNormalization has a weight per group before opset 21, not one per channel.
    groups = graph.reshape(x, [layer.groups, -1])
    centred = graph.apply("Sub", groups, graph.apply("ReduceMean", groups, graph.integers([-1])))
    normal = graph.apply("Reshape", _unit_rms(graph, centred, layer.eps), graph.apply("Shape", x))
    scaled = graph.apply("Mul", normal, _per_channel(graph, weights["weight"], rank))
    return graph.apply("Add", scaled, _per_channel(graph, weights["bias"], rank))


def _per_channel(graph: OnnxGraph, values: ArrayLike, rank: int) -> str:
    return graph.floats(np.reshape(values, (-1, *[1] * (rank - 1))))
