"""The operators and elementwise functions of formulas."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf
from typing import Any, ClassVar

from compiler.layers.arguments import INT32_MAX
from compiler.layers.pointwise import Pointwise
from compiler.scalar import functions
from compiler.scalar.expression import Scalar, constant, where

ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": functions.power,
}
COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


@dataclass(frozen=True)
class Operator(Pointwise):
    arity = 2
    symbol: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.symbol)

    def formula(self, left: Scalar, right: Scalar) -> Scalar:
        result: Scalar = ARITHMETIC[self.symbol](left, right)
        return result


class Comparison(Operator):
    def takes_indices(self, source: int) -> bool:
        return True

    def formula(self, left: Scalar, right: Scalar) -> Scalar:
        if left.dtype != right.dtype:
            left, right = _in_one_type(left, right)
        if self.symbol in ("==", "!="):
            return where(left.equals(right), self.symbol == "==", self.symbol == "!=")
        return where(COMPARISONS[self.symbol](left, right), 1, 0)


def _in_one_type(*sides: Scalar) -> list[Scalar]:
    """An index is compared with a whole number exactly, however large both are."""
    (number,) = (side for side in sides if side.dtype == "float32")
    if number.is_constant and number.value.is_integer() and abs(number.value) <= INT32_MAX:
        return [constant(side.value, "int32") if side is number else side for side in sides]
    return [side.astype("float32") for side in sides]


class Where(Pointwise):
    name = "where"
    arity = 3

    def takes_indices(self, source: int) -> bool:
        return source == 0

    def formula(self, condition: Scalar, then: Scalar, otherwise: Scalar) -> Scalar:
        if condition.function is where and condition.operands[1:] == (constant(1), constant(0)):
            return where(condition.operands[0], then, otherwise)
        return where(condition.equals(0), otherwise, then)


class Function(Pointwise):
    """Applies the scalar function of its own name."""

    def formula(self, *elements: Scalar) -> Scalar:
        result: Scalar = getattr(functions, self.name)(*elements)
        return result


class Exp(Function):
    name = "exp"


class Log(Function):
    name = "log"


class Sqrt(Function):
    name = "sqrt"


class Rsqrt(Function):
    name = "rsqrt"


class Abs(Pointwise):
    name = "abs"

    def formula(self, x: Scalar) -> Scalar:
        return abs(x)


class Sin(Function):
    name = "sin"


class Cos(Function):
    name = "cos"


class Erf(Function):
    name = "erf"


class Softplus(Function):
    name = "softplus"


class Detach(Function):
    name = "detach"


class Minimum(Function):
    name = "minimum"
    arity = 2


class Maximum(Function):
    name = "maximum"
    arity = 2


class Clamp(Function):
    name = "clamp"
    arity = 3
    source_defaults: ClassVar[Mapping[str, float]] = {"low": -inf, "high": inf}
