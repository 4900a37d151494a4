"""Where each tap of a window reads, for one thread's pixel."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from compiler.kernels.geometry import Images, slides
from compiler.kernels.gpu.block import Block, tiles
from compiler.kernels.gpu.run import Fetched, fetch_operand
from compiler.optimise.graph import Value
from compiler.primitives.contraction import Filter
from compiler.primitives.window import Slide
from compiler.sizes import most_elements
from compiler.tir.builder import (
    Condition,
    Index,
    both,
    ceil_divide,
    choose,
    divide,
    let,
    minimum,
    pick,
    ravel,
    unravel,
)


class Pixel(NamedTuple):
    """Of the result. On each axis it lies at step * phases + phase, as in `Walk`."""

    image: Index
    steps: Sequence[Index]
    phases: Sequence[Index] = (0, 0)


class Windows:
    """A filter's walk over a source. Every phase counts as many taps as the one with most."""

    def __init__(self, filter: Filter, source: Value, result: Value, is_transposed: bool) -> None:
        assert filter.panels == 1, "a GPU's weights are plain matrices"
        self.source, self.result = Images.of(source, filter), Images.of(result, filter)
        self.slides = slides(filter)
        self.walks = [slide.walk(is_transposed) for slide in self.slides]
        self.phases = [len(walk.phases) for walk in self.walks]
        self.taps = [max(phase.taps for phase in walk.phases) for walk in self.walks]
        self._may_stray = [
            slide != Slide() if is_transposed else bool(slide.before or slide.after)
            for slide in self.slides
        ]

    @property
    def most_steps(self) -> int:
        """The pixels of one phase, at the largest sizes."""
        axes = zip((self.result.height, self.result.width), self.phases, strict=True)
        steps = prod(tiles(most_elements(shape), phases) for shape, phases in axes)
        return most_elements(self.result.count) * steps

    def steps(self, block: Block) -> Index:
        return let(block.count(self.result.count) * prod(self._step_extents(block)))

    def pixel_of_step(self, block: Block, step: Index, phases: Sequence[Index] = (0, 0)) -> Pixel:
        return Pixel(*self._split(step, self._step_extents(block)), phases)

    def pixel_of_row(self, block: Block, row: Index) -> Pixel:
        image, place = self._split(row, _extents(block, self.result))
        steps, phases = zip(*map(divide, place, self.phases), strict=True)
        return Pixel(image, steps, phases)

    def row(self, block: Block, pixel: Pixel) -> tuple[Index, Condition]:
        """The nearest row of the result, and whether the pixel is that one."""
        row, is_real = pixel.image, True
        axes = zip(
            pixel.steps, pixel.phases, self.phases, _extents(block, self.result), strict=True
        )
        for step, phase, phases, extent in axes:
            place = let(step * phases + phase)
            if phases > 1:
                place, is_real = minimum(place, extent - 1), both(is_real, place < extent)
            row = row * extent + place
        return let(row, "row"), is_real

    def live_taps(self, phases: Sequence[Index]) -> Index:
        """A count of taps after which none reaches these phases."""
        return pick(phases[0], [phase.taps for phase in self.walks[0].phases]) * self.taps[1]

    def fetch(self, block: Block, pixel: Pixel, tap: Index, channel: Index, length: int) -> Fetched:
        """A run of the source with its prologue applied, or zeros for padding."""
        row, is_inside = pixel.image, True
        extents = _extents(block, self.source)
        for axis, own in enumerate(unravel(tap, self.taps)):
            walk, phase = self.walks[axis], pixel.phases[axis]
            first = pick(phase, [one.first_source for one in walk.phases])
            place = let(pixel.steps[axis] * walk.stride + first + own * walk.source_step)
            if self._may_stray[axis]:
                is_inside = both(is_inside, place >= 0, place < extents[axis])
            is_inside = both(is_inside, self._has_tap(axis, phase, own))
            row = row * extents[axis] + place
        row = choose(is_inside, row, 0)
        return fetch_operand(block, self.source.value, row, channel, length, is_inside)

    def weight_tap(self, phases: Sequence[Index], tap: Index) -> tuple[Index, Condition]:
        """The filter's own number for a tap, and whether these phases have it."""
        places, is_real = [], True
        for axis, own in enumerate(unravel(tap, self.taps)):
            walk = self.walks[axis]
            first = pick(phases[axis], [one.first_tap for one in walk.phases])
            places.append(first + own * walk.tap_step)
            is_real = both(is_real, self._has_tap(axis, phases[axis], own))
        return choose(is_real, ravel(places, [slide.taps for slide in self.slides]), 0), is_real

    def _has_tap(self, axis: int, phase: Index, tap: Index) -> Condition:
        counts = [one.taps for one in self.walks[axis].phases]
        return min(counts) == self.taps[axis] or tap < pick(phase, counts)

    def _step_extents(self, block: Block) -> list[Index]:
        return list(map(ceil_divide, _extents(block, self.result), self.phases))

    def _split(self, flat: Index, extents: Sequence[Index]) -> tuple[Index, Sequence[Index]]:
        if not self.result.count:
            return 0, (flat, 0)
        image, *place = unravel(flat, [0, *extents])
        return image, place


def _extents(block: Block, images: Images) -> list[Index]:
    return [block.count(images.height), block.count(images.width)]
