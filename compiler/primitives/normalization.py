"""Normalisations, as reductions followed by one formula whose gradient accounts for them.

Statistics are operands that get no adjoint. The backward pass then needs the input and a few
small tensors, never the normalised values.
"""

from __future__ import annotations

from collections.abc import Callable

from compiler.primitives.base import Partials, Tensor
from compiler.primitives.elementwise import (
    Fill,
    Formula,
    add,
    broadcast_to,
    count_between,
    divide,
    multiply,
)
from compiler.primitives.movement import reshape
from compiler.primitives.reduction import Moments, RowMax, RowSum, exp_below, mean_to, sum_to
from compiler.scalar.expression import Scalar, where
from compiler.scalar.functions import bounded_exp, detach, log, rsqrt
from compiler.sizes import Shape


@Formula
def inverse_deviation(variance: Scalar, *, eps: float) -> Scalar:
    return rsqrt(detach(variance) + eps)


@Formula
def _squared_distance(x: Scalar, mean: Scalar) -> Scalar:
    return (x - mean) * (x - mean)


@Formula
def _distance(x: Scalar, mean: Scalar) -> Scalar:
    return x - mean


@Formula
def _corrected_variance(rough: Scalar, error: Scalar) -> Scalar:
    return where(error * error < rough, rough - error * error, 0)


