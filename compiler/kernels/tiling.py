"""Register tile shapes, from a target's vector width, register count and caches.

The model of a tile's cost counts multiplications and loads. A few empirical constants adjust it.
They follow from no property of a target, and no measurement of them is on record.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from math import prod

from compiler.primitives.contraction import Filter
from compiler.targets import Target
from compiler.tir.memory import vector_width

FLOAT_BYTES = 4
_FMA_LATENCY = 4  # cycles; two start in each, as do two loads
_LOOP_INSTRUCTIONS = 3  # add, compare and branch

# Empirical.
_MOST_ROWS = 25  # only a tile of one vector, with 32 registers, has room for more
_LOOP_CYCLES = 0.3  # to count a step and move the pointers
_L2_CYCLES = 0.2  # for each vector of weights, which mostly come from L2
_SPILL_PENALTY = 1.5  # for a wide panel that takes more than half of L2
_MOST_TAPS_FOR_WIDE_TILE = 3  # along a line of a depthwise window
_NARROW_PENALTY = 0.2  # tiles of few vectors need many rows, which small batches cannot fill


def most_rows(target: Target, vectors: int) -> int:
    """Besides its sums, a tile holds one row of weights and one broadcast input."""
    return min((target.registers - vectors - 1) // vectors, _MOST_ROWS)


def _cycles(target: Target, rows: int, vectors: int) -> float:
    """For one step of a tile's reduction."""
    if target.is_microcontroller:
        return rows * vectors + rows + vectors + _LOOP_INSTRUCTIONS
    busy = max(rows * vectors / 2, (rows + vectors) / 2, _FMA_LATENCY)
    return busy + _LOOP_CYCLES + vectors * _L2_CYCLES


def panel_width(target: Target, outputs: int, depth: int) -> int:
    """How many outputs a tile should span when each sums over `depth` terms."""
    if target.backend == "cuda":
        return outputs  # its tiles are cut as they are staged
    width = vector_width(outputs, target.lanes)
    total = -(-outputs // width)

    def cost(vectors: int) -> float:
        rows = most_rows(target, vectors)
        spills_cache = depth * vectors * width * FLOAT_BYTES > target.l2 // 2
        spill = _SPILL_PENALTY if spills_cache and vectors > 2 else 1
        penalty = spill * (1 + _NARROW_PENALTY / vectors)
        return -(-total // vectors) * _cycles(target, rows, vectors) / rows * penalty

    # Any wider, and a tile would have no more rows than vectors, and reuse its weights less.
    widest = 4 if target.registers >= 32 else 3
    # Five vectors are the count that narrower panels pad most, to six or eight. Whole, they fit.
    if total == 5 and target.registers >= 32:
        widest = 5
    return width * min(range(min(total, widest), 0, -1), key=cost)


def laid_out(target: Target, filter: Filter) -> Filter:
    """With its panel chosen, and its groups spanned if each would leave half a vector empty."""
    groups, outputs = filter.groups, filter.output_channels
    if groups > 1 and _shares_along_lines(target, filter):
        panel = vector_width(outputs, target.lanes)
    elif groups > 1 and filter.inputs == filter.outputs == 1:
        panel = panel_width(target, outputs, filter.depth)
    else:
        return replace(filter, panel=panel_width(target, filter.outputs, filter.depth))
    return replace(filter, groups=1, outputs=outputs, panel=panel, spanned=groups)


def _shares_along_lines(target: Target, filter: Filter) -> bool:
    """Whether a tile should be one vector wide, so that many neighbours share what they load."""
    if target.backend != "cpu" or filter.outputs > target.lanes // 2:
        return False
    if filter.inputs == filter.outputs == 1:
        return len(filter.window) == 2 and filter.window[1].taps > _MOST_TAPS_FOR_WIDE_TILE
    return filter.inputs <= target.lanes


def is_one_spanning_vector(target: Target, filter: Filter) -> bool:
    """Of a filter that is laid out: whether it got such a tile."""
    return bool(filter.spanned) and filter.panel <= target.lanes and target.lanes > 1


@cache
def row_tile(
    target: Target, vectors: int, extents: Sequence[int], limits: Sequence[int]
) -> tuple[int, ...]:
    """How far a tile should reach along each row axis. Ragged edges cost whole tiles."""
    room = most_rows(target, vectors)

    def cost(tile: tuple[int, ...]) -> tuple[float, int]:
        tiles = prod(-(-extent // size) for extent, size in zip(extents, tile, strict=True))
        return tiles * _cycles(target, prod(tile), vectors), -tile[-1]

    options = (
        range(1, min(extent, limit, room) + 1)
        for extent, limit in zip(extents, limits, strict=True)
    )
    return min((tile for tile in product(*options) if prod(tile) <= room), key=cost)


def shares_cache_sets(stride: int) -> bool:
    """Whether rows this many floats apart crowd into a few sets of the cache.

    The sets of a usual L1 repeat every 4 KiB, so rows a multiple of 1 KiB apart meet at most four.
    """
    return stride * FLOAT_BYTES % 1024 == 0


def even_block(extent: int, most: int, multiple: int = 1) -> int:
    """The size that cuts an extent into the fewest blocks of about `most`, most evenly."""
    units = -(-extent // multiple)
    blocks = -(-units // max(most // multiple, 1))
    return -(-units // blocks) * multiple
