"""Shows a syntax tree as an outline, for `--emit ast`."""

from collections.abc import Iterable, Iterator, Sequence

from compiler.layers.arguments import show
from compiler.syntax import ast


def format_ast(file: ast.File) -> str:
    return "".join(f"{line}\n" for item in file.items for line in _outline(item))


def _outline(node: ast.Located) -> Iterator[str]:
    """A node's heading, then its children indented."""
    children: Iterable[ast.Located] = ()
    match node:
        case ast.Binding():
            yield f"bind {node.name.text} = {_expression(node.value)}"
        case ast.Block():
            parameters = (
                parameter.name.text
                + (f"={_expression(parameter.default)}" if parameter.default else "")
                for parameter in node.parameters
            )
            yield f"block {node.name.text}({', '.join(parameters)}){_sources(node.sources)}"
            children = node.body.entries
        case ast.Model():
            yield f"model {node.name.text}"
            children = node.body.entries
        case ast.Train():
            yield "train"
            children = (*node.settings, *node.groups)
        case ast.Section():
            yield node.name
            children = node.settings
        case ast.ParameterGroup():
            yield f"for {', '.join(map(_expression, node.patterns))}"
            children = node.settings
        case ast.Input():
            yield f"{node.keyword} {_typed_name(node)}"
        case ast.Param():
            yield f"param {_typed_name(node)} = {_expression(node.initial)}"
        case ast.Output():
            yield f"output {', '.join(name.text for name in node.names)}"
        case ast.Formula():
            yield f"formula {_expression(node.value)}"
        case ast.Statement():
            heading, *rest = _outline(node.thing)
            label = f"{node.label.text}: " if node.label else ""
            yield label + heading + _sources(node.sources)
            yield from rest
        case ast.Call():
            yield f"call {_expression(node)}"
        case ast.Group():
            yield "group"
            children = node.entries
        case ast.Repeat():
            yield f"repeat {_expression(node.count)}"
            children = node.body.entries
        case ast.Residual():
            yield "residual"
            children = (node.body, node.shortcut) if node.shortcut else (node.body,)
        case ast.Checkpoint():
            yield _expression(node.options)
            children = node.body.entries
    for child in children:
        yield from (f"  {line}" for line in _outline(child))


def _sources(names: Sequence[ast.Name]) -> str:
    return f" <- {', '.join(name.text for name in names)}" if names else ""


def _typed_name(node: ast.Input | ast.Param) -> str:
    axes = (".." * axis.varies + _expression(axis.size) for axis in node.axes)
    return f"{node.name.text}: {node.dtype.text}[{', '.join(axes)}]"


def _expression(node: ast.Expression | ast.Slice | ast.OtherAxes | None) -> str:
    """With every chain of operators in parentheses, so that precedence shows."""
    match node:
        case None:
            return ""
        case ast.OtherAxes():
            return "..."
        case ast.Slice():
            return ":".join(map(_expression, (node.start, node.stop, node.step)))
        case ast.Index():
            return f"{_expression(node.value)}[{', '.join(map(_expression, node.subscripts))}]"
        case ast.Name():
            return node.text
        case ast.Literal():
            return show(node.value)
        case ast.List():
            return f"[{', '.join(map(_expression, node.items))}]"
        case ast.Arithmetic():
            rest = "".join(f" {operator} {_expression(operand)}" for operator, operand in node.rest)
            return f"({_expression(node.first)}{rest})"
        case ast.Call():
            arguments = (
                (f"{argument.name.text}=" if argument.name else "") + _expression(argument.value)
                for argument in node.arguments
            )
            return f"{node.callee.text}({', '.join(arguments)})"
