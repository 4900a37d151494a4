"""Dropout masks and noise. Each is a hash of its place, so it is drawn again and never stored."""

from __future__ import annotations

from collections.abc import Sequence
from math import pi

from compiler.primitives.base import Tensor
from compiler.primitives.elementwise import Formula, Position
from compiler.scalar import functions
from compiler.scalar.expression import Function, Scalar, where
from compiler.sizes import Shape


def _mix(bits: Scalar) -> Scalar:
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's constants
        bits = (bits ^ (bits >> shift)) * multiplier
    return bits ^ (bits >> 16)


# A bijection of 32-bit words in which each input bit affects each output bit.
_scramble = Function("scramble", definition=_mix, is_costly=True)


def _draw(position: Scalar, seed: Scalar, batches: Scalar, layer: Scalar) -> Scalar:
    """The layer's number is data, so that equal layers share their kernels."""
    layer = layer.astype("int32").astype("uint32")
    # Two keys, so that no two masks are one another's shift or permutation. Loops hoist both.
    first = _scramble(_scramble(_scramble(seed + 1) + layer) + batches)
    second = _scramble(_scramble(_scramble(batches + 1) + seed) + layer)
    return _scramble(_scramble(position.astype("uint32") + first) ^ second)


def kept_factor(position: Scalar, *keys: Scalar, p: float) -> Scalar:
    """0 with probability p, else 1 / (1 - p). A kernel runs it with `tir.scalars.compute`."""
    is_kept = (_draw(position, *keys) >> 1) >= round(p * 2**31)
    return where(is_kept, 1 / (1 - p) if p < 1 else 0, 0)


@Formula
def _drop(x: Scalar, *keys: Scalar, p: float) -> Scalar:
    return x * kept_factor(*keys, p=p)


@Formula
def _noise(*keys: Scalar) -> Scalar:
    """By Box and Muller's transform."""
    first = _draw(*keys)
    radius, angle = (
        ((bits >> 9).astype("int32").astype("float32") + 0.5) * 2**-23
        for bits in (first, _scramble(first + 0x9E3779B9))
    )
    return functions.sqrt(functions.log(radius) * -2) * functions.cos(angle * (2 * pi))


def dropout(x: Tensor, p: float, keys: Sequence[Tensor]) -> Tensor:
    return _drop(x, x.beside(Position(x.shape)), *keys, p=p)


def standard_normal(shape: Shape, keys: Sequence[Tensor]) -> Tensor:
    return _noise(keys[0].beside(Position(shape)), *keys)
