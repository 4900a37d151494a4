"""The subroutine that adds up the blocks' column sums, and may go on to work with the results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from compiler.kernels.gpu.block import (
    THREADS,
    Block,
    Grids,
    Partials,
    clamped,
    or_zero,
    power_of_two,
    tiles,
    unrolled,
)
from compiler.kernels.gpu.run import Run
from compiler.kernels.sums import results_from_sums
from compiler.optimise.graph import Value
from compiler.tir.builder import Index, both, divide, let, loop, when
from compiler.tir.memory import Variable
from compiler.tir.vector import Vec

_IN_FLIGHT = 4  # bands that a thread loads at once


def combine(grids: Grids, numbered: Mapping[int, Partials], sequel: Sequence[Value] = ()) -> None:
    """`sequel` is what else to store: values of the results' shape, computed from them."""
    partials = {grids.kernel.column_reductions[number]: one for number, one in numbered.items()}
    columns = max(one.columns for one in partials.values())
    bands = max(one.bands for one in partials.values())
    lanes = power_of_two(tiles(bands, _IN_FLIGHT), THREADS // 2)
    width = power_of_two(columns, THREADS // lanes)
    with grids.subroutine([tiles(columns, width)]) as block:
        column = let(block.index * width + divide(block.thread, width)[1])
        shape = next(iter(partials)).results[0].shape
        run = Run(block, shape, 0, clamped(column, columns, width)[0], 1)
        # These loads are in flight during the sums.
        run.fetch(sequel)
        own = [
            total
            for op, sums in partials.items()
            for total in _gather(block, sums, len(op.results), column, width)
        ]
        totals = iter(block.fold_each(own, THREADS // width, width))
        for op in partials:
            sums = [next(totals) for _ in op.results]
            for _ in when(both(block.thread < width, column < block.count(op.results[0].shape))):
                for value, exact in zip(
                    op.results, results_from_sums(block, op, sums), strict=True
                ):
                    run.learn(value, [exact.astype("float32").shared()])
                    if value in block.kernel.writes:
                        (block.pointer(value) + column).store(run[value][0])
        for _ in when(both(bool(sequel), block.thread < width, column < columns)):
            run.store(sequel)


def _gather(block: Block, partials: Partials, powers: int, column: Index, width: int) -> list[Vec]:
    lanes = THREADS // width
    lane, _ = divide(block.thread, width)
    column, _ = clamped(column, partials.columns, block.blocks * width)
    sums = [Variable(Vec.constant(0, "float64"), "sum") for _ in range(powers)]
    group = min(tiles(partials.bands, lanes), _IN_FLIGHT)
    for turn in loop(tiles(partials.bands, lanes * group), "turn"):
        for number in unrolled(group):
            band = (turn * group + number) * lanes + lane
            band, is_own = clamped(band, partials.bands, lanes * group)
            for power, total in enumerate(sums):
                total.add(or_zero(is_own, partials.at(block, power, band, column).load()))
    return [total.current for total in sums]
