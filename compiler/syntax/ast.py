"""The syntax tree of a spec."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from compiler.diagnostics import Span


@dataclass(frozen=True)
class Located:
    span: Span


@dataclass(frozen=True)
class Name(Located):
    text: str


@dataclass(frozen=True)
class Literal(Located):
    value: bool | int | float | str  # a size is its number of bytes


@dataclass(frozen=True)
class List(Located):
    items: tuple[Expression, ...]


@dataclass(frozen=True)
class Arithmetic(Located):
    """Operators of one precedence, applied from the left. A sign is applied to 0."""

    first: Expression
    rest: tuple[tuple[str, Expression], ...]


@dataclass(frozen=True)
class Argument(Located):
    name: Name | None
    value: Expression


@dataclass(frozen=True)
class Call(Located):
    callee: Name
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class Slice(Located):
    start: Expression | None
    stop: Expression | None
    step: Expression | None


@dataclass(frozen=True)
class OtherAxes(Located):
    """`...`"""


@dataclass(frozen=True)
class Index(Located):
    value: Expression
    subscripts: tuple[Expression | Slice | OtherAxes, ...]


Expression: TypeAlias = Name | Literal | List | Arithmetic | Call | Index


def names_in(node: Expression | Slice | OtherAxes | None, skipped: str = "") -> Iterator[Name]:
    """Those that an expression mentions as values, except within calls of `skipped`."""
    parts: Iterable[Expression | Slice | OtherAxes | None] = ()
    match node:
        case Name():
            yield node
        case List():
            parts = node.items
        case Arithmetic():
            parts = (node.first, *(operand for _, operand in node.rest))
        case Call() if node.callee.text != skipped:
            parts = (argument.value for argument in node.arguments)
        case Index():
            parts = (node.value, *node.subscripts)
        case Slice():
            parts = (node.start, node.stop, node.step)
    for part in parts:
        yield from names_in(part, skipped)


@dataclass(frozen=True)
class Axis(Located):
    varies: bool
    size: Expression


@dataclass(frozen=True)
class Input(Located):
    name: Name
    dtype: Name
    axes: tuple[Axis, ...]
    keyword: str = "input"  # or "target"


@dataclass(frozen=True)
class Param(Located):
    name: Name
    dtype: Name
    axes: tuple[Axis, ...]
    initial: Expression | None


@dataclass(frozen=True)
class Output(Located):
    names: tuple[Name, ...]


@dataclass(frozen=True)
class Group(Located):
    entries: tuple[Entry, ...]

    def walk(self) -> Iterator[Entry]:
        """Its entries, each followed by those nested in it."""
        for entry in self.entries:
            yield entry
            match entry:
                case Statement(thing=Residual(body=body, shortcut=Group() as shortcut)):
                    yield from body.walk()
                    yield from shortcut.walk()
                case Statement(
                    thing=(Group() as body)
                    | Repeat(body=body)
                    | Residual(body=body)
                    | Checkpoint(body=body)
                ):
                    yield from body.walk()


@dataclass(frozen=True)
class Repeat(Located):
    count: Expression
    body: Group


@dataclass(frozen=True)
class Residual(Located):
    body: Group
    shortcut: Group | None


@dataclass(frozen=True)
class Checkpoint(Located):
    options: Call
    body: Group


@dataclass(frozen=True)
class Formula(Located):
    value: Expression


Thing: TypeAlias = Call | Formula | Group | Repeat | Residual | Checkpoint


@dataclass(frozen=True)
class Statement(Located):
    label: Name | None
    thing: Thing
    sources: tuple[Name, ...]


Entry: TypeAlias = Input | Param | Output | Statement


@dataclass(frozen=True)
class Binding(Located):
    """A `let` constant or a section's setting."""

    name: Name
    value: Expression


@dataclass(frozen=True)
class BlockParameter(Located):
    name: Name
    default: Expression | None


@dataclass(frozen=True)
class Block(Located):
    name: Name
    parameters: tuple[BlockParameter, ...]
    sources: tuple[Name, ...]
    body: Group


@dataclass(frozen=True)
class Model(Located):
    name: Name
    body: Group


@dataclass(frozen=True)
class ParameterGroup(Located):
    patterns: tuple[Expression, ...]
    settings: tuple[Binding, ...]


@dataclass(frozen=True)
class Train(Located):
    settings: tuple[Binding, ...]
    groups: tuple[ParameterGroup, ...] = ()


@dataclass(frozen=True)
class Section(Located):
    """`pretrained` or `data`."""

    name: str
    settings: tuple[Binding, ...]


@dataclass(frozen=True)
class File(Located):
    items: tuple[Binding | Block | Model | Train | Section, ...]
