"""The syntax tree of a spec."""

from __future__ import annotations

from collections.abc import Iterator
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


Expression: TypeAlias = Name | Literal | List | Arithmetic | Call


@dataclass(frozen=True)
class Axis(Located):
    varies: bool
    size: Expression


@dataclass(frozen=True)
class Input(Located):
    name: Name
    dtype: Name
    axes: tuple[Axis, ...]


@dataclass(frozen=True)
class Group(Located):
    entries: tuple[Input | Statement, ...]

    def walk(self) -> Iterator[Input | Statement]:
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


Thing: TypeAlias = Call | Group | Repeat | Residual | Checkpoint


@dataclass(frozen=True)
class Statement(Located):
    label: Name | None
    thing: Thing
    sources: tuple[Name, ...]


@dataclass(frozen=True)
class Binding(Located):
    """A `let` constant or a `train` setting."""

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
    body: Group


@dataclass(frozen=True)
class Model(Located):
    name: Name
    body: Group


@dataclass(frozen=True)
class Train(Located):
    settings: tuple[Binding, ...]


@dataclass(frozen=True)
class File(Located):
    items: tuple[Binding | Block | Model | Train, ...]
