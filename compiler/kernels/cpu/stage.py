"""Operands as a tile wants them: plain strided memory, with prologue and padding applied."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar, NamedTuple

from compiler.kernels.cpu.team import Worker
from compiler.kernels.cpu.tile import block_sizes
from compiler.kernels.cpu.winograd import Matrix, Winograd, spread
from compiler.kernels.geometry import Image, Images
from compiler.kernels.point import Operand, ignores_rows
from compiler.kernels.tiling import shares_cache_sets
from compiler.primitives.base import BFLOAT16
from compiler.primitives.window import Slide, Walk
from compiler.sizes import is_ragged, largest, most_elements
from compiler.tir import bfloat
from compiler.tir.builder import (
    Condition,
    Index,
    between,
    both,
    branch,
    ceil_divide,
    choose,
    equal,
    let,
    loop,
    maximum,
    minimum,
    round_up,
)
from compiler.tir.memory import Lanes, Pointer, cover, strips, vectors
from compiler.tir.vector import Vec

_STILL = Slide().walk(transposed=False)


class Band(NamedTuple):
    """Some steps down some images."""

    image: Index
    images: Index
    step: Index
    steps: Index


class Reading(NamedTuple):
    """How tiles will read an operand."""

    block: tuple[int, int, int]  # the most images, steps down and steps along in one band
    channels: int  # the most at a time
    beyond: tuple[int, int, int]  # lines, pixels and channels that ragged tiles read past its end
    walks: tuple[Walk, Walk] = (_STILL, _STILL)
    is_down: bool = False  # tiles run down many pixels for a few channels
    is_reread: bool = False  # by so many tiles that a compact copy costs next to nothing
    is_scattered: bool = False  # they read a short piece of each of many long rows, many times
    multiple: int = 1  # they sum over channels up to a multiple of this, which must be zeros


def skip_of(walk: Walk) -> int:
    """A lone tap with a stride meets only every so many sources."""
    return walk.stride if walk.sources(1) == 1 and not walk.leaves_source else 1


def without_skip(walk: Walk) -> Walk:
    return replace(walk, stride=walk.stride // skip_of(walk))


class Stage:
    """A band of an image operand, read in place if it can be.

    Otherwise `fill` computes it into scratch memory, which is small enough to stay in cache.
    `image`, `line` and `pixel` are the strides either way.
    """

    strip_vectors: ClassVar[int] = 4
    current: Image  # the one that is being filled in
    skips = (1, 1)  # only every so many lines and pixels are staged

    def __init__(self, worker: Worker, name: str, source: Images, reading: Reading) -> None:
        self.worker, self.source, self.walks = worker, source, reading.walks
        self.operand = Operand(worker, source.value)
        self.channels = largest(source.value.type.columns)
        down, along = self.walks
        has_zeros = along.leaves_source or reading.channels % reading.multiple
        self.is_direct = not (
            self._converts(reading)
            or source.value in worker.kernel.computed
            or down.leaves_source
            or has_zeros
            or reading.is_scattered
            or is_ragged(*source.width)
            or (reading.is_down and shares_cache_sets(self.channels * (1 + reading.is_reread)))
        )
        if self.is_direct:
            self.pixel, self.pixels = self._words(self.channels), most_elements(source.width)
            self.line = worker.count(source.width) * self.pixel
            # A band of ragged images has only one.
            self.image = 0 if source.is_ragged else worker.count(source.height) * self.line
        else:
            self.skips = (skip_of(down), skip_of(along))
            down, along = self.walks = (without_skip(down), without_skip(along))
            self.pixels = along.sources(reading.block[2])
            words = self._words(round_up(reading.channels, reading.multiple))
            self.pixel = words + worker.lanes * shares_cache_sets(words)
            self.line = self.pixels * self.pixel
            self.image = down.sources(reading.block[1]) * self.line
            size = round_up(reading.block[0] * self.image, worker.lanes)
            self.scratch = worker.scratch(name, size)
            if has_zeros:
                self.scratch.clear(size, worker.lanes)
        self.step_down, self.step_along = down.stride * self.line, along.stride * self.pixel
        lines, pixels, channels = reading.beyond
        beyond = (lines * self.pixels + pixels) * self.pixel + channels
        worker.team.may_overread(beyond, only_scratch=not self.is_direct)

    def fill(self, band: Band, channel: Index, channels: Index) -> Pointer:
        """The result points at source line `step * stride`, pixel 0."""
        down, along = self.walks
        if self.is_direct:
            row = self.source.image(self.worker, band.image).row(band.step * down.stride)
            start = row * self.pixel + channel
            return (self._in_place() + start).shared()
        first_line = self.scratch - along.reach[0] * self.pixel
        for sample in loop(band.images, "image"):
            out = first_line + sample * self.image
            self.current = self.source.image(self.worker, band.image + sample)
            if along.leaves_source and is_ragged(*self.source.width):
                # A wider image may have left its pixels where this one's padding lies.
                self.scratch.clear(down.sources(band.steps) * self.line, self.worker.lanes)
            self._fill_image(out, band._replace(image=band.image + sample), channel, channels)
        return first_line - down.reach[0] * self.line

    def fill_block(
        self, band: Band, block: Index, size: int, extent: int, start: Index = 0
    ) -> Pointer:
        """Fill one of the blocks of `size` into which `extent` channels from `start` on are cut."""
        for channels in [size] if self.is_direct else block_sizes(block, size, extent):
            ready = self.fill(band, start + block * size, channels)
        return ready

    def _converts(self, reading: Reading) -> bool:
        return False

    def _in_place(self) -> Pointer:
        return self.worker.pointer(self.source.value)

    def _words(self, channels: int) -> int:
        return channels

    def _pixel_range(self) -> tuple[Index, Index]:
        left = self.walks[1].reach[0]
        return max(left, 0), minimum(
            ceil_divide(self.current.width, self.skips[1]), left + self.pixels
        )

    def _fill_image(self, out: Pointer, band: Band, channel: Index, channels: Index) -> None:
        down, along = self.walks
        for number in loop(down.sources(band.steps), "line"):
            line = let(band.step * down.stride + down.reach[0] + number, "line")
            own = (out + number * self.line).shared()
            for is_inside in branch(self._has_line(line) if down.leaves_source else True):
                if is_inside:
                    self._fill_line(own, band.image, line * self.skips[0], channel, channels)
                else:
                    (own + along.reach[0] * self.pixel).clear(self.line, self.worker.lanes)

    def _has_line(self, line: Index) -> Condition:
        return both(line >= 0, line < self.current.height)

    def _each(self, out: Pointer, channels: Index) -> Iterator[tuple[Pointer, Index, list[Lanes]]]:
        """Loop over a line's pixels and strips of channels, giving each pixel's place too."""
        for strip in strips(channels, self.worker.lanes, self.strip_vectors):
            for pixel in between(*self._pixel_range(), "pixel"):
                yield out + pixel * self.pixel, pixel * self.skips[1], strip

    def _each_vector(self, out: Pointer, channels: Index) -> Iterator[tuple[Pointer, Index, Lanes]]:
        """The same, vector by vector. Where it can, it takes the line as one long pixel."""
        value, is_whole = self.source.value, equal(channels, self.channels) is True
        is_run = is_whole and self.channels == self.pixel and self.skips[1] == 1
        if is_run and ignores_rows(self.worker.kernel, [value], value.shape):
            first, last = self._pixel_range()
            for lanes in vectors((last - first) * channels, self.worker.lanes, first * channels):
                yield out, 0, lanes
            return
        for place, pixel, strip in self._each(out, channels):
            yield from ((place, pixel, lanes) for lanes in strip)

    def _fill_line(
        self, out: Pointer, image: Index, line: Index, channel: Index, channels: Index
    ) -> None:
        row = self.current.row(line)
        for place, pixel, lanes in self._each_vector(out, channels):
            place.store(self.operand.row(row + pixel, lanes + channel), lanes)

    def _whole_vector(self, row: Index, lanes: Lanes) -> Vec:
        lanes = lanes.widened(bfloat.WIDTH)
        return lanes.filled(self.operand.row(row, lanes), 0)


class Transformed(Stage):
    """With each step's source lines combined by one of Winograd's matrices."""

    strip_vectors = 1

    def __init__(
        self,
        worker: Worker,
        name: str,
        source: Images,
        reading: Reading,
        winograd: Winograd,
        matrix: Matrix,
    ) -> None:
        self.top, self.advance, self.matrix = reading.walks[0].reach[0], winograd.outputs, matrix
        super().__init__(
            worker, name, source, reading._replace(walks=(winograd.walk, reading.walks[1]))
        )

    def _fill_image(self, out: Pointer, band: Band, channel: Index, channels: Index) -> None:
        for step in loop(band.steps, "step"):
            top = (band.step + step) * self.advance + self.top
            lines = [let(top + number, "line") for number in range(len(self.matrix[0]))]
            image = self.current
            rows = [image.row(minimum(maximum(line, 0), image.height - 1)) for line in lines]
            # All bits or none, to turn the lines that lie in the padding into zeros.
            keeps = [Vec.index(let(choose(self._has_line(line), -1, 0))) for line in lines]
            own = (out + step * len(self.matrix) * self.line).shared()
            for place, pixel, lanes in self._each_vector(own, channels):
                loaded = (self.operand.row(row + pixel, lanes + channel) for row in rows)
                padded = [
                    vector.masked_bits(keep).shared()
                    for vector, keep in zip(loaded, keeps, strict=True)
                ]
                for number, vector in enumerate(spread(self.matrix, padded)):
                    (place + number * self.line).store(vector, lanes)


class ChannelPairs(Stage):
    """In bfloat16, with neighbouring channels in one word: for sums over channels."""

    def _converts(self, reading: Reading) -> bool:
        return self.source.value.type.dtype != BFLOAT16 or reading.channels != self.channels

    def _in_place(self) -> Pointer:
        return self.worker.words_of(self.source.value)

    def _words(self, channels: int) -> int:
        return -(-channels // 2)

    def _fill_line(
        self, out: Pointer, image: Index, line: Index, channel: Index, channels: Index
    ) -> None:
        row = self.current.row(line)
        for place, pixel, strip in self._each(out, channels):
            for first in range(0, len(strip), 2):
                pair = strip[first : first + 2]
                low, high, *_ = (
                    *(self._whole_vector(row + pixel, own + channel) for own in pair),
                    Vec.constant(0),
                )
                (lanes,) = cover(
                    self._words(sum(own.active for own in pair)), bfloat.WIDTH, pair[0].start // 2
                )
                place.store(bfloat.pair_neighbours(low, high), lanes.widened(bfloat.WIDTH))


class RowPairs(Stage):
    """In bfloat16, with two images in one word, or two lines if there is only the one image.

    For sums over pixels. Bands count in those pairs, and an odd one out is paired with zeros.
    """

    def _converts(self, reading: Reading) -> bool:
        return True

    def _fill_line(
        self, out: Pointer, image: Index, line: Index, channel: Index, channels: Index
    ) -> None:
        count = self.worker.count(self.source.count or self.source.height)
        first = 2 * (image if self.source.count else line)
        rows = [
            self.source.image(self.worker, own).row(line if self.source.count else own)
            for own in (first, minimum(first + 1, count - 1))
        ]
        is_exact = self.source.value.type.dtype == BFLOAT16
        pair = bfloat.pair_exact_lanes if is_exact else bfloat.pair_lanes
        has_second = Vec.index(first + 1) < Vec.index(count)
        for place, pixel, strip in self._each(out, channels):
            for lanes in strip:
                one, other = (self._whole_vector(row + pixel, lanes + channel) for row in rows)
                place.store(pair(one, has_second.select(other, 0)), lanes.widened(bfloat.WIDTH))
