"""The functions that formulas are made of, each beside its derivative.

A rule is stated in terms of the result where that is possible, since the next layer keeps the
result anyway. At a kink or a tie it takes PyTorch's side. NaN stays NaN.
"""

from __future__ import annotations

from collections.abc import Callable
from math import e, inf, pi

from compiler.scalar.expression import Function, Number, Rule, Scalar, constant, where

_LARGEST_MULTIPLIED_POWER = 16


def _defined(rule: Rule) -> Callable[[Callable[..., Scalar]], Function]:
    """For a function whose definition would give a worse derivative, or another at a kink."""
    return lambda definition: Function(definition.__name__.lstrip("_"), rule, definition)


def _costly(name: str, rule: Rule | None) -> Function:
    return Function(name, rule, is_costly=True)


is_nan = Function("is_nan", dtype="bool")
floor = Function("floor", lambda adjoint, y, x: [])
sqrt = Function("sqrt", lambda adjoint, y, x: [adjoint / (y * 2)])
log = _costly("log", lambda adjoint, y, x: [adjoint / x])
tanh = _costly("tanh", lambda adjoint, y, x: [adjoint * (1 - y * y)])
sigmoid = _costly("sigmoid", lambda adjoint, y, x: [adjoint * y * (1 - y)])
sin: Function = _costly("sin", lambda adjoint, y, x: [adjoint * cos(x)])
cos: Function = _costly("cos", lambda adjoint, y, x: [-adjoint * sin(x)])
# It stops growing at exp(88), which saves work where the argument is known to be lower.
bounded_exp = _costly("bounded_exp", lambda adjoint, y, x: [adjoint * y])
log1p_of_fraction = _costly("log1p_of_fraction", lambda adjoint, y, x: [adjoint / (1 + x)])
# These take their own bell curve too, which their derivatives then share.
_erf = _costly("erf", lambda adjoint, y, x, bell: [adjoint * (bell * (2 / pi**0.5))])
_normal_cdf = _costly(
    "normal_cdf", lambda adjoint, y, x, bell: [adjoint * (bell * (2 * pi) ** -0.5)]
)
_pow: Function = _costly(
    "pow",
    lambda adjoint, y, x, exponent: [
        where(exponent.equals(0), 0, adjoint * (exponent * _pow(x, exponent - 1))),
        adjoint * where(x.equals(0) & (exponent >= 0), 0, y * log(x)),
    ],
)


@_defined(lambda adjoint, y, x: [])
def detach(x: Scalar) -> Scalar:
    return x


@_defined(lambda adjoint, y, x: [adjoint * y])
def exp(x: Scalar) -> Scalar:
    is_large = x > 87
    return bounded_exp(where(is_large, x - 1, x)) * where(is_large, e, 1)


rsqrt = Function(
    "rsqrt", lambda adjoint, y, x: [adjoint * (y * y * y * -0.5)], lambda x: 1 / sqrt(x), True
)


def erf(x: Scalar) -> Scalar:
    return _erf(x, bounded_exp(-(x * x)))


def normal_cdf(x: Scalar) -> Scalar:
    return _normal_cdf(x, bounded_exp(x * x * -0.5))


@_defined(lambda adjoint, y, x: [adjoint * sigmoid(x)])
def softplus(x: Scalar) -> Scalar:
    return relu(x) + log1p_of_fraction(bounded_exp(-abs(x)))


@_defined(lambda adjoint, y, x: [where((y > 0) | is_nan(y), adjoint, 0)])
def relu(x: Scalar) -> Scalar:
    return where(x < 0, 0, x)


@_defined(lambda adjoint, y, x: [where((y > 0) & (y < 6), adjoint, 0)])
def relu6(x: Scalar) -> Scalar:
    return _clamp(x, 0, 6)


@_defined(
    lambda adjoint, y, x, slope: [
        where((y if slope.value >= 0 else x) > 0, adjoint, adjoint * slope)
    ]
)
def leaky_relu(x: Scalar, slope: Scalar) -> Scalar:
    """The slope is a constant."""
    return where(x > 0, x, x * slope)


def _unless_beaten(adjoint: Scalar, own: Scalar, other: Scalar, is_beaten: Scalar) -> Scalar:
    return where(is_beaten, 0, where(own.equals(other), adjoint * 0.5, adjoint))


@_defined(lambda g, y, a, b: [_unless_beaten(g, a, b, a < b), _unless_beaten(g, b, a, b < a)])
def maximum(left: Scalar, right: Scalar) -> Scalar:
    return where((left < right) | is_nan(right), right, left)


@_defined(lambda g, y, a, b: [_unless_beaten(g, a, b, a > b), _unless_beaten(g, b, a, b > a)])
def minimum(left: Scalar, right: Scalar) -> Scalar:
    return where((left > right) | is_nan(right), right, left)


def _clamp(x: Scalar, low: Number, high: Number) -> Scalar:
    raised = where(x < low, low, x)
    return where(raised > high, high, raised)


@_defined(
    lambda adjoint, y, x, low, high: [
        where((x >= low) & (x <= high), adjoint, 0),
        where((x < low) & (low < high), adjoint, 0),
        where((x > high) | (high < low), adjoint, 0),
    ]
)
def clamp(x: Scalar, low: Scalar, high: Scalar) -> Scalar:
    if low.is_constant and high.is_constant:
        return _clamp(x, low, high)
    return minimum(maximum(x, low), high)


def at_most(x: Scalar, high: float) -> Scalar:
    return clamp(x, -inf, high)


def power(x: Scalar, exponent: Scalar) -> Scalar:
    """Only an exponent that no product or root can stand for costs a call of the C library."""
    fixed = exponent.value if exponent.is_constant else inf
    if abs(fixed) == 0.5:
        return sqrt(x) if fixed > 0 else rsqrt(x)
    if abs(fixed) <= _LARGEST_MULTIPLIED_POWER and fixed.is_integer():
        return _whole_power(x, exponent)
    return _pow(x, exponent)


def _whole_power_rule(adjoint: Scalar, y: Scalar, x: Scalar, exponent: Scalar) -> list[Scalar]:
    slope = _whole_power(x, exponent.value - 1) * exponent if exponent.value else exponent
    return [adjoint * slope]


@_defined(_whole_power_rule)
def _whole_power(x: Scalar, exponent: Scalar) -> Scalar:
    count = int(exponent.value)
    if count < 0:
        return 1 / _whole_power(x, -count)
    if count < 2:
        return x if count else constant(1, x.dtype)
    half = _whole_power(x, count // 2)
    return half * half * x if count % 2 else half * half
