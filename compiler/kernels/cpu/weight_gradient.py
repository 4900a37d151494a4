"""Weight gradients: for every tap, input and output, a sum over all pixels.

Threads split whichever is larger. If that is the weights, each finishes its own, and the epilogue,
which is usually the optimizer, runs on sums that never leave the cache. If it is the pixels, each
sums its own into a private copy of the weights, and a second pass adds the copies up.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

from compiler.kernels.cpu.epilogue import Epilogue
from compiler.kernels.cpu.prefetch import Prefetch
from compiler.kernels.cpu.team import Team, Worker, part_of
from compiler.kernels.cpu.weight_gradient_plan import WeightGradientPlan
from compiler.kernels.cpu.weight_gradient_products import Chunk, Products
from compiler.kernels.point import Point
from compiler.primitives.contraction import Filter
from compiler.sizes import most_elements
from compiler.tir.builder import (
    Index,
    Interval,
    between,
    blocks,
    ceil_divide,
    divide,
    let,
    loop,
    minimum,
    ravel,
    unravel,
    when,
)
from compiler.tir.memory import Lanes, Pointer, Variable
from compiler.tir.vector import Vec

_PANELS_TO_REPAY_X = 8  # staging a chunk of x takes about as long as half a panel's products


def weight_gradient(team: Team) -> None:
    plan = WeightGradientPlan(team)
    with team.subroutine() as worker:
        (_sum_own_pixels if plan.splits_pixels else _finish_own_weights)(worker, plan)
    if plan.splits_pixels:
        with team.subroutine() as worker:
            _add_up_copies(worker, plan)


def _copy(worker: Worker, plan: WeightGradientPlan) -> tuple[Pointer, int]:
    """A task's own sums, as [chunk, panel, sums], and their number."""
    count = plan.chunks * plan.filter.shape[0] * plan.panel_sums
    return worker.partial("sums", count), count


def _sum_own_pixels(worker: Worker, plan: WeightGradientPlan) -> None:
    panels, (copy, count) = plan.filter.shape[0], _copy(worker, plan)
    copy.clear(count, worker.lanes)
    products = Products(worker, plan)
    for chunk in map(Chunk._make, blocks(0, plan.filter.inputs, plan.chunk)):
        sums = copy + divide(chunk.first, plan.chunk)[0] * panels * plan.panel_sums
        for band in products.bands(is_shared=True):
            for panel, x, y in products.operands(band, chunk, Interval(0, panels)):
                products.add(x, y, sums + panel * plan.panel_sums, band, chunk, continues=True)
    for panel in loop(plan.chunks * panels, "panel"):
        products.settle(copy + panel * plan.panel_sums)


def _add_up_copies(worker: Worker, plan: WeightGradientPlan) -> None:
    epilogue, filter = Epilogue(worker), plan.filter
    panels, depth, _ = filter.shape
    sums, _ = _copy(worker, plan)
    for first, count in blocks(*worker.share(panels * depth), 64):

        def locate(place: Sequence[Index], lanes: Lanes, first: Index = first) -> Point:
            row = let(first + place[0], "row")
            panel, down, along, input = unravel(
                row, [panels, plan.down.taps, plan.along.taps, filter.inputs]
            )
            chunk, input = divide(input, plan.chunk) if plan.chunks > 1 else (0, input)
            place = plan.place(down, along, input)
            own = let((chunk * panels + panel) * plan.panel_sums + place)
            total = Variable(Vec.constant(0, width=lanes.width), "total")
            for theirs in worker.each_tasks(sums):
                total.add((theirs + own).load(lanes))
            return _point(worker, filter, panel, row, lanes, total.current)

        epilogue.finish(plan.columns, [count], locate)


def _finish_own_weights(worker: Worker, plan: WeightGradientPlan) -> None:
    epilogue = Epilogue(worker)
    stride = 0 if plan.is_one_band else plan.panel_sums
    scratch = worker.scratch("sums", plan.panel_sums + (plan.held - 1) * stride)
    products = Products(worker, plan)
    for chunk, my_panels in _own_chunks(worker, plan):
        for first, count in blocks(*my_panels, plan.held):
            for band in products.bands(is_shared=False):
                continues = not plan.is_one_band and band.image + band.step > 0
                for panel, x, y in products.operands(band, chunk, Interval(first, first + count)):
                    sums = scratch + (panel - first) * stride
                    prefetch = _prefetch_state(worker, plan, panel, chunk)
                    products.add(x, y, sums, band, chunk, continues, prefetch)
                    for _ in when(plan.is_one_band or products.is_last(band)):
                        products.settle(sums)
                        _finish_chunk(epilogue, plan, sums, panel, chunk)


def _own_chunks(worker: Worker, plan: WeightGradientPlan) -> Iterator[tuple[Chunk, Interval]]:
    """Loop over the task's chunks, each with its panels. A thread's inputs are cut evenly."""
    inputs, panels, unit = plan.filter.inputs, plan.filter.shape[0], plan.unit
    for_panel, for_input = plan.staging_costs
    setup = for_panel / unit, for_input
    my_panels, units = worker.threads_grid(panels, -(-inputs // unit), setup)
    count = let(ceil_divide(units.last - units.first, plan.chunk // unit), "chunks")
    least = min(plan.held, _PANELS_TO_REPAY_X)
    my_chunks, my_panels = worker.cut(Interval(0, count), my_panels, least)
    for number in between(*my_chunks, "chunk"):
        first, last = (minimum(edge * unit, inputs) for edge in part_of(units, number, count))
        yield (
            Chunk(0, inputs) if unit == inputs else Chunk(let(first), let(last - first)),
            my_panels,
        )


def _prefetch_state(
    worker: Worker, plan: WeightGradientPlan, panel: Index, chunk: Chunk
) -> Prefetch:
    """Of what the epilogue will update, if that is one run of memory and follows this band."""
    filter = plan.filter
    is_next = plan.is_one_band and (filter.taps == 1 or plan.chunk == filter.inputs)
    state = [value for value in worker.kernel.reads if value.shape == filter.shape and is_next]
    start = (panel * filter.shape[1] + chunk.first) * filter.panel
    tiles = prod(plan.padded) // prod(plan.tile)
    depth = plan.images * plan.steps * most_elements(plan.y.width)
    return Prefetch(worker, state, start, filter.taps * plan.chunk * filter.panel, tiles * depth)


def _finish_chunk(
    epilogue: Epilogue, plan: WeightGradientPlan, sums: Pointer, panel: Index, chunk: Chunk
) -> None:
    filter, taps = plan.filter, [plan.down.taps, plan.along.taps]

    def locate(place: Sequence[Index], lanes: Lanes) -> Point:
        row = ravel([panel, *place], [filter.shape[0], *taps, filter.inputs]) + chunk.first
        total = (sums + plan.place(*place)).load(lanes)
        return _point(epilogue.worker, filter, panel, let(row, "row"), lanes, total)

    epilogue.finish(plan.columns, [*taps, chunk.inputs], locate, filter.taps * plan.chunk)


def _point(
    worker: Worker, filter: Filter, panel: Index, row: Index, lanes: Lanes, total: Vec
) -> Point:
    if filter.outputs % filter.panel:
        # What fills up a panel must stay zero, but its sums were taken over stray memory.
        columns = (lanes + divide(panel, filter.panels)[1] * filter.panel).columns
        total = (columns < filter.outputs).select(total, 0)
    return Point(worker, filter.shape, row, lanes, {worker.team.anchor.results[0]: total.shared()})
