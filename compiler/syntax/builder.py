"""Turns lark's parse tree into the syntax tree: a method for each rule of the grammar."""

import json
import math
from typing import Any

from lark import Token, Tree

from compiler import limits
from compiler.diagnostics import Source, Span, error
from compiler.syntax import ast

_BOOLEANS = {"true": True, "false": False}


def build(tree: Tree[Token], source: Source) -> Any:
    rules = _Rules()
    built: dict[int, Any] = {}
    chained: dict[int, int] = {}  # these nest without any brackets around them
    for node in tree.iter_subtrees():  # children first, and without recursion
        span = Span(source, getattr(node.meta, "start_pos", 0), getattr(node.meta, "end_pos", 0))
        below = max((chained.get(id(child), 0) for child in node.children), default=0)
        chained[id(node)] = below + (node.data in ("power", "indexed"))
        if chained[id(node)] > limits.NESTING:
            raise error(span, f"powers and indexing nest deeper than the limit of {limits.NESTING}")
        children = (
            built[id(child)] if isinstance(child, Tree) else child for child in node.children
        )
        built[id(node)] = getattr(rules, node.data)(span, *children)
    return built[id(tree)]


def _within(span: Span, length: int, limit: int, what: str, unit: str = "characters") -> None:
    if length > limit:
        raise error(span, f"this {what} has {length:,} {unit}, and the limit is {limit:,}")


def _number(span: Span, digits: str, unit: int = 1) -> int | float:
    _within(span, len(digits), limits.NUMBER_LENGTH, "number")
    value = (int(digits) if digits.replace("_", "").isdigit() else float(digits)) * unit
    if not math.isfinite(value) or (isinstance(value, int) and value > limits.INTEGER):
        raise error(span, "this number is too large")
    return value


def _keyword(span: Span, word: str) -> Span:
    """Errors about a construct with a body point at its keyword."""
    return Span(span.source, span.start, span.start + len(word))


