"""Pairs of bfloat16 numbers, each pair carried in the bits of one float32 lane."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from compiler.tir.memory import SCALAR, Lanes, Pointer
from compiler.tir.vector import Vec, shuffle

WIDTH = 16

# TVM cannot name LLVM's bfloat type, so two instructions are reached through these casts.
LLVM_CASTS = """
declare <32 x bfloat> @llvm.x86.avx512bf16.cvtne2ps2bf16.512(<16 x float>, <16 x float>)
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)

define <16 x float> @bfloat_round(<16 x float> %low, <16 x float> %high) {
  %r = call <32 x bfloat> @llvm.x86.avx512bf16.cvtne2ps2bf16.512(
      <16 x float> %high, <16 x float> %low)
  %bits = bitcast <32 x bfloat> %r to <16 x float>
  ret <16 x float> %bits
}

define <16 x float> @bfloat_dot(<16 x float> %sum, <16 x float> %left, <16 x float> %right) {
  %l = bitcast <16 x float> %left to <32 x bfloat>
  %r = bitcast <16 x float> %right to <32 x bfloat>
  %result = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
      <16 x float> %sum, <32 x bfloat> %l, <32 x bfloat> %r)
  ret <16 x float> %result
}
"""


def _call(name: str, *operands: Vec) -> Vec:
    arguments = (operand.bits_as("float32").widened(WIDTH).expr for operand in operands)
    return Vec(tirx.call_pure_extern("float32x16", name, *arguments), "float32", WIDTH)


def pair_neighbours(low: Vec, high: Vec) -> Vec:
    """Of the two vectors laid end to end, lane i pairs elements 2i and 2i + 1."""
    return _call("bfloat_round", low, high)


def _halves(low: Vec, high: Vec) -> Vec:
    return Vec(tirx.reinterpret("int16x32", pair_neighbours(low, high).expr), "int16", 2 * WIDTH)


def pair_lanes(first: Vec, second: Vec) -> Vec:
    """Lane i pairs lane i of each."""
    halves = _halves(first, second)
    riffled = shuffle([halves], [lane // 2 + lane % 2 * WIDTH for lane in range(2 * WIDTH)])
    return Vec(tirx.reinterpret("float32x16", riffled.expr), "float32", WIDTH)


def rounded(value: Vec) -> Vec:
    """The nearest bfloat16, as a float32."""
    return pair_lanes(Vec.constant(0), value)


def add_products(total: Vec, left: Vec, right: Vec) -> Vec:
    """Each lane gains both products of its pairs, summed in float32."""
    return _call("bfloat_dot", total, left, right)


def pair_exact_lanes(first: Vec, second: Vec) -> Vec:
    """The same as `pair_lanes`, for numbers that need no rounding."""
    low = (first.bits_as("int32") >> 16).masked_bits(0xFFFF)
    return (low ^ second.bits_as("int32")).bits_as("float32")


@dataclass(frozen=True, eq=False)
class RoundingPointer(Pointer):
    """Its buffer is of bfloat16 numbers, as int16, and each passes as a float32."""

    def load(self, lanes: Lanes = SCALAR) -> Vec:
        return (self._plain.load(lanes).astype("int32") << 16).bits_as("float32").shared()

    def store(self, value: Vec | float, lanes: Lanes = SCALAR) -> None:
        assert isinstance(value, Vec)
        whole = shuffle([value.shared()], [lane % value.width for lane in range(WIDTH)]).shared()
        self._plain.store(shuffle([_halves(whole, whole)], range(lanes.width)), lanes)

    @property
    def _plain(self) -> Pointer:
        return Pointer(self.buffer, "int16", self.offset)
