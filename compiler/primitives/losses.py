"""The losses over classes, from log-probabilities as [rows..., classes] or from pooled scores."""

from __future__ import annotations

from functools import reduce

from compiler.primitives.base import Tensor
from compiler.primitives.contraction import ConvolveTransposed
from compiler.primitives.elementwise import Coordinate, Fill, Formula, add, multiply
from compiler.primitives.head import Head, HeadOperands, class_or_first
from compiler.primitives.movement import TakeRows, crop, reshape
from compiler.primitives.normalization import softmax
from compiler.primitives.reduction import RowMax, RowSum, Total
from compiler.scalar.expression import Scalar, where
from compiler.scalar.functions import detach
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


@Formula
def _counted_label(label: Scalar, *, ignored: int, classes: int) -> Scalar:
    return where(label.equals(ignored) | (label >= classes), -1, label)


def counted_labels(labels: Tensor, ignored: int, classes: int) -> Tensor:
    """Each is a class, or else negative."""
    return _counted_label(labels, ignored=ignored, classes=classes)


@Formula
def _if_counted(label: Scalar, x: Scalar) -> Scalar:
    return where(label < 0, 0, x)


@Formula
def _surprise(log: Scalar, weight: Scalar, *, share: float) -> Scalar:
    return log * weight * -share


@Formula
def _below_top(pooled: Scalar, peak: Scalar, top: Scalar) -> Scalar:
    return detach(peak - top) + pooled


@Formula
def _log_total(group: Scalar, log: Scalar, top: Scalar) -> Scalar:
    """Any group's score less its log-probability is the log-sum-exp of all."""
    return (group - log) + detach(top)


@Formula
def _with_smoothing(
    loss: Scalar, log_total: Scalar, weight: Scalar, total: Scalar, *, share: float
) -> Scalar:
    return (log_total * weight - total) * share + loss


def pooled_cross_entropy(
    pooled: Tensor,
    peaks: Tensor,
    head: Head,
    operands: HeadOperands[Tensor],
    smoothing: float,
    weights: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Each row's loss as [rows..., 1], and the divisor of the mean."""
    rows = operands.labels.shape
    labels, weight = reshape(operands.labels, [*rows, 1]), pooled.beside(Fill((), 1))
    if weights:
        weight = TakeRows()(reshape(weights, [head.classes, 1]), class_or_first(operands.labels))
    top = RowMax()(peaks)
    groups = _below_top(pooled, peaks, top)
    log = crop(softmax(groups, logarithm=True), len(rows), 0, 1)
    loss = _surprise(log, weight, share=1 - smoothing)
    if smoothing:
        weights = weights or pooled.beside(Fill((head.classes,), 1))
        log_total = _log_total(crop(groups, len(rows), 0, 1), log, top)
        total = _weighted_scores(head, operands, weights)
        share = smoothing / head.classes
        loss = _with_smoothing(loss, log_total, Total()(weights), total, share=share)
    return _if_counted(labels, loss), Total()(_if_counted(labels, weight))


def _weighted_scores(head: Head, operands: HeadOperands[Tensor], weights: Tensor) -> Tensor:
    """Each row's sum of them. Scores are linear, so the classes are summed first, once for all."""
    by_class, terms = reshape(weights, [1, head.classes]), []
    for filter, x, own in zip(head.filters, operands.inputs, operands.weights, strict=True):
        terms.append(RowSum()(multiply(x, ConvolveTransposed(filter, (1,))(by_class, own))))
    if operands.bias:
        terms.append(Total()(multiply(operands.bias, weights)))
    return reduce(add, terms)
