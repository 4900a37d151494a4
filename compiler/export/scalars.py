"""Scalar expressions as ONNX operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from onnx import helper

from compiler.export.graph import OnnxGraph
from compiler.scalar.expression import CAST, VARIABLE, Scalar

# Functions that are one operator. Any other is expanded, unless `_apply` knows it.
_NAMESAKES = {
    "+": "Add",
    "-": "Sub",
    "*": "Mul",
    "/": "Div",
    "<": "Less",
    "<=": "LessOrEqual",
    "==": "Equal",
    "&": "And",
    "|": "Or",
    "where": "Where",
    "is_nan": "IsNaN",
    "abs": "Abs",
    "sqrt": "Sqrt",
    "floor": "Floor",
    "pow": "Pow",
    "exp": "Exp",
    "bounded_exp": "Exp",
    "log": "Log",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "sin": "Sin",
    "cos": "Cos",
    "relu": "Relu",
    "softplus": "Softplus",
    "minimum": "Min",
    "maximum": "Max",
}
_BY_HAND = ("relu6", "leaky_relu")


def translate(expression: Scalar, graph: OnnxGraph, variables: Sequence[str]) -> str:
    expression = expression.expanding(lambda one: one.name not in (*_NAMESAKES, *_BY_HAND))
    known: dict[Scalar, str] = {}

    def value(part: Scalar) -> str:
        """On demand, so that an operand which only helps our own kernels is left out."""
        if part not in known:
            known[part] = (
                variables[part.value] if part.function is VARIABLE else _apply(part, graph, value)
            )
        return known[part]

    return value(expression)


def _apply(part: Scalar, graph: OnnxGraph, value: Callable[[Scalar], str]) -> str:
    if part.is_constant:
        return graph.constant(np.asarray(part.value, part.dtype))
    x, name = value(part.operands[0]), part.function.name
    if part.function is CAST:
        return graph.apply("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(part.dtype)))
    match name:
        case "relu6":
            return graph.apply("Clip", x, graph.floats(0), graph.floats(6))
        case "leaky_relu":
            return graph.apply("LeakyRelu", x, alpha=part.operands[1].value)
        case "erf":
            return graph.apply("Erf", x)
        case "normal_cdf":
            odd = graph.apply("Erf", graph.apply("Div", x, graph.floats(2**0.5)))
            return graph.apply("Mul", graph.apply("Add", odd, graph.floats(1)), graph.floats(0.5))
    return graph.apply(_NAMESAKES[name], *map(value, part.operands))
