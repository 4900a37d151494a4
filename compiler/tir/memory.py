"""Memory: pointers, mutable variables, and the vectors that cover a run of columns."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tvm import tirx

from compiler.tir.builder import (
    Expr,
    Index,
    allocate,
    declare,
    divide,
    emit,
    expression,
    let,
    loop,
    when,
)
from compiler.tir.vector import Vec, shuffle, vector_type


@dataclass(frozen=True, eq=False)
class Lanes:
    """One vector's worth of adjacent columns. Lanes outside the mask touch no memory."""

    start: Index
    width: int
    mask: Vec | None = None
    spare: int = 0  # how many of the last lanes are masked off in every call
    is_prefix: bool = False  # those are some, and the only ones

    def __add__(self, columns: Index) -> Lanes:
        return replace(self, start=self.start + columns)

    @property
    def active(self) -> int:
        return self.width - self.spare

    @property
    def columns(self) -> Vec:
        return Vec.index(self.start, self.width)

    @property
    def ends(self) -> list[range]:
        """One or two whole vectors, which may overlap, that cover just the active lanes."""
        head = 1 << (self.active.bit_length() - 1)
        tail = vector_width(self.active - head, head)
        return [range(head), range(self.active - tail, self.active)][: 1 + (head < self.active)]

    def widened(self, width: int) -> Lanes:
        """The same columns in a wider vector."""
        if width == self.width:
            return self
        inside = Vec.index(0, width) < self.width
        if self.mask is not None:
            inside &= shuffle([self.mask] * (width // self.width), range(width))
        return Lanes(
            self.start, width, inside, width - self.active, self.mask is None or self.is_prefix
        )

    def only(self, condition: Vec) -> Lanes:
        mask = condition.widened(self.width)
        return replace(self, mask=mask if self.mask is None else self.mask & mask, is_prefix=False)

    def filled(self, value: Vec, filler: float) -> Vec:
        """The value, with `filler` in the lanes outside the mask."""
        return value.widened(self.width) if self.mask is None else self.mask.select(value, filler)


def vector_width(columns: int, widest: int) -> int:
    """The narrowest vector that holds the columns, if any does."""
    return min(widest, 1 << (columns - 1).bit_length())


def cover(columns: int, widest: int, start: Index = 0) -> list[Lanes]:
    """The vectors that cover a fixed number of columns."""
    covering = []
    for first in range(0, columns, widest):
        left = columns - first
        width = vector_width(left, widest)
        spare = max(width - left, 0)
        mask = Vec.index(0, width) < left if spare else None
        covering.append(Lanes(start + first, width, mask, spare, is_prefix=spare > 0))
    return covering


def strips(columns: Index, widest: int, vectors: int, start: Index = 0) -> Iterator[list[Lanes]]:
    """Loop over any number of columns, up to `vectors` vectors at a time."""
    columns = let(columns, "columns")
    step = widest * (vectors if isinstance(columns, int) else 1)
    whole, rest = divide(columns, step)
    for strip in loop(whole, "strip"):
        yield cover(step, widest, let(start + strip * step, "column"))
    if isinstance(rest, int):
        yield from [cover(rest, widest, start + whole * step)] if rest else []
        return
    for _ in when(rest > 0):
        yield [Lanes(start + whole * step, widest).only(Vec.index(0, widest) < Vec.index(rest))]


def vectors(columns: Index, widest: int, start: Index = 0) -> Iterator[Lanes]:
    """Loop over any number of columns, one vector at a time."""
    for (lanes,) in strips(columns, widest, 1, start):
        yield lanes


SCALAR = Lanes(0, 1)


@dataclass(frozen=True, eq=False)
class Pointer:
    buffer: Expr
    dtype: str
    offset: Index = 0

    @staticmethod
    def to(address: Expr, dtype: str) -> Pointer:
        """View an address that is computed from the function's parameters alone."""
        name = address.name if isinstance(address, tirx.Var) else "view"
        buffer = tirx.decl_buffer((2**31 - 1,), dtype, f"{name}_", address, layout=None)
        declare(tirx.DeclBuffer(buffer, data=address))
        return Pointer(buffer, dtype)

    @staticmethod
    def allocate(count: int, dtype: str, name: str, scope: str = "local") -> Pointer:
        return Pointer(allocate(count, dtype, name, scope), dtype)

    def __add__(self, elements: Index) -> Pointer:
        return type(self)(self.buffer, self.dtype, self.offset + elements)

    def __sub__(self, elements: Index) -> Pointer:
        return type(self)(self.buffer, self.dtype, self.offset - elements)

    def shared(self) -> Pointer:
        return replace(self, offset=let(self.offset, "offset"))

    def stepped(self, steps: Index, stride: int) -> Pointer:
        """For an inner loop's variable. In 64 bits, nearby loads surely share one register."""
        start, steps = (tirx.Cast("int64", expression(it)) for it in (self.offset, steps))
        return replace(self, offset=let(start + steps * stride, "offset"))

    def address(self) -> Expr:
        return tirx.address_of(tirx.BufferLoad(self.buffer, self._index(SCALAR)))

    def prefetch(self) -> None:
        """Into L2. Any address will do."""
        for_reading, locality, of_data = 0, 2, 1
        hints = map(expression, (for_reading, locality, of_data))
        emit(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", self.address(), *hints)))

    def load(self, lanes: Lanes = SCALAR) -> Vec:
        """Lanes outside the mask read as zero."""
        index = self._index(lanes)
        if lanes.mask is None:
            return Vec(tirx.BufferLoad(self.buffer, index), self.dtype, lanes.width).shared()
        if lanes.width == 1:
            zero = Vec.constant(0, self.dtype).expr
            loaded = tirx.if_then_else(lanes.mask.expr, tirx.BufferLoad(self.buffer, index), zero)
        else:
            dtype = vector_type(self.dtype, lanes.width)
            loaded = tirx.op.masked_load(dtype, self.buffer, *index, lanes.mask.expr)
        return lanes.filled(Vec(loaded, self.dtype, lanes.width), 0).shared()

    def store(self, value: Vec | float, lanes: Lanes = SCALAR) -> None:
        if not isinstance(value, Vec):
            value = Vec.constant(value, self.dtype)
        value = value.astype(self.dtype).widened(lanes.width)
        if lanes.is_prefix:  # with its mask, AMD's AVX2 would take a dozen cycles
            value = value.shared()
            for end in lanes.ends:
                self.store(shuffle([value], end), Lanes(lanes.start + end.start, len(end)))
            return
        stored, index = value.expr, self._index(lanes)
        if lanes.mask is not None and lanes.width > 1:
            emit(tirx.Evaluate(tirx.op.masked_store(self.buffer, stored, *index, lanes.mask.expr)))
            return
        for _ in when(True if lanes.mask is None else lanes.mask.expr):
            emit(tirx.BufferStore(self.buffer, stored, index))

    def add(self, value: Vec, lanes: Lanes = SCALAR) -> None:
        self.store(self.load(lanes) + value.astype(self.dtype), lanes)

    def clear(self, count: Index, widest: int) -> None:
        for lanes in vectors(count, widest):
            self.store(0, lanes)

    def _index(self, lanes: Lanes) -> list[Expr]:
        first = expression(self.offset + lanes.start)
        return [
            first if lanes.width == 1 else tirx.Ramp(first, tirx.IntImm(first.ty, 1), lanes.width)
        ]


class Variable:
    """A value that changes, which ends up in a register."""

    def __init__(self, initial: Vec, name: str = "variable") -> None:
        self._dtype, self._width = initial.dtype, initial.width
        self._buffer = allocate(1, vector_type(self._dtype, self._width), name)
        self.set(initial)

    @property
    def current(self) -> Vec:
        """Reads the variable wherever the result is used; `shared` pins it to one moment."""
        return Vec(tirx.BufferLoad(self._buffer, [0]), self._dtype, self._width)

    def set(self, value: Vec) -> None:
        emit(tirx.BufferStore(self._buffer, value.widened(self._width).expr, [0]))

    def add(self, value: Vec | float) -> None:
        self.set(self.current + value)
