"""Convolutions and their transposes, dense layers included.

A thread takes a band of lines, stages the source lines that it reads, multiplies them by one panel
of weights into scratch memory, and runs the epilogue over the result while that is still in cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from compiler.kernels.cpu.epilogue import Epilogue
from compiler.kernels.cpu.prefetch import Prefetch, next_band
from compiler.kernels.cpu.row_product import multiply_row
from compiler.kernels.cpu.spread import Spread, spread_lines
from compiler.kernels.cpu.stage import Band, ChannelPairs, Reading, Stage, Transformed
from compiler.kernels.cpu.team import Team, Worker
from compiler.kernels.cpu.tile import Depth, Form, Rows, block_sizes, lone_or_many, multiply
from compiler.kernels.cpu.units import Units
from compiler.kernels.cpu.weights import Panels
from compiler.kernels.cpu.winograd import Winograd, collect_lines
from compiler.kernels.geometry import Direction, Factors, Images, slides
from compiler.kernels.point import Point
from compiler.kernels.samples import Sample
from compiler.kernels.tiling import (
    FLOAT_BYTES,
    even_block,
    is_one_spanning_vector,
    row_tile,
    shares_cache_sets,
)
from compiler.sizes import largest, most_elements
from compiler.tir.builder import (
    Condition,
    Index,
    Interval,
    between,
    blocks,
    branch,
    ceil_divide,
    equal,
    grid,
    let,
    loop,
    minimum,
    pick,
    round_up,
)
from compiler.tir.memory import Lanes, Pointer, cover

# Empirical, like the shares of caches and registers below. No measurement of them is on record.
_LEAST_PIXELS_TO_PACK = 512  # that repay repacking the weights, one number at a time, for TERMS
_TERMS_MARGIN = 0.7  # of the instructions of COLUMNS, which TERMS must stay under
_LINES_FOR_OVERLAP = 6  # in a band, for each line that the next band stages again
_REPACKING_COST = 4  # of transposing a weight, in numbers of a source that is read in place
_FETCHING_COST = 8  # of a vector from another core or from L3, in multiplications
_ROWS_IN_TASK = 512  # whose products take 50 times as long as repacking their weights


def convolve(team: Team) -> None:
    with team.subroutine() as worker:
        epilogue = Epilogue(worker)
        takes_one_row = _is_one_row(worker)
        may_have_more = takes_one_row is False or most_elements(team.kernel.domain[:-1]) > 1
        for is_one_row in branch(takes_one_row):
            if is_one_row:
                multiply_row(worker, epilogue)
            elif may_have_more:
                _Convolution(worker, epilogue).run()


def _is_one_row(worker: Worker) -> Condition:
    """Only where that is likely: for one sample's rows, or for samples of one row each."""
    products, rows = Factors.of(worker.team.anchor), worker.kernel.domain[:-1]
    is_likely = rows[:1] == (1,) or (len(rows) == 1 and products[0].filter.storage != "f32")
    if not is_likely or any(one.is_transposed or one.filter.window for one in products):
        return False
    return equal(worker.count(rows), 1)


class _Shallow:
    """A product that is added to another's sums, while those are in L1."""

    def __init__(self, worker: Worker, factors: Factors, deep: Panels, tile: int) -> None:
        source, weights, filter, is_transposed = factors
        self.panels = Panels(worker, weights, filter, is_transposed, Form.COLUMNS, beside=deep)
        self.source, self.depth, self.tile = (
            worker.pointer(source),
            self.panels.channels.inputs,
            tile,
        )
        worker.team.may_overread(tile * self.depth)

    def prepare(self, first: Index, count: Index, most: int) -> None:
        self.weights = self.panels.prepare(first, count, most)

    def add(self, band: Band, panel: Index, sums: Pointer) -> None:
        panels = self.panels
        multiply(
            (self.source + band.step * self.depth).shared(),
            (self.weights + panel * panels.size).shared(),
            sums,
            [Rows(band.steps, self.tile, self.depth, panels.outputs)],
            [panels.depth],
            panels.columns,
            accumulate=True,
        )


