"""Scalar expressions. Equal ones are one object, so common work is shared and `is` compares."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias, TypeVar
from weakref import WeakValueDictionary

Number: TypeAlias = "Scalar | float"
# (adjoint, result, *operands) to each operand's adjoint. Those None or left off have none.
Rule: TypeAlias = Callable[..., Sequence["Scalar | None"]]
Meaning = TypeVar("Meaning")


@dataclass(frozen=True, eq=False)
class Function:
    """One with a `definition` needs nothing from a back end, which implements the others."""

    name: str
    rule: Rule | None = None
    definition: Callable[..., Scalar] | None = None
    is_costly: bool = False  # more work than storing its result and loading it again
    dtype: str | None = None  # of the result, unless that is the last operand's

    def __call__(self, *operands: Number) -> Scalar:
        """Plain numbers take the type of the other operands."""
        types = [one.dtype for one in operands if isinstance(one, Scalar) and one.dtype != "bool"]
        common = types[0] if types else "float32"
        own = tuple(one if isinstance(one, Scalar) else constant(one, common) for one in operands)
        return _intern(self, own, self.dtype or own[-1].dtype)


def _operator(name: str, reflected: bool = False) -> Callable[[Scalar, Number], Scalar]:
    def apply(self: Scalar, other: Number) -> Scalar:
        function = OPERATORS[name]
        return function(other, self) if reflected else function(self, other)

    return apply


@dataclass(frozen=True, eq=False)
class Scalar:
    function: Function
    operands: tuple[Scalar, ...]
    dtype: str
    value: Any = None  # a constant's, or a variable's number

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __lt__, __gt__ = _operator("<"), _operator("<", reflected=True)
    __le__, __ge__ = _operator("<="), _operator("<=", reflected=True)
    equals = _operator("==")
    __and__, __or__ = _operator("&"), _operator("|")
    __xor__, __rshift__ = _operator("^"), _operator(">>")

    def __neg__(self) -> Scalar:
        return self * -1

    def __abs__(self) -> Scalar:
        return _absolute(self)

    def astype(self, dtype: str) -> Scalar:
        return self if dtype == self.dtype else _intern(CAST, (self,), dtype)

    @property
    def is_constant(self) -> bool:
        return self.function is CONSTANT

    @cached_property
    def parts(self) -> tuple[Scalar, ...]:
        """All that it is computed from, each after its operands. It is not among them."""
        inner = (part for operand in self.operands for part in (*operand.parts, operand))
        return tuple(dict.fromkeys(inner))

    @property
    def variables(self) -> list[Scalar]:
        found = (part for part in (*self.parts, self) if part.function is VARIABLE)
        return sorted(found, key=lambda variable: variable.value)

    @cached_property
    def expanded(self) -> Scalar:
        """With each function that has a definition replaced by it."""
        return self.expanding(lambda function: True)

    def expanding(self, is_chosen: Callable[[Function], bool]) -> Scalar:
        def expand(part: Scalar, operands: Sequence[Scalar]) -> Scalar:
            if part.function.definition and is_chosen(part.function):
                return part.function.definition(*operands).expanding(is_chosen)
            return part.with_operands(operands)

        return self.fold(expand)

    def fold(self, meaning_of: Callable[[Scalar, Sequence[Meaning]], Meaning]) -> Meaning:
        """Give each part a meaning, once, from those of its operands."""
        known: dict[Scalar, Meaning] = {}
        for part in (*self.parts, self):
            known[part] = meaning_of(part, [known[operand] for operand in part.operands])
        return known[self]

    def replacing(self, replacements: Mapping[Scalar, Scalar]) -> Scalar:
        return self.fold(lambda part, own: replacements.get(part) or part.with_operands(own))

    def with_operands(self, operands: Sequence[Scalar]) -> Scalar:
        return _intern(self.function, tuple(operands), self.dtype, self.value)

    @cached_property
    def repeated(self) -> frozenset[Scalar]:
        """The parts that are used more than once."""
        seen: set[Scalar] = set()
        repeated: set[Scalar] = set()
        for operand in (operand for part in (*self.parts, self) for operand in part.operands):
            (repeated if operand in seen else seen).add(operand)
        return frozenset(repeated)

    def __str__(self) -> str:
        named: list[str] = []

        def show(part: Scalar, operands: Sequence[str]) -> str:
            name = part.dtype if part.function is CAST else part.function.name
            if not operands:
                return f"{part.value:.9g}" if part.is_constant else f"x{part.value}"
            is_infix = name in OPERATORS
            text = f" {name} ".join(operands) if is_infix else f"{name}({', '.join(operands)})"
            if part in self.repeated:
                named.append(f"t{len(named)} = {text}")
                return f"t{len(named) - 1}"
            return f"({text})" if is_infix and part is not self else text

        result = self.fold(show)
        return "; ".join([*named, result])


_interned: WeakValueDictionary[object, Scalar] = WeakValueDictionary()


def _intern(
    function: Function, operands: tuple[Scalar, ...], dtype: str, value: Any = None
) -> Scalar:
    # By its text, since NaN is not equal to itself and -0 is equal to 0.
    key = function, operands, dtype, repr(value)
    return _interned.setdefault(key, Scalar(function, operands, dtype, value))


def constant(value: float, dtype: str = "float32") -> Scalar:
    return _intern(CONSTANT, (), dtype, float(value) if "float" in dtype else int(value))


def variable(number: int, dtype: str = "float32") -> Scalar:
    return _intern(VARIABLE, (), dtype, number)


CONSTANT, VARIABLE = Function("constant"), Function("variable")
CAST = Function("cast", lambda adjoint, y, x: [adjoint.astype(x.dtype)])

OPERATORS = {
    function.name: function
    for function in (
        Function("+", lambda adjoint, y, left, right: [adjoint, adjoint]),
        Function("-", lambda adjoint, y, left, right: [adjoint, -adjoint]),
        Function("*", lambda adjoint, y, left, right: [adjoint * right, adjoint * left]),
        Function("/", lambda adjoint, y, left, right: [adjoint / right, -adjoint * (y / right)]),
        *(Function(name, dtype="bool") for name in ("<", "<=", "==", "&", "|")),
        *(Function(name) for name in ("^", ">>")),
    )
}

where: Function = Function(
    "where",
    lambda adjoint, y, holds, *arms: [None, where(holds, adjoint, 0), where(holds, 0, adjoint)],
)
_absolute = Function(
    "abs", lambda adjoint, y, x: [where(x > 0, adjoint, where(x < 0, -adjoint, 0))]
)
