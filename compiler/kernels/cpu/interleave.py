"""The transposition that puts an image's few channels last.

A row of the result is less than a vector, so this takes a vector of each channel and shuffles them.
"""

from __future__ import annotations

from compiler.kernels.cpu.sweep import sweep
from compiler.kernels.cpu.team import Team
from compiler.kernels.cpu.units import Units
from compiler.kernels.point import Point, ignores_rows
from compiler.sizes import is_ragged, largest
from compiler.tir.builder import let, minimum
from compiler.tir.memory import Lanes, vectors
from compiler.tir.vector import Vec, shuffle

_MOST_CHANNELS = 4  # the shuffles grow as their square


def interleave(team: Team) -> None:
    """[batch, channels, pixels...] to [batch, pixels..., channels]. Any other is a sweep."""
    if not _is_interleaving(team):
        sweep(team)
        return
    kernel, (source,), (result,) = team.kernel, team.anchor.operands, team.anchor.results
    channels, width = largest(result.type.columns), team.target.lanes
    with team.subroutine() as worker:
        pixels = let(worker.count(result.shape[1:-1]), "pixels")
        units = Units(worker, result.shape[:1], result.shape[1:-1], width)
        for run in units.runs(worker.share(units.count), result.type.elements):
            start = let(run.sample.number * pixels * channels, "start")
            first = run.first * width
            for lanes in vectors(minimum(run.count * width, pixels - first), width, first):
                planes = (worker.pointer(source) + start + one * pixels for one in range(channels))
                loaded = [plane.load(lanes) for plane in planes]
                for offset in range(0, channels * width, width):
                    places = (divmod(offset + lane, channels) for lane in range(width))
                    mixed = shuffle(loaded, [channel * width + pixel for pixel, channel in places])
                    own = Lanes(let(start + lanes.start * channels + offset), width)
                    if lanes.mask is not None:
                        own = own.only(own.columns < Vec.index(start + pixels * channels))
                    point = Point(worker, kernel.domain, 0, own, {result: mixed.shared()})
                    point.store(kernel.element_writes)


def _is_interleaving(team: Team) -> bool:
    kernel, shape = team.kernel, team.kernel.domain
    (source,), (result,) = team.anchor.operands, team.anchor.results
    others = [value for value in kernel.reads if value is not source]
    return (
        team.primitive.axes == (0, *range(2, len(shape)), 1)
        and isinstance(shape[-1], int)
        and shape[-1] <= min(_MOST_CHANNELS, team.target.lanes)
        and not is_ragged(*shape)
        and not kernel.column_reductions
        and not any(op.primitive.depends_on_place for op in kernel.ops)
        and ignores_rows(kernel, others, result.shape)
    )
