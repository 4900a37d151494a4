"""Reverse-mode differentiation of a scalar expression."""

from __future__ import annotations

from compiler.scalar.expression import Scalar


def adjoints(result: Scalar, adjoint: Scalar) -> dict[Scalar, Scalar]:
    """Of each variable that the result's adjoint reaches."""
    found = {result: adjoint}
    for part in (result, *reversed(result.parts)):
        if part not in found or not part.operands:
            continue
        if not part.function.rule:
            raise NotImplementedError(f"`{part.function.name}` has no derivative")
        partials = part.function.rule(found[part], part, *part.operands)
        for operand, partial in zip(part.operands, partials, strict=False):
            if partial and operand.dtype.startswith("float"):
                found[operand] = found[operand] + partial if operand in found else partial
    return {variable: found[variable] for variable in result.variables if variable in found}
