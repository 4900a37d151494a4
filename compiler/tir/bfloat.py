"""Pairs of bfloat16 numbers, each pair carried in the bits of one float32 lane."""

from __future__ import annotations

from tvm import tirx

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


def pair_lanes(first: Vec, second: Vec) -> Vec:
    """Lane i pairs lane i of each."""
    halves = Vec(tirx.reinterpret("int16x32", pair_neighbours(first, second).expr), "int16", 32)
    riffled = shuffle([halves], [lane // 2 + lane % 2 * WIDTH for lane in range(2 * WIDTH)])
    return Vec(tirx.reinterpret("float32x16", riffled.expr), "float32", WIDTH)


def rounded(value: Vec) -> Vec:
    """The nearest bfloat16, as a float32."""
    return pair_lanes(Vec.constant(0), value)


def add_products(total: Vec, left: Vec, right: Vec) -> Vec:
    """Each lane gains both products of its pairs, summed in float32."""
    return _call("bfloat_dot", total, left, right)
