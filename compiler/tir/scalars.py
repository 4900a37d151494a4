"""Scalar expressions as TIR, on vectors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from compiler.scalar.expression import CAST, VARIABLE, Scalar
from compiler.tir.vector import Vec

_NATIVE: dict[str, Callable[..., Vec]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "<": operator.lt,
    "<=": operator.le,
    "==": Vec.equals,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    ">>": operator.rshift,
    "where": Vec.select,
    "is_nan": Vec.is_nan,
    "abs": Vec.abs,
    "sqrt": Vec.sqrt,
    "floor": lambda x: x.intrinsic("floor"),
    "pow": lambda x, exponent: x.intrinsic("pow", exponent),
    "bounded_exp": Vec.exp,
    "log": Vec.log,
    "log1p_of_fraction": Vec.log1p_of_fraction,
    "tanh": Vec.tanh,
    "sigmoid": Vec.sigmoid,
    "sin": Vec.sin,
    "cos": Vec.cos,
    "erf": Vec.erf,
    "normal_cdf": Vec.normal_cdf,
}


def compute(expression: Scalar, variables: Sequence[Vec]) -> Vec:
    expression = expression.expanded

    def emit(part: Scalar, operands: Sequence[Vec]) -> Vec:
        if part.is_constant:
            return Vec.constant(part.value, part.dtype)
        if part.function is VARIABLE:
            return variables[int(part.value)]
        if part.function is CAST:
            result = operands[0].astype(part.dtype)
        elif part.dtype == "bool":
            # TIR cannot keep a vector of truth values, so each reader compares the numbers again.
            kept = (one if one.dtype == "bool" else one.shared() for one in operands)
            return _NATIVE[part.function.name](*kept)
        else:
            result = _NATIVE[part.function.name](*operands)
        return result.shared() if part in expression.repeated else result

    return expression.fold(emit)
