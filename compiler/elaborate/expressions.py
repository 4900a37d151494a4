"""Evaluates expressions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from compiler import limits
from compiler.diagnostics import Span, suggest
from compiler.elaborate.lengths import is_too_intricate
from compiler.elaborate.report import AlreadyReported, Report
from compiler.layers.arguments import Refusal, Value, any_integer, expected, show
from compiler.layers.base import axis_within
from compiler.layers.functions import COMPARISONS
from compiler.sizes import Shape, Varying
from compiler.syntax import ast

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": lambda left, right: left + right * -1,  # a varying size has no reflected subtraction
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "**": lambda *sides: _power(*sides),
    **{symbol: lambda *sides, test=test: int(test(*sides)) for symbol, test in COMPARISONS.items()},
}
# Those that can be applied to constants anywhere.
FUNCTIONS: dict[str, Callable[..., int | float]] = {
    **{name: getattr(math, name) for name in ("exp", "log", "sqrt", "sin", "cos", "erf")},
    "rsqrt": lambda number: 1 / math.sqrt(number),
    "abs": lambda number: abs(number),
    "minimum": lambda left, right: min(left, right),
    "maximum": lambda left, right: max(left, right),
}
BUILT_IN = {"pi": math.pi, "inf": math.inf}
_OTHER_SPELLINGS = {"True": "true", "False": "false", "same": '"same"'}


@dataclass(frozen=True)
class Evaluator:
    report: Report
    constants: Mapping[str, Value | None]  # None where an error left one unknown
    shape_of: Callable[[ast.Name], Shape] | None = None  # within a model or block
    has_tensor: Callable[[str], bool] = lambda name: False

    def evaluate(self, node: ast.Expression) -> Value:
        self.report.spend(node.span)
        match node:
            case ast.Literal():
                return node.value
            case ast.Name():
                return self._constant(node)
            case ast.List():
                return tuple(map(self._list_item, node.items))
            case ast.Call(callee=ast.Name(text=name)) if name in FUNCTIONS:
                numbers = [self.read(one.value, "this", _read_number) for one in node.arguments]
                return self.call(name, numbers, node.span)
            case ast.Call():
                return self._dim(node)
            case ast.Index():
                self.report.add(node.span, "only a formula can index", "write name = x[0]")
                raise AlreadyReported
            case ast.Arithmetic():
                value = self.evaluate(node.first)
                for symbol, operand in node.rest:
                    value = self.apply(symbol, value, self.evaluate(operand), node.span)
                return value

    def read(self, node: ast.Expression, what: str, reader: Callable[[Value], Any]) -> Any:
        """Evaluate, then check and convert with one of the readers of layer arguments."""
        try:
            return reader(self.evaluate(node))
        except Refusal as refusal:
            self.report.fail(node.span, f"{what} {refusal.message}", refusal.help)

    def call(self, name: str, numbers: Sequence[float], span: Span) -> Value:
        try:
            return FUNCTIONS[name](*numbers)
        except (ArithmeticError, TypeError, ValueError):
            self.report.fail(span, f"cannot compute {name}({', '.join(map(show, numbers))})")

    def _constant(self, name: ast.Name) -> Value:
        if name.text not in self.constants and name.text in BUILT_IN:
            return BUILT_IN[name.text]
        if name.text not in self.constants and not self.report.has_error_at(name.span):
            if self.has_tensor(name.text):
                message = f"`{name.text}` is a value of the model, but this must be a constant"
                rule = "an argument is fixed when the model is built; compute with it in a formula"
                self.report.fail(name.span, message, rule)
            help = suggest(name.text, self.constants, "constants here")
            if "." in name.text:
                help = f'as an argument, a parameter\'s name is quoted: "{name.text}"'
            if name.text in _OTHER_SPELLINGS:
                help = f"write {_OTHER_SPELLINGS[name.text]}"
            help = help or f"define it above: let {name.text} = ..."
            self.report.add(name.span, f"unknown constant `{name.text}`", help)
        value = self.constants.get(name.text)
        if value is None:
            raise AlreadyReported
        if isinstance(value, tuple):
            self.report.spend(name.span, len(value))
        return value

    def _list_item(self, node: ast.Expression) -> Value:
        value = self.evaluate(node)
        if isinstance(value, tuple):
            self.report.fail(node.span, "a list cannot hold another list")
        return value

    def _dim(self, call: ast.Call) -> Value:
        if call.callee.text != "dim":
            message = f"`{call.callee.text}` cannot be called in an expression"
            help = f"the functions of constants are dim, {', '.join(FUNCTIONS)}"
            self.report.fail(call.callee.span, message, help)
        match call.arguments:
            case ast.Argument(name=None, value=ast.Name() as name), ast.Argument(name=None) as axis:
                if self.shape_of is None:
                    self.report.fail(call.span, "`dim` works only inside a model or a block")
                shape = self.shape_of(name)
            case _:
                self.report.fail(call.span, "`dim` takes a name and an axis", "write dim(in, 0)")
        index = self.read(axis.value, "the axis", any_integer)
        try:
            return shape[axis_within(shape, index)]
        except Refusal as refusal:
            self.report.fail(axis.span, refusal.message, refusal.help)

    def apply(self, symbol: str, left: Value, right: Value, span: Span) -> Value:
        for operand in (left, right):
            if isinstance(operand, bool | str | tuple):
                self.report.fail(span, f"`{symbol}` takes numbers, not {show(operand)}")
        if symbol == "@":
            self.report.fail(span, "`@` takes values of the model, not constants")
        if symbol in ("/", "//") and right == 0:
            self.report.fail(span, "division by zero")
        if not stays_a_size(symbol, left, right):
            help = "a varying size can be added and subtracted, or take `*` or `//` a whole number"
            self.report.fail(span, f"cannot compute {show(left)} {symbol} {show(right)}", help)
        try:
            result: int | float | Varying = _OPERATORS[symbol](left, right)
        except (ArithmeticError, ValueError):
            self.report.fail(span, f"cannot compute {show(left)} {symbol} {show(right)}")
        if (_overflows(result) and not {left, right} & {math.inf, -math.inf}) or result != result:
            self.report.fail(span, "the result is too large")
        return result


def _read_number(value: Value) -> Value:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise expected("a number", value)
    return value


def _power(base: float, exponent: float) -> float:
    """Floats go first, since they overflow at once where integers would take for ever."""
    rough = math.pow(base, exponent)
    return base**exponent if isinstance(base + exponent, int) and exponent >= 0 else rough


def stays_a_size(symbol: str, left: Value, right: Value) -> bool:
    varying = isinstance(left, Varying) + isinstance(right, Varying)
    if not varying:
        return True
    if isinstance(left, float) or isinstance(right, float) or symbol not in ("+", "-", "*", "//"):
        return False
    if symbol == "//":
        return isinstance(right, int) and right > 0
    return symbol != "*" or varying == 1


def _overflows(result: int | float | Varying) -> bool:
    if isinstance(result, Varying):
        numbers = (result.constant, *(weight for _, weight in result.terms))
        return is_too_intricate(result) or any(map(_overflows, numbers))
    return abs(result) > limits.INTEGER if isinstance(result, int) else not math.isfinite(result)
