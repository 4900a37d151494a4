"""The layers that formulas are made of, as ONNX operators."""

from __future__ import annotations

from collections.abc import Sequence
from string import ascii_letters

import numpy as np
from onnx import TensorProto

from compiler.export import scalars
from compiler.export.graph import OnnxGraph
from compiler.layers import indexing, products, reductions, values
from compiler.layers.pointwise import Pointwise
from compiler.network import Node, Source
from compiler.scalar.expression import variable
from runtime.artifact.learned import Tensors

_REDUCTIONS = {
    "sum": "ReduceSum",
    "mean": "ReduceMean",
    "amax": "ReduceMax",
    "logsumexp": "ReduceLogSumExp",
}


def translate(node: Node, graph: OnnxGraph, sources: Sequence[str], weights: Tensors) -> str | None:
    """None for any other layer."""
    match node.layer:
        case Pointwise() as layer:
            elements = (variable(number, one.dtype) for number, one in enumerate(node.sources))
            expression = layer.formula(*elements)
            return scalars.translate(expression, graph, lined_up(node, graph, sources))
        case values.Param():
            return graph.floats(weights[""][None])
        case values.Numbers(value=value):
            return graph.floats([value])
        case values.Dim(size=size):
            return graph.apply("Cast", graph.sizes([size]), to=TensorProto.FLOAT)
        case values.RandnLike():
            return graph.apply("ConstantOfShape", graph.apply("Shape", sources[0]))
        case reductions.Reduction() as layer:
            axes = graph.integers(np.add(layer.axes(node.sources[0].shape), 1))
            options = {"keepdims": int(layer.keepdim), "noop_with_empty_axes": 1}
            return graph.apply(_REDUCTIONS[layer.name], sources[0], axes, **options)
        case indexing.Index() as layer:
            return _index(layer, node, graph, sources[0])
        case products.Product() as layer:
            return _product(layer, node, graph, sources)
    return None


def lined_up(node: Node, graph: OnnxGraph, sources: Sequence[str]) -> list[str]:
    pairs = zip(sources, node.sources, strict=True)
    return [graph.with_rank(value, source, len(node.shape)) for value, source in pairs]


def _index(layer: indexing.Index, node: Node, graph: OnnxGraph, x: str) -> str:
    cuts = layer.cuts(node.sources[0].shape)
    starts = graph.sizes([cut.start for cut in cuts])
    stops = graph.sizes([cut.start + (cut.size - 1) * cut.step + 1 for cut in cuts])
    axes, steps = (
        graph.integers(range(1, len(cuts) + 1)),
        graph.integers([cut.step for cut in cuts]),
    )
    return graph.reshape(
        graph.apply("Slice", x, starts, stops, axes, steps) if cuts else x, node.shape
    )


def _product(layer: products.Product, node: Node, graph: OnnxGraph, sources: Sequence[str]) -> str:
    """Axes of size 1 are left out, since they are the ones that broadcast."""
    *terms, result = layer.equation_for(*(source.shape for source in node.sources))
    samples, letters = ascii_letters[0], ascii_letters[1:]
    lettered = dict(zip(dict.fromkeys("".join(terms)), letters, strict=False))

    def spelled(labels: str, value: Source) -> str:
        kept = (
            lettered[label] for label, size in zip(labels, value.shape, strict=True) if size != 1
        )
        return samples * value.is_batched + "".join(kept)

    def ones(value: Source) -> list[int]:
        axes = [axis for axis, size in enumerate(value.shape, 1) if size == 1]
        return axes if value.is_batched else [0, *axes]

    operands = [
        graph.apply("Squeeze", value, graph.integers(ones(source))) if ones(source) else value
        for value, source in zip(sources, node.sources, strict=True)
    ]
    equation = f"{','.join(map(spelled, terms, node.sources))}->{spelled(result, node)}"
    product = graph.apply("Einsum", *operands, equation=equation)
    return graph.apply("Unsqueeze", product, graph.integers(ones(node))) if ones(node) else product
