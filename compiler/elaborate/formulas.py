"""Turns a formula into nodes, one for each operation. Its constant parts are evaluated."""

from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from itertools import count
from typing import TypeGuard

from compiler import limits
from compiler.diagnostics import Span, did_you_mean
from compiler.elaborate.calls import construct
from compiler.elaborate.expressions import BUILT_IN, FUNCTIONS, stays_a_size
from compiler.elaborate.graph import NetworkDraft
from compiler.elaborate.report import AlreadyReported
from compiler.elaborate.scopes import Path, Scope
from compiler.layers import LAYERS
from compiler.layers.arguments import (
    Refusal,
    Value,
    any_integer,
    any_number,
    whole,
)
from compiler.layers.base import Layer
from compiler.layers.functions import COMPARISONS, Comparison, Operator
from compiler.layers.indexing import Index, Subscript
from compiler.layers.indexing import Span as Run
from compiler.layers.products import MatMul
from compiler.layers.values import Dim, Numbers, Param
from compiler.network import Input, Node, Source
from compiler.sizes import Size, Varying
from compiler.syntax import ast
from compiler.training.losses import Loss

Operand = Source | Value

_PYTORCH_FUNCTIONS = {
    "max": "write amax(x) for the greatest element, or maximum(a, b) for the greater of two",
    "min": "write -amax(-x) for the least element, or minimum(a, b) for the lesser of two",
    "pow": "write x ** y",
    "square": "write x ** 2",
    "matmul": "write a @ b",
    "cat": "write concat(a, b, axis=0)",
    "clip": "write clamp(x, low, high)",
}
_ATTRIBUTES = {
    "T": "write transpose({}, [1, 0])",
    "mT": "write transpose({}, [1, 0]), with every axis in its new order",
    "shape": "write dim({}, AXIS)",
}


