"""The losses over classes, from log-probabilities as [rows..., classes]."""

from __future__ import annotations

from compiler.primitives.base import Tensor
from compiler.primitives.elementwise import Coordinate, Formula, multiply
from compiler.primitives.movement import reshape
from compiler.primitives.reduction import Total
from compiler.scalar.expression import Scalar, where
from compiler.sizes import largest


@Formula
def _is_counted(label: Scalar, *, ignored: int) -> Scalar:
    return where(label.equals(ignored), 0, 1)


@Formula
def _pick(
    x: Scalar, label: Scalar, column: Scalar, *, ignored: int, hit: float, miss: float
) -> Scalar:
    """Selects where it could multiply by zero, since a log-probability may be infinite."""
    picked = where(column.equals(label), x * -hit, x * -miss if miss else 0)
    return where(label.equals(ignored), 0, picked)


def negative_log_likelihood(
    logs: Tensor, labels: Tensor, ignored: int, smoothing: float, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Terms that add up to each row's loss, 0 if it is `ignored`, and the divisor of the mean."""
    rows, columns = reshape(labels, [*labels.shape, 1]), logs.beside(Coordinate(logs.shape))
    if weights:
        counts = _pick(weights, rows, columns, ignored=ignored, hit=-1, miss=0)
        logs = multiply(logs, weights)
    else:
        counts = _is_counted(labels, ignored=ignored)
    divisor, miss = Total()(counts), smoothing / largest(logs.type.columns)
    terms = _pick(logs, rows, columns, ignored=ignored, hit=1 - smoothing + miss, miss=miss)
    return terms, divisor
