"""Pooling over [batch, spatial axes..., channels]. Gradients gather too, so nothing races."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from compiler.primitives.base import Gather, Partials, Tensor, TensorType
from compiler.primitives.window import Window, window_outputs, window_taps
from compiler.sizes import Shape

if TYPE_CHECKING:
    from compiler.tir.builder import Index
    from compiler.tir.cursor import Cursor, Readable
    from compiler.tir.vector import Vec


@dataclass(frozen=True)
class _Pool(Gather):
    window: Window

    def pooled(self, x: TensorType) -> Shape:
        return (x.shape[0], *window_outputs(self.window, x.shape[1:-1]), x.columns)

    def flops(self, *operands: TensorType) -> int:
        return TensorType(self.pooled(operands[0])).elements * window_taps(self.window)

    def covered(self, at: Cursor, x: Readable) -> Iterator[tuple[Index, Vec]]:
        """Loop over the window's taps that are not padding, giving each one's number and value."""
        sample, *place = at.position
        sizes = [slide.taps for slide in self.window]
        for taps in at.grid(sizes):
            steps = zip(self.window, place, taps, strict=True)
            source = [output * slide.stride - slide.before + tap for slide, output, tap in steps]
            padded = [axis for axis, slide in enumerate(self.window) if slide.before]
            for _ in at.within([source[a] for a in padded], [x.extents[a + 1] for a in padded]):
                yield at.ravel(taps, sizes), x.at([sample, *source], at.lanes)


@dataclass(frozen=True)
class _Unpool(Gather):
    window: Window
    shape: Shape

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(self.shape),)

    @property
    def overlaps(self) -> list[int]:
        """The most windows that hold one element, along each axis."""
        return [-(-slide.taps // slide.stride) for slide in self.window]

    def covering(self, at: Cursor, pooled: Readable) -> Iterator[tuple[Index, list[Index]]]:
        """Loop over the windows that hold this element, giving its tap and each one's position."""
        sample, *place = at.position
        sizes = [slide.taps for slide in self.window]
        latest = [
            at.divide(i + s.before, s.stride) for s, i in zip(self.window, place, strict=True)
        ]
        for backs in at.grid(self.overlaps):
            steps = list(zip(self.window, latest, backs, strict=True))
            outputs = [output - back for _, (output, _), back in steps]
            taps = [tap + back * slide.stride for slide, (_, tap), back in steps]
            for _ in at.within(outputs + taps, [*pooled.extents[1:-1], *sizes]):
                yield at.ravel(taps, sizes), [sample, *outputs]


@dataclass(frozen=True)
class MaxPool(_Pool):
    """Also gives the tap that won: the first of equals, or the last NaN, as in PyTorch."""

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        shape = self.pooled(operands[0])
        tap_type = "uint8" if window_taps(self.window) <= 256 else "int32"
        return TensorType(shape), TensorType(shape, tap_type)

    def gradient(self, adjoint: Tensor, results: Sequence[Tensor], *operands: Tensor) -> Partials:
        return (MaxUnpool(self.window, operands[0].shape)(adjoint, results[1]),)

    def element(self, at: Cursor, *operands: Readable) -> tuple[Vec, ...]:
        best, winner = at.variable(-math.inf), at.variable(0, "int32")
        for tap, value in self.covered(at, operands[0]):
            wins = (value > best.current) | value.is_nan()
            winner.set(wins.select(at.number(tap), winner.current))
            best.set(wins.select(value, best.current))
        return best.current, winner.current


@dataclass(frozen=True)
class MaxUnpool(_Unpool):
    fused_operands: ClassVar[int] = 0

    def element(self, at: Cursor, *operands: Readable) -> tuple[Vec, ...]:
        adjoint, winners = operands
        total = at.sum(math.prod(self.overlaps))
        for tap, position in self.covering(at, adjoint):
            won = winners.at(position, at.lanes).astype("int32").equals(at.number(tap))
            total.add(won.select(adjoint.at(position, at.lanes), 0))
        return (total.by_lane,)


@dataclass(frozen=True)
class AveragePool(_Pool):
    """Padding counts towards the average."""

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(self.pooled(operands[0])),)

    def gradient(self, adjoint: Tensor, results: Sequence[Tensor], *operands: Tensor) -> Partials:
        return (AverageUnpool(self.window, operands[0].shape)(adjoint),)

    def element(self, at: Cursor, *operands: Readable) -> tuple[Vec, ...]:
        total = at.sum(window_taps(self.window))
        for _, value in self.covered(at, operands[0]):
            total.add(value)
        return (total.by_lane * (1 / window_taps(self.window)),)


@dataclass(frozen=True)
class AverageUnpool(_Unpool):
    def element(self, at: Cursor, *operands: Readable) -> tuple[Vec, ...]:
        total = at.sum(math.prod(self.overlaps))
        for _, position in self.covering(at, operands[0]):
            total.add(operands[0].at(position, at.lanes))
        return (total.by_lane * (1 / window_taps(self.window)),)
