"""Depthwise convolutions with a small window, where a tile would have too little to multiply.

One vector of channels keeps its weights in registers and passes over a band of pixels, and each
result goes straight into the epilogue. Going backwards, the same loads give the weights' gradient.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain, product
from math import prod

from compiler.kernels.cpu.epilogue import Block, Epilogue
from compiler.kernels.cpu.prefetch import LINE_FLOATS, Prefetch, next_band
from compiler.kernels.cpu.stage import Band, Reading, Stage
from compiler.kernels.cpu.stored import StoredWeights
from compiler.kernels.cpu.team import Team, Worker
from compiler.kernels.geometry import Images, slides
from compiler.kernels.point import Point
from compiler.kernels.tiling import FLOAT_BYTES, even_block
from compiler.optimise.graph import Value
from compiler.primitives.contraction import Convolve, Filter
from compiler.primitives.window import Walk
from compiler.sizes import most_elements
from compiler.tir.builder import (
    Condition,
    Index,
    Interval,
    between,
    both,
    ceil_divide,
    choose,
    divide,
    equal,
    grid,
    let,
    maximum,
    minimum,
    round_up,
    when,
    while_loop,
)
from compiler.tir.memory import Lanes, Pointer, Variable, cover
from compiler.tir.vector import Vec

# Measured on Zen 3, where neither is critical.
_PARTS_OF_L1 = 4  # of which the staged band takes one
_LINES_FOR_OVERLAP = 2  # in a band at least, for each line that the next band stages again

_EPILOGUE_REGISTERS = 8  # about, for a batch norm and its activation
_MICROCONTROLLER_BLOCK = 4  # channels that are staged together: 2 take 4% more instructions


def depthwise(team: Team) -> None:
    """Of a `Convolve`, a `ConvolveTransposed` or a `DepthwiseBack`."""
    with team.subroutine() as worker:
        _Depthwise(worker).run()
    if _weight_gradient(team):
        with team.subroutine() as worker:
            _add_up_sums(worker)


def _weight_gradient(team: Team) -> Value | None:
    return next((one for one in team.anchor.results[1:] if one in team.kernel.writes), None)


def _sums(worker: Worker) -> Pointer:
    """Of the weights' gradient, laid out as they are."""
    return worker.partial("sums", prod(worker.team.primitive.filter.shape))


