"""Where each tap of a window reads, for one thread's pixel."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from compiler.kernels.geometry import Image, Images, slides
from compiler.kernels.gpu.block import Block
from compiler.kernels.gpu.run import Fetched, fetch_operand
from compiler.kernels.samples import Sample
from compiler.optimise.graph import Value
from compiler.primitives.contraction import ConvolveTransposed, Filter
from compiler.primitives.window import Slide
from compiler.sizes import Shape, most_elements
from compiler.tir.builder import (
    Condition,
    Index,
    both,
    choose,
    divide,
    let,
    minimum,
    pick,
    ravel,
    unravel,
)
from compiler.tir.cursor import Sizes


class Pixel(NamedTuple):
    """Of the result. On each axis it lies at step * phases + phase, as in `Walk`."""

    image: Index  # counted from its sample's, if it has one
    steps: Sequence[Index]
    phases: Sequence[Index] = (0, 0)
    sample: Sample | None = None  # if the images are ragged,
    source: Image | None = None  # and then where its source lies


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
        self.is_ragged = self.result.is_ragged
        self._rows = rows = result.shape[:-1]
        self._steps = ConvolveTransposed(filter, rows).steps if is_transposed else rows

    @property
    def most_steps(self) -> int:
        """The pixels of one phase, at the largest sizes."""
        return most_elements(self._steps)

    def steps(self, block: Block) -> Index:
        return let(block.count(self._steps))

    def pixel_of_step(self, block: Block, step: Index, phases: Sequence[Index] = (0, 0)) -> Pixel:
        return self._pixel(block, self._steps, step)._replace(phases=phases)

    def pixel_of_row(self, block: Block, row: Index) -> Pixel:
        pixel = self._pixel(block, self._rows, row)
        steps, phases = zip(*map(divide, pixel.steps, self.phases), strict=True)
        return pixel._replace(steps=steps, phases=phases)

    def row(self, block: Block, step: Index, phases: Sequence[Index]) -> tuple[Index, Condition]:
        """The nearest row of the result, and whether the pixel is that one."""
        if self.is_ragged and prod(self.phases) == 1:
            return step, True
        pixel = self.pixel_of_step(block, step)
        row, is_real = pixel.image, True
        extents = _extents(pixel.sample or block, self.result)
        for own, phase, count, extent in zip(
            pixel.steps, phases, self.phases, extents, strict=True
        ):
            place = let(own * count + phase)
            if count > 1:
                place, is_real = minimum(place, extent - 1), both(is_real, place < extent)
            row = row * extent + place
        return let(row + pixel.sample.start(self._rows) if pixel.sample else row, "row"), is_real

    def live_taps(self, phases: Sequence[Index]) -> Index:
        """A count of taps after which none reaches these phases."""
        return pick(phases[0], [phase.taps for phase in self.walks[0].phases]) * self.taps[1]

    def fetch(self, block: Block, pixel: Pixel, tap: Index, channel: Index, length: int) -> Fetched:
        """A run of the source with its prologue applied, or zeros for padding."""
        row, is_inside = pixel.image, True
        first_row, *extents = pixel.source or (0, *_extents(block, self.source))
        for axis, own in enumerate(unravel(tap, self.taps)):
            walk, phase = self.walks[axis], pixel.phases[axis]
            first = pick(phase, [one.first_source for one in walk.phases])
            place = let(pixel.steps[axis] * walk.stride + first + own * walk.source_step)
            if self._may_stray[axis]:
                is_inside = both(is_inside, place >= 0, place < extents[axis])
            is_inside = both(is_inside, self._has_tap(axis, phase, own))
            row = row * extents[axis] + place
        row, source = first_row + choose(is_inside, row, 0), self.source.value
        return fetch_operand(block, source, row, channel, length, is_inside, pixel.sample)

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

    def _pixel(self, block: Block, shape: Shape, flat: Index) -> Pixel:
        """By its place in a tensor [batch, height] or [batch, height, width]."""
        if not self.result.count:
            return Pixel(0, (flat, 0))
        if not self.is_ragged:
            image, *place = unravel(flat, [0, block.count(shape[1:2]), block.count(shape[2:])])
            return Pixel(image, place)
        sample = Sample.holding(block, shape, flat)
        place = unravel(flat - sample.start(shape), [0, sample.count(shape[2:])])
        source = Image(*map(let, self.source.image(block, sample.number)))
        return Pixel(0, [*map(let, place)], sample=sample, source=source)


def _extents(sizes: Sizes, images: Images) -> list[Index]:
    return [sizes.count(images.height), sizes.count(images.width)]
