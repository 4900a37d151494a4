"""Attention, rotary positions and recurrence as ONNX operators."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from compiler.export.graph import OnnxGraph
from compiler.layers.attention import Attending, Attention, Rotary
from compiler.layers.recurrent import Recurrent
from compiler.sizes import Shape
from runtime.artifact.learned import Tensors

# Which of PyTorch's gates ONNX wants in each place, and the attributes that give PyTorch's sums.
_CELLS = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
}


def attention(layer: Attention, graph: OnnxGraph, x: str, weights: Tensors, shape: Shape) -> str:
    matrices, biases = (np.split(weights[f"in_proj_{kind}"], 3) for kind in ("weight", "bias"))
    projected = [graph.affine(x, *pair) for pair in zip(matrices, biases, strict=True)]
    mixed = attend(layer, graph, projected, [shape])
    return graph.affine(mixed, weights["out_proj.weight"], weights["out_proj.bias"])


def attend(
    layer: Attending, graph: OnnxGraph, sources: Sequence[str], shapes: Sequence[Shape]
) -> str:
    primitive, (q, k, v) = layer.primitive(*shapes), sources

    def by_head(x: str, group: int, last_axes: list[int]) -> str:
        """As [batch, kv_heads, group, ...], so that keys and values broadcast over their group."""
        split = graph.reshape(x, [0, primitive.kv_heads, group, primitive.head_size])
        return graph.apply("Transpose", split, perm=[0, 2, 3, *last_axes])

    scaled = graph.apply("Mul", q, graph.floats(primitive.scale))
    queries = by_head(scaled, primitive.heads // primitive.kv_heads, [1, 4])
    scores = graph.apply("MatMul", queries, by_head(k, 1, [4, 1]))
    if primitive.causal:
        square = graph.sizes(layer.scores(*shapes)[1:])
        blocked = graph.apply("Expand", graph.floats(-np.inf), square)
        scores = graph.apply("Add", scores, graph.apply("Trilu", blocked, graph.integers(1)))
        if primitive.window:
            too_early = graph.apply("Trilu", blocked, graph.integers(-primitive.window), upper=0)
            scores = graph.apply("Add", scores, too_early)
    mixed = graph.apply("MatMul", graph.apply("Softmax", scores), by_head(v, 1, [1, 4]))
    return graph.reshape(graph.apply("Transpose", mixed, perm=[0, 3, 1, 2, 4]), [0, shapes[0][1]])


def rotary(layer: Rotary, graph: OnnxGraph, x: str, shape: Shape) -> str:
    frequencies = layer.frequencies(shape)
    length = graph.apply("Squeeze", graph.sizes(shape[:1]))
    times = graph.apply("Range", graph.integers(0), length, graph.integers(1))
    times = graph.apply("Cast", times, to=onnx.TensorProto.FLOAT)
    column = graph.apply("Unsqueeze", times, graph.integers([1, 2, 3]))
    angles = graph.apply("Mul", column, graph.floats(frequencies))
    pairs = graph.reshape(x, [0, layer.heads, 2, len(frequencies)])
    partners = graph.apply("Gather", pairs, graph.integers([1, 0]), axis=3)
    sines = graph.apply("Mul", graph.apply("Sin", angles), graph.floats([[-1], [1]]))
    kept = graph.apply("Mul", pairs, graph.apply("Cos", angles))
    return graph.reshape(
        graph.apply("Add", kept, graph.apply("Mul", partners, sines)), [0, shape[1]]
    )


def recurrence(layer: Recurrent, graph: OnnxGraph, x: str, weights: Tensors) -> str:
    operator, gate_order, attributes = _CELLS[layer.name]

    def stacked(level: int, *kinds: str) -> str:
        """One row for each direction: these tensors end to end, their gates in ONNX's order."""
        rows = [
            [
                np.split(weights[f"{kind}_l{level}{direction}"], layer.cell.gates)[gate]
                for kind in kinds
                for gate in gate_order
            ]
            for direction in layer.directions
        ]
        return graph.floats([np.concatenate(row) for row in rows])

    steps = graph.apply("Transpose", x, perm=[1, 0, 2])
    for level in range(layer.layers):
        states = graph.apply(
            operator,
            steps,
            stacked(level, "weight_ih"),
            stacked(level, "weight_hh"),
            stacked(level, "bias_ih", "bias_hh"),
            hidden_size=layer.hidden,
            direction="bidirectional" if layer.bidirectional else "forward",
            **attributes,
        )
        # From [T, directions, batch, hidden] to [T, batch, directions * hidden].
        by_sample = graph.apply("Transpose", states, perm=[0, 2, 1, 3])
        steps = graph.reshape(by_sample, [0, len(layer.directions) * layer.hidden])
    return graph.apply("Transpose", steps, perm=[1, 0, 2])
