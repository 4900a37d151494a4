"""Convolutions and their transposes, dense layers included.

Each is a product whose rows are pixels and whose terms are taps and inputs. Windows are gathered,
and the prologue is applied, on the way to shared memory.
"""

from __future__ import annotations

from functools import partial
from math import prod

from compiler.kernels.geometry import Direction
from compiler.kernels.gpu.block import Block, Grids, tiles, unrolled
from compiler.kernels.gpu.epilogue import Element
from compiler.kernels.gpu.product import Factor, Terms, layout_of, multiply
from compiler.kernels.gpu.run import Fetched, fetch_run, run_length
from compiler.kernels.gpu.sweep import sweep
from compiler.kernels.gpu.tiling import Layout, Problem, choose_tile
from compiler.kernels.gpu.window import Pixel, Windows
from compiler.primitives.contraction import ConvolveTransposed, Filter
from compiler.tir.builder import Index, ceil_divide, choose, divide, loop, ravel, unravel
from compiler.tir.memory import Variable
from compiler.tir.vector import Vec

_MOST_TAPS_IN_FLIGHT = 9


def convolve(grids: Grids) -> None:
    filter: Filter = grids.primitive.filter
    is_transposed = isinstance(grids.primitive, ConvolveTransposed)
    (source, weights), (result,) = grids.anchor.operands, grids.anchor.results
    windows = Windows(filter, source, result, is_transposed)
    if filter.depthwise:
        sweep(grids, partial(_convolve_channels, windows))
        return
    channels, all_phases = Direction.of(filter, is_transposed), prod(windows.phases)
    depth = prod(windows.taps) * channels.inputs
    copies = all_phases * channels.groups
    left = layout_of(grids.kernel, source, True, channels.inputs)
    right = Layout(is_transposed, run_length(filter.outputs))
    problem = Problem(copies, windows.most_steps, channels.outputs, depth, left, right)
    tile, _ = choose_tile(grids.target, problem)
    bands = tiles(windows.most_steps, tile.rows)
    strips = tiles(channels.outputs, tile.columns)
    with grids.subroutine([all_phases, bands, channels.groups, strips]) as block:
        phase, band, group, strip = block.place
        phases, steps = unravel(phase, windows.phases), windows.steps(block)

        find = partial(windows.pixel_of_step, block, phases=phases)

        def fetch_source(step: Index | Pixel, term: Index, length: int) -> Fetched:
            tap, channel = divide(term, channels.inputs)
            pixel = step if isinstance(step, Pixel) else find(step)
            return windows.fetch(block, pixel, tap, group * channels.inputs + channel, length)

        def fetch_weights(column: Index, term: Index, length: int) -> Fetched:
            tap, channel = divide(term, channels.inputs)
            tap, is_real = windows.weight_tap(phases, tap)
            place = [group, tap, *((column, channel) if is_transposed else (channel, column))]
            flat = ravel(place, [filter.groups, filter.taps, filter.inputs, filter.outputs])
            return fetch_run(block.pointer(weights) + flat, length, is_real)

        def relocate(element: Element) -> Element:
            row, is_real = windows.row(block, element.row, phases)
            column = group * channels.outputs + element.column
            return element._replace(row=row, column=column, is_real=is_real)

        turns = ceil_divide(windows.live_taps(phases) * channels.inputs, tile.depth)
        first = band * tile.rows
        for _ in block.unless_idle(first < steps):
            products = multiply(
                block,
                tile,
                # nvcc moves arithmetic out of the loop by itself, but not a search's loads.
                Factor(fetch_source, first, steps, left, find if windows.is_ragged else None),
                Factor(fetch_weights, strip * tile.columns, channels.outputs, right),
                Terms(0, choose(first < steps, turns, 0), depth),
                run_length(channels.outputs),
            )
            products.finish(relocate, phase * bands + band, all_phases * bands)


def _convolve_channels(windows: Windows, block: Block, element: Element, length: int) -> list[Vec]:
    """A depthwise filter reuses too little to be worth staging."""
    weights, channels = block.grids.anchor.operands[1], block.grids.primitive.filter.outputs
    pixel, taps = windows.pixel_of_row(block, element.row), prod(windows.taps)
    totals = [Variable(Vec.constant(0), "total") for _ in range(length)]
    for tap in (unrolled if taps <= _MOST_TAPS_IN_FLIGHT else loop)(taps, "tap"):
        own, is_real = windows.weight_tap(pixel.phases, tap)
        factors = (
            windows.fetch(block, pixel, tap, element.column, length)(),
            fetch_run(
                block.pointer(weights) + (own * channels + element.column), length, is_real
            )(),
        )
        for total, x, weight in zip(totals, *factors, strict=True):
            total.add(x * weight)
    return [total.current for total in totals]
