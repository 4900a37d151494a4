"""Vector values. One of width 1 is a scalar, and widens to match whatever it meets."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ClassVar, TypeAlias

from numpy import vectorize
from numpy.polynomial import Chebyshev, Polynomial
from tvm import tirx

from compiler.tir.builder import Expr, Index, expression, let

Number: TypeAlias = "Vec | float"
_Binary: TypeAlias = Callable[["Vec", Number], "Vec"]

LOWEST = -3e38  # in place of -inf, since two of those have no difference
# Adding 1.5 * 2^23 rounds to a whole number and leaves it in the low bits, with an exponent's bias.
_ROUNDER = 1.5 * 2**23 + 127


def vector_type(dtype: str, width: int) -> str:
    return dtype if width == 1 else f"{dtype}x{width}"


def _operator(node: Any, reflected: bool = False, result: str | None = None) -> Any:
    def apply(self: Vec, other: Number) -> Vec:
        left, right = self.matched(other)
        operands = (right.expr, left.expr) if reflected else (left.expr, right.expr)
        return Vec(node(*operands), result or left.dtype, left.width)

    return apply


def _wrapping(node: Any, reflected: bool = False) -> Any:
    """TVM tells LLVM that unsigned arithmetic never overflows, which a hash's does all the time.

    So it is done in 64 bits, where that is true, and compilers then narrow it again.
    """
    plain = _operator(node, reflected)

    def apply(self: Vec, other: Number) -> Any:
        if self.dtype != "uint32":
            return plain(self, other)
        return plain(*(side.astype("uint64") for side in self.matched(other))).astype("uint32")

    return apply


class Vec:
    __slots__ = ("dtype", "expr", "width")

    def __init__(self, expr: Expr, dtype: str, width: int) -> None:
        self.expr, self.dtype, self.width = expr, dtype, width

    @staticmethod
    def constant(value: float, dtype: str = "float32", width: int = 1) -> Vec:
        if dtype == "float32" and abs(value) > 3.4028235e38:
            value = math.copysign(math.inf, value)
        is_float = dtype.startswith("float")
        scalar = tirx.FloatImm(dtype, value) if is_float else tirx.IntImm(dtype, int(value))
        return Vec(scalar, dtype, 1).widened(width)

    @staticmethod
    def index(first: Index, width: int = 1) -> Vec:
        """first, first + 1, ..."""
        start = Vec(expression(first), "int32", 1)
        if width == 1:
            return start
        return start + Vec(tirx.Ramp(expression(0), 1, width), "int32", width)

    def widened(self, width: int) -> Vec:
        if self.width >= width:
            return self
        return Vec(tirx.Broadcast(self.expr, width), self.dtype, width)

    def matched(self, other: Number) -> tuple[Vec, Vec]:
        if not isinstance(other, Vec):
            other = Vec.constant(other, self.dtype)
        return self.widened(other.width), other.widened(self.width)

    def shared(self) -> Vec:
        """The same value, computed here once however often it is used."""
        assert self.dtype != "bool" or self.width == 1, "TIR cannot keep a vector of truth values"
        return Vec(expression(let(self.expr)), self.dtype, self.width)

    __add__: ClassVar[_Binary] = _wrapping(tirx.Add)
    __radd__: ClassVar[_Binary] = _wrapping(tirx.Add, reflected=True)
    __sub__: ClassVar[_Binary] = _operator(tirx.Sub)
    __rsub__: ClassVar[_Binary] = _operator(tirx.Sub, reflected=True)
    __mul__: ClassVar[_Binary] = _wrapping(tirx.Mul)
    __rmul__: ClassVar[_Binary] = _wrapping(tirx.Mul, reflected=True)
    __truediv__: ClassVar[_Binary] = _operator(tirx.Div)
    __rtruediv__: ClassVar[_Binary] = _operator(tirx.Div, reflected=True)
    __xor__: ClassVar[_Binary] = _operator(tirx.bitwise_xor)
    __lshift__: ClassVar[_Binary] = _operator(tirx.shift_left)
    __rshift__: ClassVar[_Binary] = _operator(tirx.shift_right)
    __lt__: ClassVar[_Binary] = _operator(tirx.LT, result="bool")
    __le__: ClassVar[_Binary] = _operator(tirx.LE, result="bool")
    __gt__: ClassVar[_Binary] = _operator(tirx.GT, result="bool")
    __ge__: ClassVar[_Binary] = _operator(tirx.GE, result="bool")
    __and__: ClassVar[_Binary] = _operator(tirx.And)
    __or__: ClassVar[_Binary] = _operator(tirx.Or)
    equals: ClassVar[_Binary] = _operator(tirx.EQ, result="bool")

    def __neg__(self) -> Vec:
        return self * -1

    def select(self, then: Number, otherwise: Number) -> Vec:
        """Per lane of this condition. Two plain numbers are taken as float32."""
        if isinstance(then, Vec):
            then, otherwise = then.matched(otherwise)
        elif isinstance(otherwise, Vec):
            otherwise, then = otherwise.matched(then)
        else:
            then, otherwise = Vec.constant(then), Vec.constant(otherwise)
        width = max(self.width, then.width)
        arms = (arm.widened(width).expr for arm in (then, otherwise))
        return Vec(tirx.Select(self.expr, *arms), then.dtype, width)

    def at_least(self, floor: Number) -> Vec:
        """NaN stays NaN, here and in `at_most`."""
        value = self.shared()
        return (value < floor).select(floor, value)

    def at_most(self, ceiling: Number) -> Vec:
        value = self.shared()
        return (value > ceiling).select(ceiling, value)

    def is_nan(self) -> Vec:
        return Vec(tirx.isnan(self.expr), "bool", self.width)

    def astype(self, dtype: str) -> Vec:
        if dtype == self.dtype:
            return self
        return Vec(tirx.Cast(vector_type(dtype, self.width), self.expr), dtype, self.width)

    def bits_as(self, dtype: str) -> Vec:
        if dtype == self.dtype:
            return self
        return Vec(tirx.reinterpret(vector_type(dtype, self.width), self.expr), dtype, self.width)

    def masked_bits(self, mask: Vec | int) -> Vec:
        bits, mask = self.bits_as("int32" if isinstance(mask, int) else mask.dtype).matched(mask)
        return Vec(tirx.bitwise_and(bits.expr, mask.expr), mask.dtype, bits.width).bits_as(
            self.dtype
        )

    def intrinsic(self, name: str, *others: Number) -> Vec:
        """One of TIR's own functions. Most become library calls, so keep them off hot loops."""
        operands = [self, *(self.matched(other)[1] for other in others)]
        width = max(operand.width for operand in operands)
        arguments = (operand.widened(width).expr for operand in operands)
        result = tirx.call_intrin(vector_type(self.dtype, width), f"tirx.{name}", *arguments)
        return Vec(result, self.dtype, width)

    def sqrt(self) -> Vec:
        return self.intrinsic("sqrt")

    def abs(self) -> Vec:
        return self.intrinsic("fabs")

    def fold(self, combine: Callable[[Vec, Vec], Vec]) -> Vec:
        """Combine the lanes into a scalar, pairwise."""
        value = self
        while value.width > 1:
            value, half = value.shared(), value.width // 2
            halves = (shuffle([value], range(start, start + half)) for start in (0, half))
            value = combine(*halves)
        return value

    def exp(self) -> Vec:
        power, fraction = self._exp_parts()
        return fraction * power + power

    def exp2_of_negative(self, is_coarse: bool = False) -> Vec:
        """2^x for x up to 0, within 3e-7 of itself, or if `is_coarse` 2e-4."""
        value = self.at_least(-127).shared()
        shifted = (value + _ROUNDER).shared()
        rest = (value - (shifted - _ROUNDER)).shared()
        slope = rest._approximate(_exp2_slope, -0.5, 0.5, degree=2 if is_coarse else 4)
        return (slope * rest + 1) * (shifted.bits_as("int32") << 23).bits_as("float32")

    def tanh(self) -> Vec:
        value = self.shared()
        power, fraction = (value.abs().at_most(10) * 2)._exp_parts()
        exp_minus_one = (fraction * power + (power - 1)).shared()
        # Near 1 it is taken as its distance from 1, whose error the derivative magnifies.
        is_near_one = exp_minus_one > 2
        ratio = is_near_one.select(-2, exp_minus_one) / (exp_minus_one + 2)
        size = (ratio + is_near_one.select(1, 0)).shared()
        return (value < 0).select(-size, size)

    def sigmoid(self) -> Vec:
        return 1 / (1 + (-self).exp())

    def log1p_of_fraction(self) -> Vec:
        """log(1 + x) for x from -1/2 to 1, as 2 artanh(x / (2 + x))."""
        value = self.shared()
        ratio = (value / (value + 2)).shared()
        return ratio * (ratio * ratio)._approximate(_twice_artanh_over_root, 0, 1 / 9, degree=4)

    def log(self) -> Vec:
        value = self.shared()
        bits = value.abs().bits_as("int32").shared()  # with its sign, C's int32 could overflow
        # Split off the power of two that leaves a number between the roots of 1/2 and of 2.
        exponent = ((bits - _BITS_OF_ROOT_OF_HALF) >> 23).shared()
        rest = (bits - (exponent << 23)).bits_as("float32")
        regular = exponent.astype("float32") * math.log(2) + (rest - 1).log1p_of_fraction()
        irregular = value.equals(0).select(-math.inf, (value < 0).select(math.nan, value))
        return ((value > 0) & (value < math.inf)).select(regular, irregular)

    def sin(self, quarter_turns: int = 0) -> Vec:
        """Half turns are taken off in float64, which keeps it accurate up to about 1e9."""
        half_turns = (self.astype("float64") * (1 / math.pi) + quarter_turns / 2).shared()
        whole = (half_turns + 0.5).intrinsic("floor").shared()
        rest = (half_turns - whole).astype("float32").shared()
        parity = (whole - (whole * 0.5).intrinsic("floor") * 2).astype("float32")
        return (
            rest * (rest * rest)._approximate(_sine_over_root, 0, 0.25, degree=5) * (1 - parity * 2)
        )

    def cos(self) -> Vec:
        return self.intrinsic("cos") if self.dtype == "float64" else self.sin(quarter_turns=1)

    def normal_cdf(self, bell: Vec) -> Vec:
        """`bell` is exp(-x^2 / 2)."""
        value = self.shared()
        tail = value._normal_tail(bell)
        return (value < 0).select(tail, 1 - tail)

    def erf(self, bell: Vec) -> Vec:
        """`bell` is exp(-x^2). Near 0 the tail would lose its relative accuracy."""
        value = self.shared()
        near = value * (value * value)._approximate(_erf_over_root, 0, 0.49, degree=4)
        far = ((value * math.sqrt(2))._normal_tail(bell) * -2 + 1).shared()
        return (value.abs() < 0.7).select(near, (value < 0).select(-far, far))

    def _normal_tail(self, bell: Vec) -> Vec:
        """The standard normal distribution's probability beyond |x|."""
        inverse = (1 / (self.abs() * _TAIL_RATE + 1)).shared()
        series = inverse._approximate(_tail_over_bell, 1 / (1 + 9 * _TAIL_RATE), 1, degree=6)
        return (series * inverse * bell).shared()

    def _exp_parts(self) -> tuple[Vec, Vec]:
        """A power of two p and a small f, such that exp(x) = p * (1 + f)."""
        value = self.at_least(-88).at_most(88).shared()
        shifted = (value * (1 / math.log(2)) + _ROUNDER).shared()
        exponent = (shifted - _ROUNDER).shared()
        # The coarse part of ln 2 has few enough bits that its product is exact.
        coarse = round(math.log(2) * 2**12) / 2**12
        rest = (exponent * (coarse - math.log(2)) + (exponent * -coarse + value)).shared()
        series = rest._approximate(_exp_remainder, -0.35, 0.35, degree=4)
        power = (shifted.bits_as("int32") << 23).bits_as("float32")
        return power.shared(), (series * (rest * rest) + rest).shared()

    def _approximate(
        self, function: Callable[[float], float], low: float, high: float, degree: int
    ) -> Vec:
        value = self.shared()
        *lower, highest = _fit(function, low, high, degree)
        total = Vec.constant(highest)
        for coefficient in reversed(lower):
            total = total * value + coefficient
        return total


@cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The coefficients of a near-best polynomial, rounded so that every machine gets the same."""
    series = Chebyshev.interpolate(vectorize(function), degree, [low, high])
    return [float(f"{term:.9g}") for term in series.convert(kind=Polynomial).coef]


def _exp_remainder(x: float) -> float:
    """(exp(x) - 1 - x) / x^2."""
    return sum(x**power / math.factorial(power + 2) for power in range(12))


def _exp2_slope(x: float) -> float:
    """(2^x - 1) / x."""
    return math.log(2) * (1 + x * math.log(2) * _exp_remainder(x * math.log(2)))


def _twice_artanh_over_root(square: float) -> float:
    return 2 * math.atanh(math.sqrt(square)) / math.sqrt(square)


def _sine_over_root(square: float) -> float:
    return math.sin(math.pi * math.sqrt(square)) / math.sqrt(square)


def _erf_over_root(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


_BITS_OF_ROOT_OF_HALF = 0x3F3504F3
_TAIL_RATE = 0.26  # any value works; this one lets a short polynomial fit


def _tail_over_bell(inverse: float) -> float:
    x = (1 / inverse - 1) / _TAIL_RATE
    return math.erfc(x / math.sqrt(2)) / 2 * math.exp(x * x / 2) / inverse


def shuffle(vectors: Sequence[Vec], picks: Sequence[int]) -> Vec:
    """The picked lanes of vectors laid end to end."""
    if vectors[0].width == len(picks) == 1:
        return vectors[picks[0]]
    # TIR wants at least as many lanes to pick from.
    vectors = [*vectors] * -(-len(picks) // sum(vector.width for vector in vectors))
    picked = tirx.Shuffle([vector.expr for vector in vectors], [expression(p) for p in picks])
    return Vec(picked, vectors[0].dtype, len(picks))


def transpose(rows: Sequence[Vec]) -> list[Vec]:
    """The columns of a matrix whose sides are powers of two."""
    height, width = len(rows), rows[0].width
    if height == 1 or width == 1:
        return [shuffle(rows, range(column, height * width, width)) for column in range(width)]
    # Riffling the matrix's two halves rotates each element's flat index by one bit.
    riffle = [lane // 2 + lane % 2 * width for lane in range(2 * width)]
    for _ in range(height.bit_length() - 1):
        pairs = zip(rows[: height // 2], rows[height // 2 :], strict=True)
        halves = (riffle[:width], riffle[width:])
        rows = [shuffle(pair, half).shared() for pair in pairs for half in halves]
    columns = []
    for start in range(0, height * width, height):
        pieces = rows[start // width : (start + height - 1) // width + 1]
        picks = range(start % width, start % width + height)
        columns.append(pieces[0] if height == width else shuffle(pieces, picks))
    return columns


def sum_each(vectors: Sequence[Vec]) -> Vec:
    """Lane i is the sum of vector i's lanes. There are no more vectors than each has lanes."""
    width, count = vectors[0].width, 1 << (len(vectors) - 1).bit_length()
    vectors = [vector.shared() for vector in vectors]
    vectors += vectors[-1:] * (count - len(vectors))
    # Each round halves the lanes that a sum is spread over, and so fits twice as many in a vector.
    for spread in (width >> done for done in range(1, width.bit_length())):
        pairs = [vectors[start : start + 2] for start in range(0, len(vectors), 2)]
        lower = [lane for lane in range(sum(v.width for v in pairs[0])) if not lane & spread]
        upper = [lane + spread for lane in lower]
        vectors = [(shuffle(pair, lower) + shuffle(pair, upper)).shared() for pair in pairs]
    return vectors[0]
