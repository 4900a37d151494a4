"""Scalar TIR expressions as C. The helpers that they call are in kernels.h."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from tvm import ir, tirx

from compiler.codegen.c.locals import is_scalar, operands
from compiler.plan.program import WORD_BYTES
from compiler.tir.builder import Expr

# Tensors of these types are read as members of a union, and others through memcpy. The arena
# holds each type in turn, so a cast pointer would break C's aliasing rules.
WORD_MEMBERS = {"float32": "f32", "int32": "i32", "uint32": "u32"}

_TYPES = {"float32": "float", "float64": "double", "bool": "int"}
_INFIX = {
    "Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "Mod": "%",
    "LT": "<", "LE": "<=", "GT": ">", "GE": ">=", "EQ": "==", "NE": "!=", "And": "&&", "Or": "||",
    "BitwiseAnd": "&", "BitwiseOr": "|", "BitwiseXor": "^", "LShift": "<<", "RShift": ">>",
}  # fmt: skip
_UNSIGNED_INFIX = _INFIX | {"FloorDiv": "/", "FloorMod": "%"}
_INDEX_HELPERS = {"Min": "least", "Max": "greatest", "FloorDiv": "floor_divide"}
_LIBM = {"cos", "exp", "fabs", "floor", "log", "pow", "sqrt"}


def c_type(dtype: str) -> str:
    return _TYPES.get(dtype, f"{dtype}_t")


def dtype_of(expression: Expr) -> str:
    """Of a value, or of a buffer's elements."""
    dtype = expression.ty.dtype
    return str(dtype.dtype if isinstance(dtype, ir.PrimType) else dtype)


class Expressions:
    def __init__(self, name_of: Callable[[Expr], str]) -> None:
        self.name_of = name_of

    def whole(self, expression: Expr) -> str:
        """Where no operator stands beside it."""
        kind, parts = type(expression).__name__, operands(expression)
        if kind == "LShift" and dtype_of(expression) == "int32":
            # Shifting bits out of a signed number is undefined.
            return "(int32_t)((uint32_t){} << {})".format(*map(self.operand, parts))
        if _is_multiply_add(expression):
            return self._multiply_add(expression.a, expression.b, is_subtracted=kind == "Sub")
        if infix := _infix(expression):
            return f" {infix} ".join(map(self.operand, parts))
        if _is_choice(expression):
            return "{} ? {} : {}".format(*map(self.operand, parts))
        return self.operand(expression)

    def operand(self, expression: Expr) -> str:
        kind = type(expression).__name__
        if _is_multiply_add(expression):
            return self.whole(expression)
        if _infix(expression) or _is_choice(expression):
            return f"({self.whole(expression)})"
        if kind in _INDEX_HELPERS and dtype_of(expression) == "int32":
            return self._invoke(_INDEX_HELPERS[kind], *operands(expression))
        match expression:
            case tirx.Var():
                return self.name_of(expression)
            case tirx.IntImm():
                return _integer(expression.value, dtype_of(expression))
            case tirx.FloatImm():
                return _real(expression.value, dtype_of(expression))
            case tirx.Cast() if dtype_of(expression) == "bool":
                return f"({self.operand(expression.value)} != 0)"
            case tirx.Cast():
                return f"({c_type(dtype_of(expression))}){self.operand(expression.value)}"
            case tirx.Not():
                return f"(!{self.operand(expression.a)})"
            case ir.TensorLoad():
                buffer, index = operands(expression)
                loaded = self.place(buffer, index)
                return loaded or self._invoke(f"load_{dtype_of(buffer)}", buffer, index)
            case ir.Call():
                return self._call(expression)
        raise NotImplementedError(f"no C for {expression}")

    def place(self, buffer: Expr, index: Expr) -> str | None:
        """An element as something to assign to, if its type allows that."""
        name = self.name_of(buffer)
        if buffer.ty.storage_scope == "local":
            return name if is_scalar(buffer) else f"{name}[{self.whole(index)}]"
        member = WORD_MEMBERS.get(dtype_of(buffer))
        return member and f"{name}[{self.whole(index)}].{member}"

    def _multiply_add(self, left: Expr, right: Expr, is_subtracted: bool) -> str:
        second = "-({})" if is_subtracted else "{}"
        if isinstance(right, tirx.Mul):
            parts = second.format(self.whole(right.a)), self.whole(right.b), self.whole(left)
        else:
            parts = self.whole(left.a), self.whole(left.b), second.format(self.whole(right))
        return f"multiply_add({', '.join(parts)})"

    def _call(self, call: Expr) -> str:
        name, (first, *others) = call.op.name.removeprefix("tirx."), call.args
        match name:
            case "call_extern":
                return self._invoke(first.value, *others)
            case "handle_add_byte_offset":
                words, rest = divmod(others[0].value, WORD_BYTES)
                assert not rest, "every tensor starts at a word"
                return f"{self.whole(first)} + {words}" if words else self.whole(first)
            case "reinterpret":
                source, result = WORD_MEMBERS[dtype_of(first)], WORD_MEMBERS[dtype_of(call)]
                return f"(word){{.{source} = {self.whole(first)}}}.{result}"
            case "isnan":
                # It may give any number but 0 for a NaN.
                return f"({self._invoke(name, first)} != 0)"
            case _ if name in _LIBM:
                return self._invoke(name + "f" * (dtype_of(call) == "float32"), *call.args)
        raise NotImplementedError(f"no C for {call}")

    def _invoke(self, function: str, *arguments: Expr) -> str:
        return f"{function}({', '.join(map(self.whole, arguments))})"


def _infix(expression: Expr) -> str | None:
    """C's own division rounds down only where nothing is negative."""
    kind = type(expression).__name__
    is_unsigned = kind in _UNSIGNED_INFIX and dtype_of(expression) == "uint32"
    return (_UNSIGNED_INFIX if is_unsigned else _INFIX).get(kind)


def _is_multiply_add(expression: Expr) -> bool:
    """Only within an expression, so that an op's result is rounded alike in every kernel."""
    is_sum = isinstance(expression, tirx.Add | tirx.Sub) and dtype_of(expression) == "float32"
    return is_sum and any(isinstance(part, tirx.Mul) for part in operands(expression))


def _is_choice(expression: Expr) -> bool:
    is_lazy = isinstance(expression, ir.Call) and expression.op.name.endswith(".if_then_else")
    return is_lazy or isinstance(expression, tirx.Select)


def _integer(value: int, dtype: str) -> str:
    return "INT32_MIN" if value == -(2**31) else f"{value}{'u' * (dtype == 'uint32')}"


def _real(value: float, dtype: str) -> str:
    if not math.isfinite(value):
        return "NAN" if math.isnan(value) else "-" * (value < 0) + "INFINITY"
    # Each prints the fewest digits that give the same number back.
    return f"{np.float32(value)!s}f" if dtype == "float32" else repr(value)
