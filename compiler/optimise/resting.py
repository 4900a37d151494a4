"""What a kernel does to a row of a table whose gradient is zero, found from its arithmetic alone.

Plain descent does nothing to such a row. Momentum does nothing once the row's own is zero too.
Weight decay changes the weights, but still leaves a state of zeros as it is.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from compiler.optimise.graph import Value
from compiler.optimise.kernel import Kernel
from compiler.primitives.elementwise import Elementwise
from compiler.primitives.reduction import Moments
from compiler.primitives.sorted_rows import AddSortedRows
from compiler.scalar.expression import VARIABLE, Scalar, constant, variable


class Rest(NamedTuple):
    """A row rests if its gradient is zero, and all of it is zero in each `watched` tensor.

    The findings take 0 * x and 0 / x for 0, so a call in which those are NaN may not use them.
    """

    watched: tuple[Value, ...]
    changed: tuple[Value, ...]  # the writes that a resting row still needs

    @property
    def is_free(self) -> bool:
        """Whether rows with no gradient need not even be looked at."""
        return not self.watched and not self.changed


def rest_of(kernel: Kernel, slots: Mapping[Value, int]) -> Rest | None:
    """None if the kernel makes no embedding's gradient, or if resting would save nothing."""
    if not (kernel.anchor and isinstance(kernel.anchor.primitive, AddSortedRows)):
        return None
    gradient, writes = kernel.anchor.results[0], kernel.element_writes
    olds = {new: old for new in writes for old in kernel.reads if slots[old] == slots[new]}

    def is_kept(new: Value, meanings: Mapping[Value, Scalar]) -> bool:
        return new in olds and meanings[new] is meanings[olds[new]]

    untouched = _meanings(kernel, [gradient])
    watched = tuple(
        old
        for new, old in olds.items()
        if not is_kept(new, untouched) and is_kept(new, _meanings(kernel, [gradient, old]))
    )
    resting = _meanings(kernel, [gradient, *watched])
    changed = tuple(new for new in writes if not is_kept(new, resting))
    adds_nothing = all(
        _equals(resting[op.operands[0]], 0) and not isinstance(op.primitive, Moments)
        for op in kernel.column_reductions
    )
    return Rest(watched, changed) if adds_nothing and (not writes or changed != writes) else None


def _meanings(kernel: Kernel, zeros: Iterable[Value]) -> dict[Value, Scalar]:
    """Each value as an expression of the others. Only an update's arithmetic is looked into."""
    values = [*kernel.reads, *(result for op in kernel.ops for result in op.results)]
    meanings = {value: variable(number, value.type.dtype) for number, value in enumerate(values)}
    meanings |= dict.fromkeys(zeros, constant(0))
    for op in kernel.ops:
        if isinstance(op.primitive, Elementwise) and op.phase == "update":
            operands = [meanings[operand] for operand in op.operands]
            meanings[op.results[0]] = _applied(op.primitive.expression, operands)
    return meanings


def _applied(expression: Scalar, variables: Sequence[Scalar]) -> Scalar:
    def simplify(part: Scalar, operands: Sequence[Scalar]) -> Scalar:
        if part.function is VARIABLE:
            return variables[int(part.value)]
        match part.function.name, operands:
            case "*" | "/", [left, _] if _equals(left, 0):
                return left
            case "*", [left, right] if _equals(right, 0) or _equals(right, 1):
                return left if right.value else right
            case "+" | "-", [left, right] if _equals(right, 0):
                return left
            case "+", [left, right] if _equals(left, 0):
                return right
        return part.with_operands(operands)

    return expression.fold(simplify)


def _equals(expression: Scalar, number: float) -> bool:
    return expression.is_constant and expression.value == number