def _add_up_sums(worker: Worker) -> None:
    gradient = worker.team.anchor.results[1]
    width = min(worker.lanes, worker.team.primitive.filter.panel)
    for vector in between(*worker.share(gradient.type.elements // width), "vector"):
        lanes = Lanes(vector * width, width)
        total = Variable(Vec.constant(0, width=lanes.width), "total")
        for theirs in worker.each_tasks(_sums(worker)):
            total.add(theirs.load(lanes))
        worker.pointer(gradient).store(total.current, lanes)


def _taps(walk: Walk, number: int) -> list[tuple[int, int]]:
    """Each tap of a phase, with the source that it reads."""
    phase = walk.phases[number]
    return [
        (phase.first_tap + tap * walk.tap_step, phase.first_source + tap * walk.source_step)
        for tap in range(phase.taps)
    ]


class _Depthwise:
    def __init__(self, worker: Worker) -> None:
        self.worker, anchor = worker, worker.team.anchor
        self.filter: Filter = worker.team.primitive.filter
        is_transposed = not isinstance(anchor.primitive, Convolve)
        self.down, self.along = (slide.walk(is_transposed) for slide in slides(self.filter))
        self.source = Images.of(anchor.operands[0], self.filter)
        self.result = Images.of(anchor.results[0], self.filter)
        self.weights = StoredWeights(worker, anchor.operands[-1], self.filter)
        self.epilogue = Epilogue(worker)
        self.sums = _sums(worker) if _weight_gradient(worker.team) else None
        if self.sums:
            self.sums.clear(prod(self.filter.shape), worker.lanes)
        most = _MICROCONTROLLER_BLOCK if worker.target.is_microcontroller else LINE_FLOATS
        self.block = min(most, round_up(self.filter.outputs, worker.lanes))
        self._choose_band()

    def _choose_band(self) -> None:
        down, along, result = self.down, self.along, self.result
        steps = -(-most_elements(result.height) // len(down.phases))
        pixels = -(-most_elements(result.width) // len(along.phases))
        line = along.sources(pixels) * self.block * FLOAT_BYTES
        lines = self.worker.target.l1 // _PARTS_OF_L1 // line
        overlap = down.sources(1) - down.stride
        own_lines = max(lines - overlap, _LINES_FOR_OVERLAP * overlap)
        self.steps = even_block(steps, own_lines // down.stride)
        self.images = even_block(most_elements(result.count), lines // down.sources(steps))
        reading = Reading((self.images, self.steps, pixels), self.block, (0, 0, 0), (down, along))
        self.stage = Stage(self.worker, "source", self.source, reading)

    def run(self) -> None:
        worker, channels = self.worker, self.filter.outputs
        steps = let(ceil_divide(worker.count(self.result.height), len(self.down.phases)))
        my_steps, my_blocks = worker.share_grid(
            worker.count(self.result.count) * steps, -(-channels // self.block)
        )
        lines = len(self.down.phases)
        visits = lines * most_elements(self.result.width) * -(-channels // worker.lanes)
        for band, is_last in self._bands(my_steps, steps):
            ahead = (
                next_band(worker, band, is_last, self.source, self.down.stride, visits),
                next_band(worker, band, is_last, self.result, lines, visits),
            )
            for block in between(*my_blocks, "block"):
                source = self.stage.fill_block(band, block, self.block, channels)
                first = let(block * self.block, "column")
                for lanes in self._vectors(first):
                    for phases in product(*(range(len(walk.phases)) for walk in self.stage.walks)):
                        _Pass(self, band, source - first, lanes, phases).run(ahead)

    def _bands(self, share: Interval, in_image: Index) -> Iterator[tuple[Band, Condition]]:
        """Several whole images, or some steps of one; and whether they are the last."""
        cursor = Variable(Vec.index(share.first), "step")
        for _ in while_loop(cursor.current.expr < share.last):
            at = let(cursor.current.expr)
            (image, step), left = divide(at, in_image), share.last - at
            whole = choose(equal(step, 0), divide(left, in_image)[0], 1)
            images = (
                let(minimum(maximum(whole, 1), self.images), "images") if self.images > 1 else 1
            )
            steps = let(minimum(self.steps, in_image - step, left), "steps")
            yield Band(image, images, let(step), steps), images * steps >= left
            cursor.add(Vec.index(images * steps))

    def _vectors(self, first: Index) -> Iterator[Lanes]:
        """Loop over those of the block that starts at that channel."""
        width = self.worker.lanes
        whole, rest = divmod(self.filter.outputs, width)
        start = divide(first, width)[0]
        for vector in between(start, minimum(start + self.block // width, whole), "vector"):
            yield Lanes(let(vector * width, "column"), width)
        for lanes in cover(rest, width, whole * width):
            for _ in when(first + self.block > lanes.start):
                yield lanes


class _Pass:
    """Over one vector of channels, at those of a band's pixels that are in one phase."""

    def __init__(
        self, whole: _Depthwise, band: Band, source: Pointer, lanes: Lanes, phases: Sequence[int]
    ) -> None:
        self.whole, self.worker, self.source, self.lanes = whole, whole.worker, source, lanes
        self.stage = stage = whole.stage
        in_line = slides(whole.filter)[1].taps
        # For each line of the window, where the source of each of its taps lies.
        self.window = [
            {
                down * in_line + along: line * stage.line + pixel * stage.pixel
                for along, pixel in _taps(whole.along, phases[1])
            }
            for down, line in _taps(whole.down, phases[0])
        ]
        self.offsets = {tap: offset for line in self.window for tap, offset in line.items()}
        self.image = whole.result.image(self.worker, band.image)
        lines, pixels = (
            ceil_divide(size - phase, len(walk.phases))
            for size, phase, walk in zip(self.image[1:], phases, stage.walks, strict=True)
        )
        self.extents = band.images, let(minimum(band.steps, lines - band.step), "steps"), pixels
        self.first_row = self.image.row(band.step * len(whole.down.phases) + phases[0]) + phases[1]

    def run(self, ahead: Sequence[Sequence[Prefetch]]) -> None:
        """`ahead` is what to prefetch, of the source and of the result."""
        totals = self.whole.sums
        is_crowded = 2 * len(self.offsets) + _EPILOGUE_REGISTERS > self.worker.target.registers
        for _ in when(both(self.extents[1] > 0, self.extents[2] > 0)):
            if totals and is_crowded:
                for _ in self._pixels(ahead[:1], totals):
                    pass
                self._convolve(ahead[1:], None)
            else:
                self._convolve(ahead, totals)

    def _convolve(self, ahead: Sequence[Sequence[Prefetch]], totals: Pointer | None) -> None:
        whole, lanes = self.whole, self.lanes
        column = whole.weights.column(0, lanes.start) - lanes.start
        weights = {tap: whole.weights.load(column, tap, 0, 1, lanes)[0] for tap in self.offsets}

        def with_result(point: Point, terms: Mapping[int, Vec]) -> Point:
            # A sum for each line, so that fewer additions wait for one another.
            lines = [_sum([terms[tap] * weights[tap] for tap in line]) for line in self.window]
            point.known[self.worker.team.anchor.results[0]] = _sum(lines).widened(lanes.width)
            return point

        most_rows = whole.images * whole.steps * most_elements(whole.result.width)
        block = Block(whole.epilogue, lambda: with_result(*self._visit(0, 0, 0)), most_rows)
        for point, terms in self._pixels(ahead, totals):
            block.finish(with_result(point, terms))
        block.close(prod(self.extents))

    def _pixels(
        self, ahead: Sequence[Sequence[Prefetch]], totals: Pointer | None
    ) -> Iterator[tuple[Point, dict[int, Vec]]]:
        """Loop over them, and on the way add the weights' gradient to any `totals`."""
        filter, lanes = self.whole.filter, self.lanes
        zero = Vec.constant(0, width=lanes.width)
        sums = {tap: Variable(zero, "sum") for tap in self.offsets if totals}
        for place in grid(self.extents):
            point, terms = self._visit(*place)
            for tap, total in sums.items():
                total.add(terms[tap] * point[self.worker.team.anchor.operands[1]])
            for prefetch in chain(*ahead):
                prefetch()
            yield point, terms
        if totals:
            panel, column = divide(lanes.start, filter.panel)
            own = (totals + panel * filter.taps * filter.panel + column).shared()
            for tap, total in sums.items():
                (own + tap * filter.panel).add(total.current, replace(lanes, start=0))

    def _visit(self, image: Index, step: Index, pixel: Index) -> tuple[Point, dict[int, Vec]]:
        """A result's place, and the source of each of its taps."""
        stage, (down, along) = self.stage, self.stage.walks
        start = self.lanes.start + image * stage.image + step * down.stride * stage.line
        own = (self.source + start).stepped(pixel, along.stride * stage.pixel)
        lanes = replace(self.lanes, start=0)
        terms = {tap: (own + offset).load(lanes) for tap, offset in self.offsets.items()}
        line = image * self.image.height + step * len(down.phases)
        row = let(self.first_row + line * self.image.width + pixel * len(along.phases), "row")
        return Point(self.worker, self.worker.kernel.domain, row, self.lanes), terms


def _sum(terms: Sequence[Vec]) -> Vec:
    return reduce(lambda total, term: term + total, terms).shared() if terms else Vec.constant(0)