class Formula:
    """Reads one. Only its outermost operation gets the statement's own path."""

    def __init__(
        self, graph: NetworkDraft, scope: Scope, path: Path, blocks: Container[str] = ()
    ) -> None:
        self.graph, self.scope, self.report = graph, scope, scope.report
        self._path, self._blocks = path, blocks
        self._numbers = count(1)
        self._depth = 0

    def read(self, node: ast.Expression) -> Source:
        return self.as_source(self._operand(node), node.span)

    def add(self, layer: Layer, sources: Sequence[Source], written: Span | ast.Call) -> Node:
        """The depth is 1 while the outermost operation is made, and 0 after it."""
        if self._depth <= 1 and (sources or not self._depth or isinstance(layer, Param)):
            return self.graph.apply(self._path, layer, sources, written, "formula")
        return self.add_operand(layer, sources, written)

    def add_operand(
        self, layer: Layer, sources: Sequence[Source], written: Span | ast.Call
    ) -> Node:
        name = f"{self._path.layer}#{next(self._numbers)}"
        return self.graph.apply(Path(name, name), layer, sources, written, "operand")

    def source(self, node: ast.Expression) -> Source:
        """Where only a tensor makes sense, a label goes before a constant of the same name."""
        if isinstance(node, ast.Name) and self.scope.has_tensor(node.text):
            return self._tensor(node)
        return self.as_source(self._operand(node), node.span)

    def as_source(self, operand: Operand, span: Span) -> Source:
        if isinstance(operand, Input | Node):
            return operand
        if isinstance(operand, Varying):
            return self.add(Dim(operand), (), span)
        try:
            numbers = (*map(_number, operand),) if isinstance(operand, tuple) else _number(operand)
            if numbers == ():
                raise Refusal("must not be an empty list")
        except Refusal as refusal:
            self.report.fail(span, f"a formula's constant {refusal.message}", refusal.help)
        return self.add(Numbers(numbers), (), span)

    def _operand(self, node: ast.Expression) -> Operand:
        self.report.spend(node.span)
        if self._depth == limits.FORMULA_DEPTH:
            message = f"this formula nests deeper than the limit of {limits.FORMULA_DEPTH}"
            self.report.fail(node.span, message, "give some of its parts names of their own")
        self._depth += 1
        try:
            match node:
                case ast.Name():
                    return self._named(node)
                case ast.Arithmetic():
                    return self._arithmetic(node)
                case ast.Call():
                    return self._call(node)
                case ast.Index():
                    layer = Index(tuple(map(self._subscript, node.subscripts)))
                    return self.add(layer, [self.source(node.value)], node.span)
            for name in ast.names_in(node, skipped="dim"):
                if name.text not in self.scope.constants and self.scope.has_tensor(name.text):
                    help = "join values with concat(a[None], b[None])"
                    self.report.fail(name.span, "a list holds only constants", help)
            return self.scope.evaluator.evaluate(node)
        finally:
            self._depth -= 1

    def _named(self, name: ast.Name) -> Operand:
        is_constant = name.text in self.scope.constants
        if self.scope.has_tensor(name.text):
            if is_constant:
                message = f"`{name.text}` is both a constant and a value of the model"
                self.report.fail(name.span, message, "rename one of them")
            return self._tensor(name)
        if is_constant or name.text in BUILT_IN:
            return self.scope.evaluator.evaluate(name)
        if "." in name.text:
            return self._parameter(name)
        if name.text in LAYERS:
            help = f"give it a value, as in {name.text}(it), or write `label: {name.text}`"
            self.report.fail(name.span, f"`{name.text}` is a layer, not a value", help)
        self.scope.report_unknown(name, *self.scope.constants)
        raise AlreadyReported

    def _tensor(self, name: ast.Name) -> Source:
        if tensor := self.scope.lookup(name):
            return tensor
        raise AlreadyReported

    def _parameter(self, name: ast.Name) -> Source:
        """By its name within this scope, or within one around it."""
        known, scopes = self.graph.parameters, self.scope.path.parameters.split(".")
        names = (".".join([*scopes[:kept], name.text]) for kept in range(len(scopes), -1, -1))
        parameter = next(filter(None, map(known.get, names)), None)
        value, _, attribute = name.text.partition(".")
        if parameter is None and attribute in _ATTRIBUTES and self.scope.has_tensor(value):
            help = _ATTRIBUTES[attribute].format(value)
            self.report.fail(name.span, f"a value has no attribute `{attribute}`", help)
        if parameter is None:
            message = f"no earlier parameter is named `{name.text}`"
            self.report.fail(name.span, message, did_you_mean(name.text, known))
        if parameter.is_statistic:
            self.report.fail(name.span, "a formula cannot read a running statistic")
        return self.add_operand(Param(parameter), (), name.span)

    def _arithmetic(self, node: ast.Arithmetic) -> Operand:
        left, *others = self._all([node.first, *(operand for _, operand in node.rest)])
        for number, ((symbol, written), right) in enumerate(zip(node.rest, others, strict=True), 1):
            span = node.span.to(written.span) if number < len(others) else node.span
            if _is_number(left) and _is_number(right) and _folds(symbol, left, right):
                left = self.scope.evaluator.apply(symbol, left, right, span)
                continue
            if symbol == "//":
                self.report.fail(span, "`//` takes constants, not values of the model")
            layer = (Comparison if symbol in COMPARISONS else Operator)(symbol)
            sources = [self.as_source(left, span), self.as_source(right, written.span)]
            add = self.add if number == len(others) else self.add_operand
            left = add(MatMul() if symbol == "@" else layer, sources, span)
        return left

    def _all(self, nodes: Sequence[ast.Expression]) -> list[Operand]:
        """A mistake in one does not hide those in the others."""
        operands = []
        for node in nodes:
            with suppress(AlreadyReported):
                operands.append(self._operand(node))
        if len(operands) < len(nodes):
            raise AlreadyReported
        return operands

    def _call(self, call: ast.Call) -> Operand:
        name = call.callee.text
        if name == "dim":
            return self.scope.evaluator.evaluate(call)
        kind = self._layer_named(call.callee)
        written, rest = self._split(kind, call)
        if name in FUNCTIONS and not rest.arguments:
            operands = self._all(written)
            numbers = [one for one in operands if isinstance(one, int | float)]
            if len(numbers) == len(operands):
                return self.scope.evaluator.call(name, numbers, call.span)
            sources = [*map(self.as_source, operands, (node.span for node in written))]
        else:
            sources = [self.source(node) for node in written]
        return self.add(construct(kind, rest, self.scope.evaluator), sources, rest)

    def _layer_named(self, callee: ast.Name) -> type[Layer]:
        name, kind = callee.text, LAYERS.get(callee.text)
        if kind and kind.parameters is Layer.parameters:
            return kind
        message = f"unknown function `{name}`"
        help = _PYTORCH_FUNCTIONS.get(name) or did_you_mean(name, [*LAYERS, *Loss.kinds()])
        if kind or name in self._blocks:
            reason = "has parameters" if kind else "is a block"
            message = f"`{name}` {reason}, so a formula cannot call it"
            help = f"make it a statement of its own: `label: {name}(...)`"
        elif name in Loss.kinds():
            message = f"`{name}` is a loss, over a whole batch"
            help = "call it in the `train` section: loss = ..."
        self.report.add(callee.span, message, help)
        raise AlreadyReported

    def _split(self, kind: type[Layer], call: ast.Call) -> tuple[list[ast.Expression], ast.Call]:
        """The call's sources, and the call with only the layer's own arguments."""
        unnamed = [one for one in call.arguments if not one.name and not self._is_text(one.value)]
        if kind.arity is None and fields(kind) and len(unnamed) > 2:
            unnamed = unnamed[:-1] if not self.mentions_tensor(unnamed[-1].value) else unnamed
        taken = unnamed[: kind.arity]
        written = [argument.value for argument in taken]
        first_optional = (kind.arity or 2) - len(kind.source_defaults)
        if len(taken) < first_optional:
            wanted = f"{first_optional} values" if first_optional > 1 else "a value"
            example = ", ".join("abc"[:first_optional]) if first_optional > 1 else "it"
            help = f"its values come first: {kind.name}({example}{', ...' * bool(fields(kind))})"
            self.report.fail(call.span, f"in a formula, `{kind.name}` needs {wanted}", help)
        for name, default in [*kind.source_defaults.items()][len(taken) - first_optional :]:
            named = [one for one in call.arguments if one.name and one.name.text == name][:1]
            written.append(named[0].value if named else ast.Literal(call.span, default))
            taken += named
        spent = set(map(id, taken))
        rest = tuple(one for one in call.arguments if id(one) not in spent)
        return written, replace(call, arguments=rest)

    def mentions_tensor(self, node: ast.Expression) -> bool:
        names = (name.text for name in ast.names_in(node, skipped="dim"))
        return any(self.scope.has_tensor(name) or "." in name for name in names)

    def _is_text(self, node: ast.Expression) -> bool:
        if isinstance(node, ast.Name) and not self.scope.has_tensor(node.text):
            return isinstance(self.scope.constants.get(node.text), str)
        return isinstance(node, ast.Literal) and isinstance(node.value, str)

    def _subscript(self, node: ast.Expression | ast.Slice | ast.OtherAxes) -> Subscript:
        read = self.scope.evaluator.read
        for name in ast.names_in(node, skipped="dim"):
            if name.text not in self.scope.constants and self.scope.has_tensor(name.text):
                help = "`embedding` looks rows up by an i32 value"
                self.report.fail(name.span, "an index must be a constant", help)
        match node:
            case ast.OtherAxes():
                return ...
            case ast.Name(text="None") if "None" not in self.scope.constants:
                return None
            case ast.Slice(start=start, stop=stop, step=step):
                bounds = (
                    read(one, "a bound", _read_bound) if one else None for one in (start, stop)
                )
                return Run(
                    next(bounds), next(bounds), read(step, "a step", whole(1)) if step else 1
                )
        index: int = read(node, "an index", any_integer)
        return index


def _number(value: Value) -> float:
    return float(value) if isinstance(value, bool) or value in _INFINITIES else any_number(value)


_INFINITIES = (float("inf"), float("-inf"))


def _is_number(operand: Operand) -> TypeGuard[int | float | Varying]:
    return isinstance(operand, int | float | Varying) and not isinstance(operand, bool)


def _folds(symbol: str, left: Value, right: Value) -> bool:
    return symbol == "//" or (symbol != "@" and stays_a_size(symbol, left, right))


def _read_bound(value: Value) -> Size:
    return value if isinstance(value, Varying) else any_integer(value)
