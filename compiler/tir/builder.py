"""Statements: functions, loops, branches and index arithmetic.

A loop is a Python generator that yields once, inside the TIR loop that it opens, so generated loop
nests read like the ones that they produce. Whatever is known at build time stays a Python number.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple, Self, TypeAlias

from tvm import ir, tirx

Expr: TypeAlias = Any  # a TIR expression
Index: TypeAlias = Any  # a Python int, or an int32 expression
Condition: TypeAlias = Any  # a Python bool, or a scalar boolean expression

_SHORT_TABLE = 16


class Interval(NamedTuple):
    first: Index
    last: Index  # which is not included


class Function:
    """A TIR function under construction. Statements go to the one whose `with` is open."""

    def __init__(self) -> None:
        self.parameters: list[Expr] = []
        self.declarations: list[Any] = []  # placed first, wherever they were asked for
        self.computed: dict[int, Expr] = {}  # what `let` has returned
        self.scopes: list[list[Any]] = [[]]

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _current.reset(self._token)

    def integer(self, name: str) -> Index:
        self.parameters.append(tirx.Var(name, "int32"))
        return self.parameters[-1]

    def address(self, name: str, dtype: str) -> Expr:
        self.parameters.append(tirx.Var(name, pointer_type(dtype)))
        return self.parameters[-1]

    def finish(self) -> Any:
        body = _sequence(self.declarations + self.scopes[0])
        return tirx.PrimFunc(self.parameters, body, ir.TupleType([]))


_current: ContextVar[Function] = ContextVar("function")


def pointer_type(dtype: str) -> Any:
    return ir.PointerType(ir.PrimType(dtype), "global")


def declare(statement: Any) -> None:
    _current.get().declarations.append(statement)


def allocate(count: int, dtype: str, name: str, scope: str = "local") -> Expr:
    buffer = tirx.decl_buffer((count,), dtype, name, scope=scope, layout=None)
    declare(tirx.AllocBuffer(buffer))
    return buffer


def emit(statement: Any) -> None:
    _current.get().scopes[-1].append(statement)


def _sequence(statements: Sequence[Any]) -> Any:
    if len(statements) == 1:
        return statements[0]
    return tirx.SeqStmt(statements) if statements else tirx.Evaluate(0)


@contextmanager
def scope(wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Emit what `wrap` makes of the statements written inside."""
    scopes = _current.get().scopes
    scopes.append([])
    yield
    emit(wrap(_sequence(scopes.pop())))


def expression(index: Index) -> Expr:
    return tirx.IntImm("int32", index) if isinstance(index, int) else index


def let(value: Index, name: str = "v") -> Index:
    """Compute a value here, once.

    It passes through a local buffer, which LLVM turns into a register. Given a chain of bound
    variables instead, TVM's analyser would expand it into a tree, in exponential time.
    """
    if isinstance(value, tirx.IntImm) and value.ty.dtype == "int32":
        return value.value
    computed = _current.get().computed
    if isinstance(value, int | tirx.Var | tirx.FloatImm) or id(value) in computed:
        return value
    buffer = allocate(1, value.ty, name)
    emit(tirx.BufferStore(buffer, value, [0]))
    result = tirx.BufferLoad(buffer, [0])
    computed[id(result)] = result
    return result


def call(symbol: str, *arguments: Expr) -> None:
    """Call a function that the linker or the C library supplies."""
    emit(tirx.Evaluate(tirx.call_extern("void", symbol, *map(expression, arguments))))


def loop(count: Index, name: str = "i") -> Iterator[Index]:
    count = let(count, "count")
    if isinstance(count, int) and count <= 1:
        yield from range(count)
        return
    variable = tirx.Var(name, "int32")
    with scope(lambda body: tirx.For(variable, 0, count, tirx.ForKind.SERIAL, body)):
        yield variable


def between(first: Index, last: Index, name: str = "i") -> Iterator[Index]:
    for offset in loop(last - first, name):
        yield let(first + offset, name)


def grid(extents: Sequence[Index]) -> Iterator[tuple[Index, ...]]:
    if not extents:
        yield ()
        return
    for outer in loop(extents[0]):
        for inner in grid(extents[1:]):
            yield (outer, *inner)


