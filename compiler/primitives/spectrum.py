"""Spectrograms: the power of each frame of a signal, gathered by triangular filters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import cos, sin, tau
from typing import TYPE_CHECKING, ClassVar, Generic, NamedTuple

from compiler.primitives.base import Gather, Operand, Partials, Primitive, Tensor, TensorType
from compiler.primitives.window import Slide
from compiler.sizes import Shape, most_elements

if TYPE_CHECKING:
    from compiler.tir.cursor import Cursor, Readable
    from compiler.tir.vector import Vec

_RADICES = (4, 2, 3, 5, 7)


class Tables(NamedTuple, Generic[Operand]):
    """A spectrogram's constants. Filter m rises over run m of the bins, and falls over m + 1."""

    taper: Operand  # [taps]
    places: Operand  # [size]: where each tap must lie for the transform to end in order
    roots: Operand  # [size, 2]: those of unity, clockwise
    runs: Operand  # [filters + 2]: the first bin of each, and then the count of bins
    slopes: (
        Operand  # [bins, 2]: each one's weight in the filter that rises, and in that which falls
    )


def radices(size: int) -> tuple[int, ...] | None:
    """The stages of a transform of `size` real numbers, which are taken as half as many complex."""
    left, found = size // 2, []
    for radix in _RADICES:
        while left % radix == 0:
            left //= radix
            found.append(radix)
    return tuple(found) if left == 1 and size % 2 == 0 else None


def places(size: int) -> list[int]:
    """Pairs of taps, at their number with its digits reversed."""
    reversed_digits = [0]
    for radix in radices(size) or ():
        span = len(reversed_digits)
        reversed_digits = [low + span * high for low in reversed_digits for high in range(radix)]
    return [2 * pair + part for pair in reversed_digits for part in range(2)]


def roots(size: int) -> list[float]:
    return [part(-tau * power / size) for power in range(size) for part in (cos, sin)]


@dataclass(frozen=True)
class Framed(Primitive):
    slide: Slide
    size: int  # of the transform, to which zeros fill a frame up
    filters: int

    fused_operands: ClassVar[int] = 1

    def frames(self, x: TensorType) -> Shape:
        return (*x.shape[:-1], self.slide.outputs(x.columns))

    def flops(self, *operands: TensorType) -> int:
        return most_elements(self.frames(operands[0])) * 4 * self.size * self.size.bit_length()


@dataclass(frozen=True)
class Spectrogram(Framed):
    """x [..., T] and `Tables` give [..., frames, filters]. No frame or spectrum is stored."""

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType((*self.frames(operands[0]), self.filters)),)

    def gradient(self, adjoint: Tensor, results: Sequence[Tensor], *operands: Tensor) -> Partials:
        by_frame = SpectrogramBack(self.slide, self.size, self.filters)(*operands, adjoint)
        return (OverlapAdd(self.slide, operands[0].shape)(by_frame),)


@dataclass(frozen=True)
class SpectrogramBack(Framed):
    """x, `Tables` and the adjoint [..., frames, filters] give the frames': [..., frames, taps]."""

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType((*self.frames(operands[0]), self.slide.taps)),)


@dataclass(frozen=True)
class OverlapAdd(Gather):
    """Adds frames [..., frames, taps] into the signal [..., T] that they were cut from."""

    slide: Slide
    shape: Shape

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(self.shape),)

    def element(self, at: Cursor, *operands: Readable) -> tuple[Vec, ...]:
        (frames,), slide, width = operands, self.slide, at.lanes.width
        position, overlaps = at.position, -(-(slide.taps + width - 1) // slide.stride)
        latest, _ = at.divide(at.lanes.start + (slide.before + width - 1), slide.stride)
        total = at.sum(overlaps)
        for (back,) in at.grid([overlaps]):
            frame = latest - back
            for _ in at.within([frame], [frames.extents[-2]]):
                taps = at.lanes + (slide.before - frame * slide.stride)
                taps = taps.only((taps.columns >= 0) & (taps.columns < slide.taps))
                total.add(taps.filled(frames.at([*position, frame], taps), 0))
        return (total.by_lane,)
