"""Dropout masks and noise. Each is a hash of its place, so it is drawn again and never stored."""

from __future__ import annotations

from collections.abc import Sequence
from math import pi

from compiler.primitives.base import Tensor
from compiler.primitives.elementwise import Formula, Position
from compiler.scalar import functions
from compiler.scalar.expression import Function, Scalar, where
from compiler.sizes import Shape, most_elements


def _mix(bits: Scalar) -> Scalar:
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's constants
        bits = (bits ^ (bits >> shift)) * multiplier
    return bits ^ (bits >> 16)


# A bijection of 32-bit words in which each input bit affects each output bit.
_scramble = Function("scramble", definition=_mix, is_costly=True)


def _draw(
    position: Scalar, seed: Scalar, batches: Scalar, layer: Scalar, sample: Scalar, *, stride: int
) -> Scalar:
    """The layer's number is data, so that equal layers share their kernels.

    `sample` is the call's first in its batch, and `stride` how many positions each sample has.
    """
    layer, sample = (one.astype("int32").astype("uint32") for one in (layer, sample))
    # Two keys, so that no two masks are one another's shift or permutation. Loops hoist both.
    first = _scramble(_scramble(_scramble(seed + 1) + layer) + batches)
    second = _scramble(_scramble(_scramble(batches + 1) + seed) + layer)
    start = first + sample * (stride % 2**32)
    return _scramble(_scramble(position.astype("uint32") + start) ^ second)


def kept_factor(position: Scalar, *keys: Scalar, p: float, stride: int) -> Scalar:
    """0 with probability p, else 1 / (1 - p). A kernel runs it with `tir.scalars.compute`."""
    is_kept = (_draw(position, *keys, stride=stride) >> 1) >= round(p * 2**31)
    return where(is_kept, 1 / (1 - p) if p < 1 else 0, 0)


@Formula
def _drop(x: Scalar, *keys: Scalar, p: float, stride: int) -> Scalar:
    return x * kept_factor(*keys, p=p, stride=stride)


@Formula
def _noise(*keys: Scalar, stride: int) -> Scalar:
    """By Box and Muller's transform."""
    first = _draw(*keys, stride=stride)
    radius, angle = (
        ((bits >> 9).astype("int32").astype("float32") + 0.5) * 2**-23
        for bits in (first, _scramble(first + 0x9E3779B9))
    )
    return functions.sqrt(functions.log(radius) * -2) * functions.cos(angle * (2 * pi))


def dropout(x: Tensor, p: float, keys: Sequence[Tensor]) -> Tensor:
    return _drop(x, x.beside(Position(x.shape)), *keys, p=p, stride=_stride(x.shape))


def standard_normal(shape: Shape, keys: Sequence[Tensor]) -> Tensor:
    return _noise(keys[0].beside(Position(shape)), *keys, stride=_stride(shape))


def _stride(shape: Shape) -> int:
    """A value that is the same for all samples is so in every piece of a batch, too."""
    return 0 if shape[0] == 1 else most_elements(shape[1:])
