"""Elementwise primitives, each a scalar expression, and the tensors that need no storage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from compiler.primitives.base import Leaf, Partials, Primitive, Tensor, TensorType, broadcast_shape
from compiler.scalar.derivative import adjoints
from compiler.scalar.expression import VARIABLE, Scalar, variable
from compiler.sizes import Shape, Size, is_ragged, largest

if TYPE_CHECKING:
    from compiler.tir.cursor import Cursor
    from compiler.tir.vector import Vec


@dataclass(frozen=True)
class Elementwise(Primitive):
    """Variable n of the expression is operand n's element. Operands broadcast."""

    expression: Scalar
    title: str = field(default="formula", compare=False)
    constants: tuple[tuple[str, Any], ...] | None = field(default=None, compare=False)  # to show
    rule: Callable[..., Partials] | None = None  # in place of the expression's own derivative
    is_adjoint: bool = field(default=False, compare=False)  # and so linear in operand 0

    @property
    def name(self) -> str:
        return self.title

    @cached_property
    def is_costly(self) -> bool:
        """Then it is stored, rather than computed again by each reader."""
        forms = self.expression, self.expression.expanded
        return any(part.function.is_costly for form in forms for part in (*form.parts, form))

    @property
    def copied(self) -> int | None:
        """The operand whose elements it gives unchanged, if any."""
        expanded = self.expression.expanded
        return expanded.value if expanded.function is VARIABLE else None

    def attributes(self) -> dict[str, object]:
        return {"formula": self.expression} if self.constants is None else dict(self.constants)

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        shape = broadcast_shape(*(operand.shape for operand in operands))
        return (TensorType(shape, self.expression.dtype),)

    def gradient(self, adjoint: Tensor, results: Sequence[Tensor], *operands: Tensor) -> Partials:
        if self.rule:
            return self.rule(adjoint, results[0], *operands, **dict(self.constants or ()))
        known = (adjoint, results[0], *operands)
        partials: list[Tensor | None] = [None] * len(operands)
        for number, (expression, used) in _derivatives(self.expression).items():
            if operands[number].needs_gradient:
                back = Elementwise(expression, f"{self.title}_back", self.constants, None, True)
                partials[number] = adjoint if back.copied == 0 else back(*(known[n] for n in used))
        return partials


@lru_cache(maxsize=4096)
def _derivatives(expression: Scalar) -> dict[int, tuple[Scalar, list[int]]]:
    """For each operand: its adjoint, and which of (adjoint, result, *operands) that reads."""
    adjoint, result = variable(-2), variable(-1)
    found = {}
    for operand, partial in adjoints(expression, adjoint).items():
        partial = partial.replacing({expression: result})
        used = partial.variables
        renumbered = {old: variable(number, old.dtype) for number, old in enumerate(used)}
        found[operand.value] = partial.replacing(renumbered), [old.value + 2 for old in used]
    return found


class Formula:
    """A function of scalars and keyword constants, which can be applied to whole tensors."""

    def __init__(self, body: Callable[..., Scalar]) -> None:
        self.body = body
        self._rule: Callable[..., Partials] | None = None
        self._primitive = lru_cache(maxsize=256)(self._trace)

    def gradient(self, rule: Callable[..., Partials]) -> None:
        """Replace its derivative by `rule(adjoint, result, *operands, **constants)`."""
        self._rule = rule

    def __call__(self, *operands: Tensor, **constants: Any) -> Tensor:
        dtypes = tuple(operand.type.dtype for operand in operands)
        return self._primitive(dtypes, **constants)(*operands)

    def _trace(self, dtypes: Sequence[str], **constants: Any) -> Elementwise:
        expression = self.body(*map(variable, range(len(dtypes)), dtypes), **constants)
        title = self.body.__name__.lstrip("_")
        return Elementwise(expression, title, tuple(constants.items()), self._rule)


@dataclass(frozen=True)
class Fill(Leaf):
    value: float

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(self.shape),)

    def element(self, at: Cursor) -> Vec:
        return at.constant(self.value)


@dataclass(frozen=True)
class Count(Leaf):
    """How many elements a tensor of this shape has in the current call, as a float scalar."""

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(()),)

    def element(self, at: Cursor) -> Vec:
        return at.number(at.frame.count(self.shape)).astype("float32")


@dataclass(frozen=True)
class OwnCount(Count):
    """How many elements each sample has in a shape without the batch axis, as [batch, 1, ...]."""

    result: Shape

    depends_on_place = True

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(self.result),)

    def element(self, at: Cursor) -> Vec:
        return at.number(at.count(self.shape)).astype("float32")


@dataclass(frozen=True)
class Coordinate(Leaf):
    """Each element's place along an axis, which counts from the end: start, start + step, ..."""

    axis: int = -1
    start: Size = 0
    step: int = 1

    depends_on_place = True

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(self.shape, "int32"),)

    def element(self, at: Cursor) -> Vec:
        place = at.lanes.columns if self.axis == -1 else at.number(at.position[self.axis + 1])
        if (self.start, self.step) == (0, 1):
            return place
        return place * self.step + at.number(at.size(self.start))


@dataclass(frozen=True)
class Position(Leaf):
    """Each element's flat index at the largest sizes, so the same whatever the call's lengths."""

    depends_on_place = True

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(self.shape, "int32"),)

    def element(self, at: Cursor) -> Vec:
        *rows, columns = self.shape
        row = 0
        for coordinate, size in zip(at.position[-len(rows) :] if rows else (), rows, strict=True):
            row = row * largest(size) + coordinate
        return (at.lanes + row * largest(columns)).columns


@Formula
def add(left: Scalar, right: Scalar) -> Scalar:
    return left + right


@Formula
def multiply(left: Scalar, right: Scalar) -> Scalar:
    return left * right


@Formula
def divide(dividend: Scalar, divisor: Scalar) -> Scalar:
    return dividend / divisor


@Formula
def affine(x: Scalar, *, factor: float, offset: float = 0) -> Scalar:
    return x * factor + offset if offset else x * factor


@Formula
def _spread(x: Scalar, shaped: Scalar) -> Scalar:
    return x


def broadcast_to(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else _spread(x, x.beside(Fill(shape, 0)))


def count_between(x: Tensor, shape: Shape) -> Tensor:
    """How many of x's elements each element of `shape` broadcasts to."""
    leading = len(x.shape) - len(shape)
    spread = [size for size, own in zip(x.shape[leading:], shape, strict=True) if own == 1]
    if is_ragged(*spread) and not leading and shape[0] != 1:
        return x.beside(OwnCount((*spread,), (shape[0], *[1] * len(shape[1:]))))
    return x.beside(Count((*x.shape[:leading], *spread)))
