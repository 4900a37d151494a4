"""A weight gradient's products: bands of x and y, staged, and multiplied into sums."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

from compiler.kernels.cpu.prefetch import BlockPrefetch
from compiler.kernels.cpu.spread import Spread
from compiler.kernels.cpu.stage import Band, Reading, RowPairs, Stage, Transformed
from compiler.kernels.cpu.team import Worker
from compiler.kernels.cpu.tile import Depth, Form, Rows, multiply
from compiler.kernels.cpu.units import Units
from compiler.kernels.cpu.weight_gradient_plan import WeightGradientPlan
from compiler.kernels.cpu.winograd import collect_lines
from compiler.kernels.geometry import Direction
from compiler.sizes import most_elements
from compiler.tir.builder import (
    Condition,
    Index,
    Interval,
    between,
    blocks,
    both,
    ceil_divide,
    choose,
    divide,
    equal,
    let,
)
from compiler.tir.memory import Pointer

_TILES_TO_REPAY_COPY = 24  # of a panel of y whose rows would crowd in the cache. Empirical


class Chunk(NamedTuple):
    """Some inputs of a group."""

    first: Index
    inputs: Index


class Products:
    """One task's products of x and y."""

    def __init__(self, worker: Worker, plan: WeightGradientPlan) -> None:
        self.worker, self.plan = worker, plan
        self.shape = tuple(
            (size + plan.images_in_one - 1) // plan.images_in_one for size in plan.y.count
        )
        self.images = let(worker.count(self.shape))
        down, along, panel = plan.down, plan.along, plan.filter.panel
        block = (plan.images, plan.steps, most_elements(plan.y.width))
        lines, pixels, inputs = (size - 1 for size in plan.tile)
        beyond = (
            lines * down.dilation,
            pixels * along.dilation,
            inputs * plan.input_stride + panel,
        )
        x = Reading(block, plan.x_channels, beyond, plan.walks, is_down=True)
        is_reread = prod(plan.padded) // prod(plan.tile) >= _TILES_TO_REPAY_COPY
        y = Reading(block, panel, (0, 0, panel), is_down=True, is_reread=is_reread)
        self._ahead: list[BlockPrefetch] = []
        self.x: Stage
        self.y: Stage
        if winograd := plan.winograd:
            self.x = Transformed(worker, "x", plan.x, x, winograd, winograd.source_matrix)
            self.y = Transformed(worker, "y", plan.y, y, winograd, winograd.output_matrix)
        elif plan.filter.is_spread:
            channels = Direction.of(plan.filter, transposed=False)
            self.x = Spread(worker, "x", plan.x, x, channels, plan.filter.spanned)
            self.y = Stage(worker, "y", plan.y, y)
        else:
            kind = RowPairs if plan.form is Form.PAIRS else Stage
            self.x, self.y = kind(worker, "x", plan.x, x), kind(worker, "y", plan.y, y)

    def bands(self, is_shared: bool) -> Iterator[Band]:
        """Of this thread's share of the pixels, or of all."""
        plan = self.plan

        def share(units: Index) -> Interval:
            return self.worker.share(units) if is_shared else Interval(0, units)

        if plan.is_one_band and not is_shared:
            yield Band(0, self.images, 0, self._steps(0))
        elif plan.images > 1:
            for first, count in blocks(*share(self.images), plan.images):
                yield Band(first, count, 0, self._steps(0))
        else:
            steps = Units(self.worker, self.shape, plan.y.height, plan.lines_in_step)
            for run in steps.runs(share(steps.count), plan.steps):
                yield Band(run.sample.number, 1, run.first, run.count)

    def _steps(self, image: Index) -> Index:
        return ceil_divide(self.plan.y.image(self.worker, image).height, self.plan.lines_in_step)

    def is_last(self, band: Band) -> Condition:
        ends_image = equal(band.step + band.steps, self._steps(band.image))
        return both(equal(band.image + band.images, self.images), ends_image)

    def operands(
        self, band: Band, chunk: Chunk, panels: Interval
    ) -> Iterator[tuple[Index, Pointer, Pointer]]:
        """Loop over panels, with the part of x and y that each needs staged."""
        plan, filter = self.plan, self.plan.filter
        if plan.panels_share_x:
            x = self.x.fill(band, *chunk)
        for number in between(*panels, "panel"):
            group, panel = (0, number) if filter.groups == 1 else divide(number, filter.panels)
            if filter.spanned:
                x = self.x.fill_block(band, panel, filter.panel, filter.outputs)
            elif not plan.panels_share_x:
                x = self.x.fill(band, group * filter.inputs + chunk.first, chunk.inputs)
            y = self.y.fill_block(band, panel, filter.panel, filter.outputs, group * filter.outputs)
            if plan.panels_share_x:
                self._ahead = [self._prefetch_y(band, number, panels)]
            yield number, x, y

    def _prefetch_y(self, band: Band, panel: Index, panels: Interval) -> BlockPrefetch:
        """Of the next panel's columns in this band's rows, or of the first's in the next band's."""
        plan, is_last = self.plan, equal(panel + 1, panels.last)
        image = plan.y.image(self.worker, band.image * plan.images_in_one)
        lines = plan.lines_in_step * plan.images_in_one  # in a step
        own = band.images * band.steps * lines * image.width
        row = image.row(band.step * plan.lines_in_step) + choose(is_last, own, 0)
        column = choose(is_last, panels.first, panel + 1) * plan.filter.panel
        size = plan.images * plan.steps * lines * most_elements(plan.y.width), plan.filter.panel
        tiles = prod(plan.padded) // prod(plan.tile)
        return BlockPrefetch(self.worker, plan.y.value, (row, column), size, tiles)

    def add(
        self,
        left: Pointer,
        right: Pointer,
        sums: Pointer,
        band: Band,
        chunk: Chunk,
        continues: Condition,
        prefetch: Callable[[], None] = lambda: None,
    ) -> None:
        plan, x, y = self.plan, self.x, self.y
        down, along = x.walks
        inputs = plan.extents[2] if plan.is_one_run else chunk.inputs
        lines, taps, _ = plan.extents
        (tile_lines, tile_taps, tile_inputs), (line, tap, input) = plan.tile, plan.strides
        # Transformed, each line of x meets its own line of y.
        y_line = y.line if plan.winograd else 0
        weights = [
            Rows(lines, tile_lines, left=down.source_step * x.line, out=line, right=y_line),
            Rows(taps, tile_taps, left=along.source_step * x.pixel, out=tap),
            Rows(inputs, tile_inputs, left=plan.input_stride, out=input),
        ]
        width = plan.y.image(self.worker, band.image).width
        together = plan.pixels_together
        x_run, y_run = together * along.stride * x.pixel, together * y.pixel
        runs = divide(width, together)[0]
        multiply(
            left + down.reach[0] * x.line + along.reach[0] * x.pixel,
            right,
            sums,
            weights,
            [
                Depth(band.images, x.image, y.image, plan.images),
                Depth(band.steps, down.stride * x.line, y.walks[0].stride * y.line, plan.steps),
                Depth(runs, x_run, y_run, most_elements(plan.y.width) // together),
            ],
            plan.columns,
            unrolled=Depth(together, along.stride * x.pixel, y.pixel),
            accumulate=continues,
            whole_sum=most_elements(plan.y.value.shape[:-1]),
            form=plan.form,
            prefetch=prefetch,
            before_tile=self._ahead,
        )

    def settle(self, sums: Pointer) -> None:
        """Turn a panel's finished sums into those of its taps."""
        if winograd := self.plan.winograd:
            collect_lines(
                winograd.weight_matrix, sums, sums, self.plan.strides[0], self.worker.lanes
            )
