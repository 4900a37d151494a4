"""Sliding windows, as the index maps that convolution and pooling share."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

from compiler.sizes import Shape, Size


@dataclass(frozen=True)
class Slide:
    """A window along one axis: output o, tap t reads o * stride - before + t * dilation."""

    taps: int = 1
    stride: int = 1
    before: int = 0  # padding
    after: int = 0
    dilation: int = 1

    @property
    def reach(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    def outputs(self, inputs: Size) -> Size:
        return (inputs + (self.before + self.after - self.reach)) // self.stride + 1

    def start(self, output: Size) -> Size:
        """The first input that it reads."""
        return output * self.stride - self.before

    def sources(self, outputs: Size) -> Size:
        """How many adjacent inputs so many outputs span."""
        return (outputs - 1) * self.stride + self.reach

    def walk(self, transposed: bool) -> Walk:
        if not transposed:
            phase = Phase(0, self.taps, -self.before)
            return Walk(self.stride, 1, self.dilation, (phase,), bool(self.before or self.after))
        # Transposed, a result's place within the stride decides which taps reach it.
        common = gcd(self.stride, self.dilation)
        phases, tap_step = [Phase()] * self.stride, self.stride // common
        for tap in range(min(tap_step, self.taps)):
            back, place = divmod(tap * self.dilation - self.before, self.stride)
            phases[place] = Phase(tap, len(range(tap, self.taps, tap_step)), -back)
        return Walk(1, tap_step, -self.dilation // common, tuple(phases), self != Slide())

    def __str__(self) -> str:
        padding = f"{self.before}+{self.after}"
        return f"taps={self.taps} stride={self.stride} padding={padding} dilation={self.dilation}"


@dataclass(frozen=True)
class Phase:
    first_tap: int = 0
    taps: int = 0
    first_source: int = 0


@dataclass(frozen=True)
class Walk:
    """A slide or its transpose as a gather, with no multiplications by inserted zeros.

    With P phases, result q * P + p sums over j < phases[p].taps:
    source[q * stride + phases[p].first_source + j * source_step]
    times weight[phases[p].first_tap + j * tap_step].
    """

    stride: int
    tap_step: int
    source_step: int
    phases: tuple[Phase, ...]
    leaves_source: bool  # it may read past either end, where it must find zeros

    @cached_property
    def reach(self) -> tuple[int, int]:
        """The least and greatest source that q = 0 reads."""
        ends = [
            phase.first_source + tap * self.source_step
            for phase in self.phases
            for tap in ((0, phase.taps - 1) if phase.taps else ())
        ]
        return min(ends), max(ends)

    def sources(self, steps: int) -> int:
        """How many adjacent sources `steps` values of q read."""
        low, high = self.reach
        return (steps - 1) * self.stride + (high - low + 1)


Window = tuple[Slide, ...]  # one for each spatial axis


def window_outputs(window: Window, spatial: Shape) -> Shape:
    return tuple(slide.outputs(size) for slide, size in zip(window, spatial, strict=True))


def phase_steps(window: Window, spatial: Shape) -> Shape:
    """Along each axis of a transposed window's result, the places in its longest phase."""
    pairs = zip(window, spatial, strict=True)
    return tuple((size + (slide.stride - 1)) // slide.stride for slide, size in pairs)


def window_taps(window: Window) -> int:
    return prod(slide.taps for slide in window)
