"""Dropout masks and noise. Each is a hash of its place, so it is drawn again and never stored."""

from __future__ import annotations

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


def _draw(position: Scalar, seed: Scalar, batches: Scalar, *, layer: int) -> Scalar:
    # Two keys, so that no two masks are one another's shift or permutation. Loops hoist both.
    first = _scramble(_scramble(_scramble(seed + 1) + layer) + batches)
    second = _scramble(_scramble(_scramble(batches + 1) + seed) + layer)
    return _scramble(_scramble(position.astype("uint32") + first) ^ second)


def kept_factor(position: Scalar, seed: Scalar, batches: Scalar, *, p: float, layer: int) -> Scalar:
    """0 with probability p, else 1 / (1 - p). A kernel runs it with `tir.scalars.compute`."""
    is_kept = (_draw(position, seed, batches, layer=layer) >> 1) >= round(p * 2**31)
    return where(is_kept, 1 / (1 - p) if p < 1 else 0, 0)


@Formula
def _drop(x: Scalar, *keys: Scalar, p: float, layer: int) -> Scalar:
    return x * kept_factor(*keys, p=p, layer=layer)


@Formula
def _noise(*keys: Scalar, layer: int) -> Scalar:
    """By Box and Muller's transform."""
    first = _draw(*keys, layer=layer)
    radius, angle = (
        ((bits >> 9).astype("int32").astype("float32") + 0.5) * 2**-23
        for bits in (first, _scramble(first + 0x9E3779B9))
    )
    return functions.sqrt(functions.log(radius) * -2) * functions.cos(angle * (2 * pi))


def dropout(x: Tensor, p: float, seed: Tensor, batches: Tensor, layer: int) -> Tensor:
    return _drop(x, x.beside(Position(x.shape)), seed, batches, p=p, layer=layer)


def standard_normal(shape: Shape, seed: Tensor, batches: Tensor, layer: int) -> Tensor:
    return _noise(seed.beside(Position(shape)), seed, batches, layer=layer)