class _Rules:
    let = setting = ast.Binding
    block_parameter = ast.BlockParameter
    model = ast.Model
    argument = ast.Argument

    def file(self, span: Span, *items: Any) -> ast.File:
        return ast.File(span, items)

    def block(
        self, span: Span, name: ast.Name, parameters: Any, sources: Any, body: ast.Group
    ) -> ast.Block:
        return ast.Block(span, name, parameters or (), sources or (), body)

    def train(self, span: Span, *rules: ast.Binding | ast.ParameterGroup) -> ast.Train:
        settings = tuple(rule for rule in rules if isinstance(rule, ast.Binding))
        groups = tuple(rule for rule in rules if isinstance(rule, ast.ParameterGroup))
        return ast.Train(_keyword(span, "train"), settings, groups)

    def section(self, span: Span, name: ast.Name, *settings: ast.Binding) -> ast.Section:
        return ast.Section(name.span, name.text, settings)

    def parameter_group(self, span: Span, patterns: Any, *settings: Any) -> ast.ParameterGroup:
        return ast.ParameterGroup(span.to(patterns[-1].span), patterns, settings)

    def group(self, span: Span, *entries: ast.Entry) -> ast.Group:
        return ast.Group(span, entries)

    def input(self, span: Span, name: ast.Name, dtype: ast.Name, *axes: ast.Axis) -> ast.Input:
        return ast.Input(span, name, dtype, axes)

    def target(self, span: Span, name: ast.Name, dtype: ast.Name, *axes: ast.Axis) -> ast.Input:
        return ast.Input(span, name, dtype, axes, "target")

    def param(self, span: Span, name: ast.Name, dtype: ast.Name, *rest: Any) -> ast.Param:
        return ast.Param(span, name, dtype, rest[:-1], rest[-1])

    def output(self, span: Span, *names: ast.Name) -> ast.Output:
        return ast.Output(span, self.sources(span, *names))

    def formula(self, span: Span, label: ast.Name, value: ast.Expression) -> ast.Statement:
        return ast.Statement(span, label, ast.Formula(value.span, value), ())

    def axis(self, span: Span, up_to: Token | None, size: ast.Expression) -> ast.Axis:
        return ast.Axis(span, up_to is not None, size)

    def statement(self, span: Span, label: Any, thing: ast.Thing, sources: Any) -> ast.Statement:
        return ast.Statement(span, label, thing, sources or ())

    def repeat(self, span: Span, count: ast.Expression, body: ast.Group) -> ast.Repeat:
        return ast.Repeat(span.to(count.span), count, body)

    def residual(self, span: Span, body: ast.Group, shortcut: Any = None) -> ast.Residual:
        return ast.Residual(_keyword(span, "residual"), body, shortcut)

    def checkpoint(self, span: Span, arguments: Any, body: ast.Group) -> ast.Checkpoint:
        keyword = ast.Name(_keyword(span, "checkpoint"), "checkpoint")
        return ast.Checkpoint(keyword.span, self.call(keyword.span, keyword, arguments), body)

    def call(self, span: Span, callee: ast.Name, arguments: Any) -> ast.Call:
        return ast.Call(span, callee, arguments or ())

    def sources(self, span: Span, *entries: Any) -> tuple[Any, ...]:
        _within(span, len(entries), limits.LIST_LENGTH, "list", "entries")
        return entries

    arguments = block_parameters = patterns = sources

    def list(self, span: Span, *items: ast.Expression) -> ast.List:
        return ast.List(span, self.sources(span, *items))

    def expression(self, span: Span, first: ast.Expression, *rest: Any) -> ast.Arithmetic:
        return ast.Arithmetic(span, first, tuple(zip(map(str, rest[::2]), rest[1::2], strict=True)))

    sum = product = power = expression
    slice = ast.Slice
    ellipsis = ast.OtherAxes

    def indexed(self, span: Span, value: ast.Expression, *subscripts: Any) -> ast.Index:
        return ast.Index(span, value, self.sources(span, *subscripts))

    def signed(self, span: Span, sign: Token, operand: ast.Expression) -> ast.Expression:
        if isinstance(operand, ast.Literal) and not isinstance(operand.value, bool | str):
            return ast.Literal(span, -operand.value if sign == "-" else operand.value)
        return self.expression(span, ast.Literal(span, 0), sign, operand)

    def parenthesised(self, span: Span, inner: ast.Expression) -> ast.Expression:
        return inner

    override = step = parenthesised

    def number(self, span: Span, token: Token) -> ast.Literal:
        return ast.Literal(span, _number(span, token))

    def size(self, span: Span, token: Token) -> ast.Literal:
        digits = token.upper().rstrip("KMGTIB")
        unit = token[len(digits) :].upper()
        scale = (1024 if "I" in unit else 1000) ** "BKMGT".index(unit[0])
        return ast.Literal(span, _number(span, str(int(_number(span, digits.strip(), scale)))))

    def string(self, span: Span, token: Token) -> ast.Literal:
        _within(span, len(token) - 2, limits.STRING_LENGTH, "string")
        return ast.Literal(span, token[1:-1])

    def escaped_string(self, span: Span, token: Token) -> ast.Literal:
        try:
            value = json.loads(token[1:], strict=False)
        except ValueError:
            help = r"the escapes are JSON's, such as \" \\ \n \t and \u00e9"
            raise error(span, "this string has an unknown escape", help) from None
        _within(span, len(value), limits.STRING_LENGTH, "string")
        return ast.Literal(span, value)

    def reference(self, span: Span, name: ast.Name) -> ast.Expression:
        return ast.Literal(span, _BOOLEANS[name.text]) if name.text in _BOOLEANS else name

    def name(self, span: Span, token: Token) -> ast.Name:
        _within(span, len(token), limits.NAME_LENGTH, "name")
        return ast.Name(span, str(token))

    label = section_name = name
