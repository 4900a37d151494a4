"""Weight gradients: for every tap, input and output, a sum over all pixels.

Threads split whichever is larger. If that is the weights, each finishes its own, and the epilogue,
which is usually the optimizer, runs on sums that never leave the cache. If it is the pixels, each
sums its own into a private copy of the weights, and a second pass adds the copies up.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod

from compiler.kernels.cpu.epilogue import Epilogue
from compiler.kernels.cpu.prefetch import Prefetch
from compiler.kernels.cpu.spread import Spread
from compiler.kernels.cpu.stage import Band, Reading, RowPairs, Stage, Transformed
from compiler.kernels.cpu.team import Team, Worker
from compiler.kernels.cpu.tile import Depth, Form, Rows, multiply
from compiler.kernels.cpu.units import Units
from compiler.kernels.cpu.weight_gradient_plan import WeightGradientPlan
from compiler.kernels.cpu.winograd import collect_lines
from compiler.kernels.geometry import Direction
from compiler.kernels.point import Point
from compiler.kernels.tiling import FLOAT_BYTES, even_block
from compiler.primitives.contraction import Filter
from compiler.sizes import most_elements
from compiler.tir.builder import (
    Condition,
    Index,
    Interval,
    between,
    blocks,
    both,
    ceil_divide,
    divide,
    equal,
    let,
    loop,
    ravel,
    unravel,
    when,
)
from compiler.tir.memory import Lanes, Pointer, Variable
from compiler.tir.vector import Vec

_TILES_TO_REPAY_COPY = 24  # of a panel of y whose rows would crowd in the cache. Empirical
_PANELS_TO_REPAY_X = 8  # staging a chunk of x takes about as long as half a panel's products


def weight_gradient(team: Team) -> None:
    plan = WeightGradientPlan(team)
    with team.subroutine() as worker:
        (_sum_own_pixels if plan.splits_pixels else _finish_own_weights)(worker, plan)
    if plan.splits_pixels:
        with team.subroutine() as worker:
            _add_up_copies(worker, plan)


def _sum_own_pixels(worker: Worker, plan: WeightGradientPlan) -> None:
    panels = plan.filter.shape[0]
    sums = worker.partial("sums", panels * plan.panel_sums)
    sums.clear(panels * plan.panel_sums, worker.lanes)
    products = _Products(worker, plan)
    for band in products.bands(is_shared=True):
        for panel, x, y in products.operands(band, 0, Interval(0, panels)):
            products.add(x, y, sums + panel * plan.panel_sums, band, 0, continues=True)
    for panel in loop(panels, "panel"):
        products.settle(sums + panel * plan.panel_sums)


def _add_up_copies(worker: Worker, plan: WeightGradientPlan) -> None:
    epilogue, filter = Epilogue(worker), plan.filter
    panels, depth, _ = filter.shape
    sums = worker.partial("sums", panels * plan.panel_sums)
    for first, count in blocks(*worker.share(panels * depth), 64):

        def locate(place: Sequence[Index], lanes: Lanes, first: Index = first) -> Point:
            row = let(first + place[0], "row")
            panel, *weight = unravel(row, [panels, plan.down.taps, plan.along.taps, filter.inputs])
            total = Variable(Vec.constant(0, width=lanes.width), "total")
            for theirs in worker.each_tasks(sums):
                total.add((theirs + panel * plan.panel_sums + plan.place(*weight)).load(lanes))
            return _point(worker, filter, panel, row, lanes, total.current)

        epilogue.finish(plan.columns, [count], locate)


def _finish_own_weights(worker: Worker, plan: WeightGradientPlan) -> None:
    epilogue, panels = Epilogue(worker), plan.filter.shape[0]
    held = even_block(panels, worker.target.l2 // 4 // (plan.panel_sums * FLOAT_BYTES))
    # With one band of pixels a panel is finished at once, so the next can reuse its memory.
    span, stride = (panels, 0) if plan.is_one_band else (held, plan.panel_sums)
    scratch = worker.scratch("sums", plan.panel_sums + (span - 1) * stride)
    products = _Products(worker, plan)
    my_panels, my_chunks = worker.threads_grid(panels, -(-plan.filter.inputs // plan.chunk))
    my_chunks, my_panels = worker.cut(my_chunks, my_panels, least=min(held, _PANELS_TO_REPAY_X))
    for chunk in between(*my_chunks, "chunk"):
        for first, count in blocks(*my_panels, span):
            for band in products.bands(is_shared=False):
                continues = not plan.is_one_band and band.image + band.step > 0
                for panel, x, y in products.operands(band, chunk, Interval(first, first + count)):
                    sums = scratch + (panel - first) * stride
                    prefetch = _prefetch_state(worker, plan, panel, chunk)
                    products.add(x, y, sums, band, chunk, continues, prefetch)
                    for _ in when(plan.is_one_band or products.is_last(band)):
                        products.settle(sums)
                        _finish_chunk(epilogue, plan, sums, panel, chunk)


def _prefetch_state(
    worker: Worker, plan: WeightGradientPlan, panel: Index, chunk: Index
) -> Prefetch:
    """Of what the epilogue will update, if that is one run of memory and follows this band."""
    filter = plan.filter
    is_next = plan.is_one_band and (filter.taps == 1 or plan.chunk == filter.inputs)
    state = [value for value in worker.kernel.reads if value.shape == filter.shape and is_next]
    start = (panel * filter.shape[1] + chunk * plan.chunk) * filter.panel
    tiles = prod(plan.padded) // prod(plan.tile)
    depth = plan.images * plan.steps * most_elements(plan.y.width)
    return Prefetch(worker, state, start, filter.taps * plan.chunk * filter.panel, tiles * depth)


def _finish_chunk(
    epilogue: Epilogue, plan: WeightGradientPlan, sums: Pointer, panel: Index, chunk: Index
) -> None:
    filter, taps = plan.filter, [plan.down.taps, plan.along.taps]

    def locate(place: Sequence[Index], lanes: Lanes) -> Point:
        row = ravel([panel, *place], [filter.shape[0], *taps, filter.inputs]) + chunk * plan.chunk
        total = (sums + plan.place(*place)).load(lanes)
        return _point(epilogue.worker, filter, panel, let(row, "row"), lanes, total)

    epilogue.finish(plan.columns, [*taps, plan.inputs_in(chunk)], locate, filter.taps * plan.chunk)


def _point(
    worker: Worker, filter: Filter, panel: Index, row: Index, lanes: Lanes, total: Vec
) -> Point:
    if filter.outputs % filter.panel:
        # What fills up a panel must stay zero, but its sums were taken over stray memory.
        columns = (lanes + divide(panel, filter.panels)[1] * filter.panel).columns
        total = (columns < filter.outputs).select(total, 0)
    return Point(worker, filter.shape, row, lanes, {worker.team.anchor.results[0]: total.shared()})


class _Products:
    """One thread's products of x and y."""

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
        walks = down.walk(transposed=False), along.walk(transposed=False)
        x = Reading(block, plan.x_channels, beyond, walks, is_down=True)
        is_reread = prod(plan.padded) // prod(plan.tile) >= _TILES_TO_REPAY_COPY
        y = Reading(block, panel, (0, 0, panel), is_down=True, is_reread=is_reread)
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
        self, band: Band, chunk: Index, panels: Interval
    ) -> Iterator[tuple[Index, Pointer, Pointer]]:
        """Loop over panels, with the part of x and y that each needs staged."""
        plan, filter = self.plan, self.plan.filter
        if plan.panels_share_x:
            x = self.x.fill_block(band, chunk, plan.chunk, filter.inputs)
        for number in between(*panels, "panel"):
            group, panel = (0, number) if filter.groups == 1 else divide(number, filter.panels)
            if filter.spanned:
                x = self.x.fill_block(band, panel, filter.panel, filter.outputs)
            elif not plan.panels_share_x:
                x = self.x.fill_block(band, chunk, plan.chunk, filter.inputs, group * filter.inputs)
            y = self.y.fill_block(band, panel, filter.panel, filter.outputs, group * filter.outputs)
            yield number, x, y

    def add(
        self,
        left: Pointer,
        right: Pointer,
        sums: Pointer,
        band: Band,
        chunk: Index,
        continues: Condition,
        prefetch: Callable[[], None] = lambda: None,
    ) -> None:
        plan, x, y = self.plan, self.x, self.y
        down, along = x.walks
        inputs = plan.extents[2] if plan.is_one_run else plan.inputs_in(chunk)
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
        )

    def settle(self, sums: Pointer) -> None:
        """Turn a panel's finished sums into those of its taps."""
        if winograd := self.plan.winograd:
            collect_lines(
                winograd.weight_matrix, sums, sums, self.plan.strides[0], self.worker.lanes
            )
