"""The language's layers, one family to a file. A class that sets `name` is a layer."""

from compiler.layers import (
    activation,
    adapter,
    attention,
    convolution,
    dense,
    embedding,
    functions,
    indexing,
    joining,
    normalization,
    pooling,
    products,
    recurrent,
    reductions,
    shaping,
    sound,
    values,
)
from compiler.layers.base import Layer

__all__ = [
    "LAYERS",
    "activation",
    "adapter",
    "attention",
    "convolution",
    "dense",
    "embedding",
    "functions",
    "indexing",
    "joining",
    "normalization",
    "pooling",
    "products",
    "recurrent",
    "reductions",
    "shaping",
    "sound",
    "values",
]

LAYERS = Layer.kinds()
