"""Weight gradients: for every tap, input and output, a sum over all pixels.

When the weights are too few to occupy the device, blocks split the pixels and a second launch adds
their sums up in order. Either way the epilogue, usually the optimizer, takes the finished sums.
"""

from __future__ import annotations

from compiler.kernels.gpu.block import (
    THREADS,
    WARP,
    Grids,
    clamped,
    or_zero,
    power_of_two,
    tiles,
)
from compiler.kernels.gpu.epilogue import Element
from compiler.kernels.gpu.product import Factor, layout_of, multiply
from compiler.kernels.gpu.run import Fetched, fetch_operand, run_length, store_run
from compiler.kernels.gpu.running_sum import RunningSum
from compiler.kernels.gpu.splits import Splits
from compiler.kernels.gpu.tiling import Problem, choose_tile
from compiler.kernels.gpu.window import Windows
from compiler.primitives.contraction import Filter
from compiler.tir.builder import Index, both, ceil_divide, divide, let, loop, when

_MOST_SPLITS = 128


def weight_gradient(grids: Grids) -> None:
    filter: Filter = grids.primitive.filter
    x, y = grids.anchor.operands
    windows = Windows(filter, x, y, is_transposed=False)
    (_sum_by_channel if filter.depthwise else _sum_by_tile)(grids, windows)


def _sum_by_tile(grids: Grids, windows: Windows) -> None:
    filter: Filter = grids.primitive.filter
    groups, rows, columns = filter.shape
    x, y = grids.anchor.operands
    left = layout_of(grids.kernel, x, False, filter.inputs)
    right = layout_of(grids.kernel, y, False, columns)
    problem = Problem(groups, rows, columns, windows.most_steps, left, right, may_split=True)
    tile, ways = choose_tile(grids.target, problem)
    splits, bands = Splits(grids, ways), tiles(rows, tile.rows)
    with grids.subroutine([ways, groups, bands, tiles(columns, tile.columns)]) as block:
        split, group, band, strip = block.place
        pixels = windows.steps(block)

        def fetch_x(row: Index, pixel: Index, length: int) -> Fetched:
            tap, channel = divide(row, filter.inputs)
            place = windows.pixel_of_step(block, pixel)
            return windows.fetch(block, place, tap, group * filter.inputs + channel, length)

        def fetch_y(column: Index, pixel: Index, length: int) -> Fetched:
            return fetch_operand(block, y, pixel, group * columns + column, length)

        products = multiply(
            block,
            tile,
            Factor(fetch_x, band * tile.rows, rows, left),
            Factor(fetch_y, strip * tile.columns, columns, right),
            splits.terms(split, pixels, tile),
            run_length(columns),
        )

        def relocate(element: Element) -> Element:
            return element._replace(row=group * rows + element.row)

        splits.finish_tile(products, split, relocate, group * bands + band, groups * bands)
    if ways > 1:
        splits.add_up()


def _sum_by_channel(grids: Grids, windows: Windows) -> None:
    """A block sums one tap of a strip of channels, over its own pixels."""
    _, taps, channels = grids.primitive.filter.shape
    y, length = grids.anchor.operands[1], run_length(channels)
    width = power_of_two(channels // length, WARP // length)
    strips, lanes = tiles(channels, width * length), THREADS // width
    wanted = tiles(4 * grids.target.processors, taps * strips)
    ways = min(wanted, tiles(windows.most_steps, 4 * lanes), _MOST_SPLITS)
    splits = Splits(grids, ways)
    with grids.subroutine([ways, taps, strips]) as block:
        split, tap, strip = block.place
        lane, offset = divide(block.thread, width)
        run, is_own = clamped(strip * width + offset, channels // length, width)
        pixels, channel = windows.steps(block), let(run * length)
        turns = let(ceil_divide(pixels, ways * lanes))
        sums = [RunningSum(tiles(windows.most_steps, ways * lanes)) for _ in range(length)]
        for turn in loop(turns, "turn"):
            pixel, is_real = clamped((split * turns + turn) * lanes + lane, pixels, ways * lanes)
            factors = (
                windows.fetch(block, windows.pixel_of_step(block, pixel), tap, channel, length)(),
                fetch_operand(block, y, pixel, channel, length)(),
            )
            for own, left, right in zip(sums, *factors, strict=True):
                own.add(or_zero(is_real, left * right))
        totals = block.fold_each([own.current for own in sums], lanes, width)
        for _ in when(both(block.thread < width, is_own)):
            store_run(splits.place(block, split, tap, channel), totals)
    splits.add_up()