def blocks(first: Index, last: Index, size: int) -> Iterator[tuple[Index, Index]]:
    """Walk a range in steps of `size`, giving each block's start and length."""
    length = let(last - first, "length")
    is_even = isinstance(length, int) and length % size == 0
    for block in loop(ceil_divide(length, size), "block"):
        count = size if is_even else minimum(size, length - block * size)
        yield let(first + block * size, "start"), let(count, "count")


def while_loop(condition: Expr) -> Iterator[None]:
    with scope(lambda body: tirx.While(condition, body)):
        yield


def when(condition: Condition) -> Iterator[None]:
    """`for _ in when(c):` runs its body only if c holds, and emits nothing if c is False."""
    if isinstance(condition, bool):
        yield from [None] * condition
        return
    with scope(lambda body: tirx.IfThenElse(condition, body, None)):
        yield


def branch(condition: Condition) -> Iterator[bool]:
    """Yield True inside the arm where the condition holds, then False inside the other."""
    if isinstance(condition, bool):
        yield condition
        return
    scopes = _current.get().scopes
    arms = []
    for holds in (True, False):
        scopes.append([])
        yield holds
        arms.append(_sequence(scopes.pop()))
    emit(tirx.IfThenElse(condition, *arms))


def both(*conditions: Condition) -> Condition:
    if any(condition is False for condition in conditions):
        return False
    unknown = [condition for condition in conditions if condition is not True]
    return reduce(tirx.And, unknown) if unknown else True


def equal(left: Index, right: Index) -> Condition:
    if isinstance(left, int) and isinstance(right, int):
        return left == right
    return tirx.EQ(expression(left), expression(right))


def choose(condition: Condition, then: Index, otherwise: Index) -> Index:
    if isinstance(condition, bool):
        return then if condition else otherwise
    return tirx.Select(condition, expression(then), expression(otherwise))


def pick(position: Index, options: Sequence[int]) -> Index:
    """`options[position]`."""
    if len(options) > _SHORT_TABLE:
        return let(_search(position, options, 0))
    chosen: Index = options[0]
    for number, option in enumerate(options):
        if option != options[0]:
            chosen = choose(equal(position, number), option, chosen)
    return let(chosen)


def _search(position: Index, options: Sequence[int], first: int) -> Index:
    """Halve a table until each part rises or falls evenly. It starts at position `first`."""
    steps = {after - before for before, after in pairwise(options)}
    if len(steps) <= 1:
        return (position - first) * max(steps, default=0) + options[0]
    half = len(options) // 2
    lower = _search(position, options[:half], first)
    return choose(position < first + half, lower, _search(position, options[half:], first + half))


def minimum(*indices: Index) -> Index:
    if all(isinstance(index, int) for index in indices):
        return min(indices)
    return reduce(tirx.Min, map(expression, indices))


def maximum(*indices: Index) -> Index:
    if all(isinstance(index, int) for index in indices):
        return max(indices)
    return reduce(tirx.Max, map(expression, indices))


def divide(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    """`divmod` for numbers that are not negative, without the cost of rounding towards -inf."""
    if isinstance(divisor, int) and (divisor == 1 or isinstance(dividend, int)):
        return divmod(dividend, divisor) if divisor > 1 else (dividend, 0)
    unsigned = (tirx.Cast("uint32", expression(index)) for index in (dividend, divisor))
    quotient = let(tirx.Cast("int32", tirx.Div(*unsigned)), "quotient")
    return quotient, dividend - quotient * divisor


def ceil_divide(dividend: Index, divisor: Index) -> Index:
    return divide(dividend + (divisor - 1), divisor)[0]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def unravel(flat: Index, extents: Sequence[Index]) -> list[Index]:
    """The row-major position of a flat index."""
    position: list[Index] = []
    for extent in reversed(extents[1:]):
        flat, coordinate = divide(flat, extent)
        position.append(let(coordinate))
    return [flat, *reversed(position)] if extents else []


def ravel(position: Sequence[Index], extents: Sequence[Index]) -> Index:
    flat: Index = 0
    for coordinate, extent in zip(position, extents, strict=True):
        flat = flat * extent + coordinate
    return flat