class _Convolution:
    tile: tuple[int, ...]
    band: int
    out_line: int

    def __init__(self, worker: Worker, epilogue: Epilogue) -> None:
        self.worker, team = worker, worker.team
        (source, weights, self.filter, is_transposed), *shallow = Factors.of(team.anchor)
        self.source = Images.of(source, self.filter)
        self.result = Images.of(team.anchor.results[0], self.filter)
        self.channels = Direction.of(self.filter, is_transposed)
        self.down, self.along = (slide.walk(is_transposed) for slide in slides(self.filter))
        self.form = self._choose_form()
        self.winograd = None
        if self.form is Form.COLUMNS:
            self.winograd = Winograd.choose(worker.target, self.filter, self.channels, self.result)
        self.source_walks = self.down, self.along
        self.lines_in_step = self.winograd.outputs if self.winograd else len(self.down.phases)
        self.down = self.winograd.walk if self.winograd else self.down
        self.panels = Panels(worker, weights, self.filter, is_transposed, self.form, self.winograd)
        self._choose_blocks()
        self.shallow = [_Shallow(worker, one, self.panels, self.tile[0]) for one in shallow]
        self.epilogue = epilogue
        self.stage = self._open_stage()
        self.products = worker.scratch(
            "products", self.band * len(self.down.phases) * self.out_line
        )

    def _choose_form(self) -> Form:
        if self.filter.spanned:
            return Form.CHANNELS
        lanes, (_, inputs, outputs) = self.worker.lanes, self.channels
        taps = self.filter.taps / len(self.down.phases) / len(self.along.phases)
        # In vector instructions for each pixel. Adding up a vector's lanes takes about four.
        by_terms = outputs * (taps * -(-inputs // lanes) + 4)
        repays_packing = self.result.value.type.elements >= _LEAST_PIXELS_TO_PACK * outputs
        is_cheaper = by_terms < _TERMS_MARGIN * taps * inputs
        if outputs < min(lanes, 8) and is_cheaper and repays_packing:
            return Form.TERMS
        return Form.PAIRS if self.worker.target.takes_pairs(inputs, outputs) else Form.COLUMNS

    def _choose_blocks(self) -> None:
        """Set the tile, and the band's height in steps: a step is a line of each phase."""
        target, down, along = self.worker.target, self.down, self.along
        lines = -(-most_elements(self.result.height) // self.lines_in_step)
        pixels = -(-most_elements(self.result.width) // len(along.phases))
        source_line = most_elements(self.source.width) * largest(self.source.value.type.columns)
        # Lines that share a set of L1 must fit in its eight ways.
        limits = (8 if shares_cache_sets(source_line) else lines, pixels)
        taps = along.phases[0].taps
        is_short = len(along.phases) == 1 and taps <= target.registers // 2
        self.unrolls_taps = is_short and is_one_spanning_vector(target, self.filter)
        if self.unrolls_taps:  # whose weights then stay in registers
            target = replace(target, registers=target.registers - taps + 1)
        elif self.filter.depthwise:
            # Neighbouring pixels share what they load, if there are registers left to keep it in.
            room = max(target.registers * 3 // 8 // len(self.panels.columns), 1)
            limits = (max(room // pixels, 1), room)
        is_short_of_memory = target.is_microcontroller and self.worker.kernel.scopes
        if is_short_of_memory and pixels >= target.registers // 2:  # so one line fills the tile
            limits = (1, limits[1])
        self.tile = row_tile(target, len(self.panels.columns), (lines, pixels), limits)
        self.may_be_lone = len(self.result.value.shape) == 2
        self.pixel_steps = round_up(pixels, self.tile[1])
        self.tiles_in_image = -(-lines // self.tile[0]) * self.pixel_steps // self.tile[1]
        self.out_line = self.pixel_steps * len(along.phases) * self.panels.outputs
        self.staged = self.channels.inputs * (self.panels.outputs if self.filter.spanned else 1)

        out_step = self.out_line * len(down.phases) * FLOAT_BYTES
        staged_step = down.stride * along.sources(self.pixel_steps) * self.staged * FLOAT_BYTES
        # Bands stay in L1 if they can, but grow until the lines that two of them stage are few.
        overlap = down.sources(1) - down.stride
        wanted = max(target.l1 // 3 // out_step, _LINES_FOR_OVERLAP * overlap // down.stride)
        most = min(wanted, target.l2 // 4 // (out_step + staged_step))
        if self.filter.is_spread:
            most = min(most, spread_lines(target, staged_step, overlap // down.stride))
        self.band = even_block(lines, most, self.tile[0])

    def _open_stage(self) -> Stage:
        walks = self.down, self.along
        lines, pixels = (
            (size - 1) * walk.stride for size, walk in zip(self.tile, walks, strict=True)
        )
        reading = Reading(
            block=(1, self.band, self.pixel_steps),
            channels=self.staged,
            beyond=(lines, pixels, self.panels.outputs),
            walks=self.source_walks,
            multiple=self.panels.depth.left,
        )
        if winograd := self.winograd:
            return Transformed(
                self.worker, "source", self.source, reading, winograd, winograd.source_matrix
            )
        if self.filter.is_spread:
            groups = self.filter.spanned
            return Spread(self.worker, "source", self.source, reading, self.channels, groups)
        kind = ChannelPairs if self.form is Form.PAIRS else Stage
        return kind(self.worker, "source", self.source, reading)

    def run(self) -> None:
        worker, panels = self.worker, self.panels
        tile = self.tile[0]
        tiles = Units(worker, self.result.count, self.result.height, self.lines_in_step * tile)
        my_tiles, my_panels = self._shares(tiles.count)
        # As many panels at once as stay in L2 while the bands go by.
        resident = even_block(panels.count, worker.target.l2 // 3 // (panels.size * FLOAT_BYTES))
        if worker.target.is_microcontroller and panels.are_read_in_place:
            resident = panels.count  # it has no L2, and each turn would stage the source again
        # Tasks take whole blocks of those if they can, which repeats no work.
        my_blocks = Interval(0, ceil_divide(my_panels.last - my_panels.first, resident))
        rows = tile * self.lines_in_step * most_elements(self.result.width)
        my_blocks, my_tiles = worker.cut(my_blocks, my_tiles, -(-_ROWS_IN_TASK // rows))
        edges = (minimum(my_panels.first + edge * resident, my_panels.last) for edge in my_blocks)
        for first, count in blocks(*Interval(*map(let, edges)), resident):
            weights = panels.prepare(first, count, resident)
            for shallow in self.shallow:
                shallow.prepare(first, count, resident)
            self.prefetch = self._prefetch_panels(first + count, resident)
            for run in tiles.runs(my_tiles, self.band // tile):
                self.image = self.result.image(worker, run.sample.number)
                step = let(run.first * tile, "step")
                lines = ceil_divide(self.image.height, self.lines_in_step)
                steps = let(minimum(run.count * tile, lines - step), "steps")
                band = Band(run.sample.number, 1, step, steps)
                self.ahead = self._prefetch_band(band, run.is_last)
                self._run_band(band, weights, Interval(first, first + count))

    def _prefetch_panels(self, first: Index, count: int) -> Prefetch:
        """Of the weights that come next, if those are one run of memory."""
        panels, (_, depth, width) = self.panels, map(largest, self.filter.type.shape)
        is_larger = prod(self.filter.shape) > self.source.value.type.elements
        upcoming = [panels.value] if is_larger and not panels.swaps else []
        tiles = most_elements(self.result.count) * self.tiles_in_image * count
        steps = tiles * panels.size // panels.depth.right
        return Prefetch(self.worker, upcoming, first * depth * width, count * depth * width, steps)

    def _prefetch_band(self, band: Band, is_last: Condition) -> list[Prefetch]:
        """Of the next, unless threads would rather split the panels."""
        if prod(self.filter.shape) > self.source.value.type.elements:
            return []
        phases = len(self.down.phases) * len(self.along.phases)
        tiles = self.pixel_steps * phases * self.panels.count / prod(self.tile)
        ahead = next_band(self.worker, band, is_last, self.result, self.lines_in_step, tiles)
        if not self.stage.is_direct:
            lines = self.winograd.outputs if self.winograd else self.down.stride
            ahead += next_band(self.worker, band, is_last, self.source, lines, tiles)
        return ahead

    def _shares(self, tiles: Index) -> tuple[Interval, Interval]:
        """A thread fetches the source of each of its tiles, and the weights of each panel."""
        panels, taps = self.panels, self.filter.taps
        is_lopsided = panels.swaps and self.stage.is_direct
        rows = self.tile[0] * self.lines_in_step * most_elements(self.result.width)
        sources = self.source.value.type.elements / most_elements(self.result.value.shape[:-1])
        for_tile = _FETCHING_COST * sources / (self.channels.inputs * taps * panels.outputs)
        for_panel = _FETCHING_COST * (_REPACKING_COST if is_lopsided else 1) / rows
        return self.worker.threads_grid(tiles, panels.count, (for_tile, for_panel))

    def _run_band(self, band: Band, weights: Pointer, my_panels: Interval) -> None:
        panels, stage, (groups, inputs, outputs) = self.panels, self.stage, self.channels
        if groups == 1 and not self.filter.spanned:
            source = stage.fill(band, 0, inputs)
        for number in between(*my_panels, "panel"):
            group, panel = panels.group_and_panel(number)
            if self.filter.spanned:
                source = stage.fill_block(band, panel, panels.outputs, outputs)
            elif groups > 1:
                source = stage.fill(band, group * inputs, inputs)
            self._multiply(source, weights + number * panels.size, band.steps)
            for shallow in self.shallow:
                shallow.add(band, number, self.products)
            if self.winograd:
                self._collect(self.winograd, band.steps)
            column = let(group * outputs + panel * panels.outputs, "column")
            for width in block_sizes(panel, panels.outputs, outputs):
                self._finish(band, column, width)

    def _multiply(self, source: Pointer, weights: Pointer, steps: Index) -> None:
        down, along, stage, panels = self.down, self.along, self.stage, self.panels
        pixels = ceil_divide(self.image.width, len(along.phases))
        rows = [
            Rows(steps, self.tile[0], stage.step_down, len(down.phases) * self.out_line),
            Rows(pixels, self.tile[1], stage.step_along, len(along.phases) * panels.outputs),
        ]
        tap_strides = panels.line_size, panels.tap_size
        for phases in grid([len(down.phases), len(along.phases)]):
            left, right, depth = source, weights, []
            axes = zip(phases, (down, along), (stage.line, stage.pixel), tap_strides, strict=True)
            for phase, walk, source_stride, tap_stride in axes:
                left += pick(phase, [own.first_source for own in walk.phases]) * source_stride
                right += pick(phase, [own.first_tap for own in walk.phases]) * tap_stride
                taps = pick(phase, [own.taps for own in walk.phases])
                strides = walk.source_step * source_stride, walk.tap_step * tap_stride
                depth.append(Depth(taps, *strides, most=max(own.taps for own in walk.phases)))
            out = self.products + phases[0] * self.out_line + phases[1] * panels.outputs
            unrolled = depth.pop() if self.unrolls_taps else None
            depth.append(panels.depth)
            for lines in lone_or_many(rows[0]) if self.may_be_lone else rows[:1]:
                own = [lines, rows[1]]
                multiply(
                    left.shared(),
                    right.shared(),
                    out,
                    own,
                    depth,
                    panels.columns,
                    unrolled=unrolled,
                    form=self.form,
                    prefetch=self.prefetch,
                    before_tile=self.ahead,
                )

    def _collect(self, winograd: Winograd, steps: Index) -> None:
        """Turn each step's products into its result lines, closing up the gaps."""
        for step in loop(steps, "step"):
            source, out = (
                self.products + step * lines * self.out_line
                for lines in (winograd.products, winograd.outputs)
            )
            collect_lines(winograd.output_matrix, source, out, self.out_line, self.worker.lanes)

    def _finish(self, band: Band, column: Index, width: int) -> None:
        worker, phases = self.worker, self.lines_in_step
        _, height, pixels = self.image
        first_row = self.image.row(band.step * phases)
        sample = Sample(worker, band.image) if self.result.count else None

        def locate(place: Sequence[Index], lanes: Lanes) -> Point:
            line, pixel = place
            products = self.products + line * self.out_line + pixel * self.panels.outputs
            known = {self.result.value: (products - column).load(Lanes(lanes.start, lanes.width))}
            row = let(first_row + line * pixels + pixel, "row")
            return Point(worker, worker.kernel.domain, row, lanes, known, sample)

        lines = minimum(band.steps * phases, height - band.step * phases)
        most_rows = self.band * phases * most_elements(self.result.width)
        self.epilogue.finish(cover(width, worker.lanes, column), [lines, pixels], locate, most_rows)