def _mean_and_variance(x: Tensor, average: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The corrected two-pass algorithm, which is exact where all values are equal.

    There, whatever the mean had lost to rounding would be divided by the root of eps alone.
    """
    rough = average(x)
    error, squares = average(_distance(x, rough)), average(_squared_distance(x, rough))
    return add(rough, error), _corrected_variance(squares, error)


@Formula
def _centred_product(factor: Scalar, x: Scalar, mean: Scalar) -> Scalar:
    return factor * (x - mean)


@Formula
def rescale(x: Scalar, mean: Scalar, scale: Scalar, bias: Scalar) -> Scalar:
    """Normalisation by statistics that do not depend on x."""
    return (x - mean) * scale + bias


@Formula
def scale_and_shift(x: Scalar, scale: Scalar, shift: Scalar) -> Scalar:
    return x * scale + shift


@Formula
def _standardise(
    x: Scalar, mean: Scalar, scale: Scalar, bias: Scalar, inverse: Scalar, *, groups: int
) -> Scalar:
    """Normalisation by x's own statistics, shared by `groups` of channels, or by none if 0."""
    return rescale.body(x, mean, scale, bias)


@Formula
def _slope(weighted: Scalar, inverse: Scalar) -> Scalar:
    return weighted * inverse * inverse


@Formula
def _standardise_back(
    adjoint: Scalar, x: Scalar, mean: Scalar, scale: Scalar, shift: Scalar, slope: Scalar
) -> Scalar:
    return adjoint * scale - ((x - mean) * slope + shift)


@_standardise.gradient
def _(adjoint: Tensor, result: Tensor, *operands: Tensor, groups: int) -> Partials:
    x, mean, scale, _, inverse = operands
    total = sum_to(adjoint, mean.shape)
    weighted = sum_to(_centred_product(adjoint, x, mean), mean.shape)
    count = count_between(x, mean.shape)
    shift, spread = (
        _group_mean(divide(multiply(sums, scale), count), groups) for sums in (total, weighted)
    )
    back = _standardise_back(adjoint, x, mean, scale, shift, _slope(spread, inverse))
    return back, None, weighted, total


def _group_mean(per_channel: Tensor, groups: int) -> Tensor:
    if not groups:
        return per_channel
    batch, *_, channels = per_channel.shape
    grouped: Shape = (batch, groups, channels // groups)
    means = mean_to(reshape(per_channel, grouped), (batch, groups, 1))
    return reshape(broadcast_to(means, grouped), per_channel.shape)


def batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The normalised x, and the batch's mean and biased variance."""
    mean, variance = Moments().results(x)
    inverse = inverse_deviation(variance, eps=eps)
    return _standardise(x, mean, multiply(weight, inverse), bias, inverse, groups=0), mean, variance


@Formula
def moving_mean(running: Scalar, current: Scalar, *, momentum: float) -> Scalar:
    return running * (1 - momentum) + current * momentum


@Formula
def moving_variance(running: Scalar, biased: Scalar, count: Scalar, *, momentum: float) -> Scalar:
    return moving_mean.body(running, biased * (count / (count - 1)), momentum=momentum)


def group_norm(x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
    per_channel = (x.shape[0], *(1 for _ in x.shape[1:-1]), x.shape[-1])
    mean, variance = _mean_and_variance(x, lambda it: _group_mean(mean_to(it, per_channel), groups))
    inverse = inverse_deviation(variance, eps=eps)
    return _standardise(x, mean, multiply(weight, inverse), bias, inverse, groups=groups)


@Formula
def _standardise_row(
    x: Scalar, mean: Scalar, inverse: Scalar, weight: Scalar, bias: Scalar, *, centred: bool
) -> Scalar:
    return (x - mean) * inverse * weight + bias


@Formula
def _standardised_product(factor: Scalar, x: Scalar, mean: Scalar, inverse: Scalar) -> Scalar:
    return factor * ((x - mean) * inverse)


@Formula
def _standardise_row_back(
    adjoint: Scalar,
    weight: Scalar,
    x: Scalar,
    mean: Scalar,
    inverse: Scalar,
    shift: Scalar,
    spread: Scalar,
) -> Scalar:
    return (adjoint * weight - ((x - mean) * inverse * spread + shift)) * inverse


@_standardise_row.gradient
def _(adjoint: Tensor, result: Tensor, *operands: Tensor, centred: bool) -> Partials:
    x, mean, inverse, weight, _ = operands
    weighted = multiply(adjoint, weight)
    shift = _row_mean(weighted) if centred else mean
    spread = _row_mean(_standardised_product(weighted, x, mean, inverse))
    back = _standardise_row_back(adjoint, weight, x, mean, inverse, shift, spread)
    return back, None, None, _standardised_product(adjoint, x, mean, inverse), adjoint


def _row_mean(x: Tensor) -> Tensor:
    return mean_to(x, (*x.shape[:-1], 1))


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, eps: float) -> Tensor:
    """Without a bias it does not centre either, which makes it RMS normalisation."""
    zero = x.beside(Fill((), 0))
    if bias:
        mean, variance = _mean_and_variance(x, _row_mean)
    else:
        mean, variance = zero, _row_mean(_squared_distance(x, zero))
    inverse = inverse_deviation(variance, eps=eps)
    return _standardise_row(x, mean, inverse, weight, bias or zero, centred=bool(bias))


@Formula
def _log(x: Scalar) -> Scalar:
    return log(x)


@Formula
def _softmax(x: Scalar, peak: Scalar, total: Scalar) -> Scalar:
    return bounded_exp(x - peak) * (1 / total)


@Formula
def _log_softmax(x: Scalar, peak: Scalar, log_total: Scalar) -> Scalar:
    return (x - peak) - log_total


@Formula
def _log_softmax_back(adjoint: Scalar, result: Scalar, total: Scalar) -> Scalar:
    return adjoint - bounded_exp(result) * total


_softmax.gradient(
    lambda adjoint, result, *operands: (
        _centred_product(result, adjoint, RowSum()(multiply(adjoint, result))),
    )
)
_log_softmax.gradient(
    lambda adjoint, result, *operands: (_log_softmax_back(adjoint, result, RowSum()(adjoint)),)
)


def softmax(x: Tensor, logarithm: bool = False) -> Tensor:
    peak = RowMax()(x)
    total = RowSum()(exp_below(x, peak))
    return _log_softmax(x, peak, _log(total)) if logarithm else _softmax(x, peak, total)
