"""How a spec's values become the fields of a layer, loss, optimizer or schedule.

A field's annotation carries its reader: `out: Count` checks and converts what the spec gives.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self, TypeAlias, TypeVar

from compiler.sizes import Varying, largest

Value: TypeAlias = bool | int | float | str | Varying | tuple["Value", ...]
Item = TypeVar("Item")

INT32_MAX = 2**31 - 1
FLOAT32_MAX = 3.4028234e38


class Refusal(Exception):
    """A user's mistake, before the elaborator has given it a place in the source."""

    def __init__(self, message: str, *, argument: str | None = None, help: str | None = None):
        super().__init__(message)
        self.message = message
        self.argument = argument
        self.help = help


def show(value: Value) -> str:
    """A value, or a shape, as a spec writes it."""
    match value:
        case bool():
            return str(value).lower()
        case str():
            return _quoted(value)
        case tuple():
            return f"[{', '.join(map(show, value))}]"
        case Varying():
            return f"..{largest(value)}"
    return str(value)


def _quoted(string: str) -> str:
    if string.isprintable() and (quote := next((one for one in "\"'" if one not in string), None)):
        return quote + string + quote
    escaped = (json.dumps(one, ensure_ascii=not one.isprintable())[1:-1] for one in string)
    return f'e"{"".join(escaped)}"'


def expected(kind: str, value: Value, help: str | None = None) -> Refusal:
    """What a reader raises. The message follows the argument's name."""
    return Refusal(f"must be {kind}, not {show(value)}", help=help)


def whole(least: int, most: int = INT32_MAX) -> Callable[[Value], int]:
    def read(value: Value) -> int:
        if isinstance(value, Varying):
            raise expected("a fixed number", value, "this size changes from call to call")
        if isinstance(value, float) and not value.is_integer():
            raise expected("a whole number", value, "`//` divides and rounds down")
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise expected("a whole number", value)
        if not least <= value <= most:
            raise expected(f"at least {least}" if value < least else f"at most {most}", value)
        return int(value)

    return read


def real(kind: str, accepts: Callable[[float], bool]) -> Callable[[Value], float]:
    def read(value: Value) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise expected("a number", value)
        if abs(value) > FLOAT32_MAX:
            raise expected("within the range of float32", value)
        if not accepts(value):
            raise expected(kind, value)
        return float(value)

    return read


def flag(value: Value) -> bool:
    if not isinstance(value, bool):
        raise expected("true or false", value)
    return value


def text(value: Value) -> str:
    if not isinstance(value, str):
        raise expected("a string", value)
    return value


def list_of(read_item: Callable[[Value], Item]) -> Callable[[Value], tuple[Item, ...]]:
    def read(value: Value) -> tuple[Item, ...]:
        if not isinstance(value, tuple):
            raise expected("a list", value, f"write [{show(value)}]")
        return tuple(map(read_item, value))

    return read


def one_or_more(read_item: Callable[[Value], Item]) -> Callable[[Value], tuple[Item, ...]]:
    def read(value: Value) -> tuple[Item, ...]:
        if value == ():
            raise Refusal("must not be an empty list")
        return tuple(map(read_item, value if isinstance(value, tuple) else (value,)))

    return read


def _pattern(value: Value) -> str:
    if not isinstance(value, str):
        raise expected('a list of patterns such as "head.*"', value)
    return value


any_integer = whole(-INT32_MAX)
any_number = real("a number", lambda _: True)
below_one = real("at least 0 and below 1", lambda number: 0 <= number < 1)
positive = real("greater than 0", lambda number: number > 0)

Name: TypeAlias = Annotated[str | None, text]
Patterns: TypeAlias = Annotated[tuple[str, ...], one_or_more(_pattern)]
Flag: TypeAlias = Annotated[bool, flag]
Count: TypeAlias = Annotated[int, whole(1)]
Natural: TypeAlias = Annotated[int, whole(0)]
Integer: TypeAlias = Annotated[int, any_integer]
Number: TypeAlias = Annotated[float, any_number]
Positive: TypeAlias = Annotated[float, positive]
NonNegative: TypeAlias = Annotated[float, real("at least 0", lambda number: number >= 0)]
Fraction: TypeAlias = Annotated[float, real("from 0 to 1", lambda number: 0 <= number <= 1)]


@dataclass(frozen=True)
class Configured:
    """Something that a spec calls by `name`, with its fields as the arguments."""

    name: ClassVar[str]

    @classmethod
    def read_argument(cls, argument: str, value: Value) -> Any:
        annotation: Any = cls.__dataclass_fields__[argument].type
        return annotation.__metadata__[0](value)

    @classmethod
    def kinds(cls) -> dict[str, type[Self]]:
        """Every subclass that has a name of its own, by that name."""
        found = {cls.name: cls} if "name" in vars(cls) else {}
        for subclass in cls.__subclasses__():
            found |= subclass.kinds()
        return found
