"""Packs buffers into one block of memory, so that no two which are alive together overlap."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import TypeAlias

from compiler.plan.launches import Buffer, live_bytes
from compiler.tir.builder import round_up

# Memory in use, as the starts and ends of its stretches in order. Those that touch are merged.
_Edges: TypeAlias = list[int]
_TIGHT = 1.005  # of the most that is alive at once: another try could gain next to nothing


def pack(buffers: Sequence[Buffer], alignment: int, gap: int = 0) -> int:
    """Set every offset and give the arena's size. Each buffer is followed by `gap` unused bytes.

    The largest go first. Among equals, taking the longest lived first suits mixed sizes, and taking
    the earliest first wastes nothing if all that matter are equal.
    """
    launches = max((buffer.last for buffer in buffers), default=0) + 1
    by_life = sorted(buffers, key=lambda buffer: (-buffer.bytes, buffer.first - buffer.last))
    arena, offsets = _place(by_life, alignment, gap)
    if arena > _TIGHT * max(live_bytes(buffers, launches)):
        by_birth = sorted(buffers, key=lambda buffer: (-buffer.bytes, buffer.first))
        arena, offsets = min((arena, offsets), _place(by_birth, alignment, gap), key=itemgetter(0))
    for buffer, offset in offsets.items():
        buffer.offset = offset
    return arena


def _place(buffers: Sequence[Buffer], alignment: int, gap: int) -> tuple[int, dict[Buffer, int]]:
    """Each in turn, into the lowest hole that fits.

    Placed buffers are kept in a segment tree over time, where neighbours merge, so a search does
    not grow with the number of rivals.
    """
    leaves = 1 << max((buffer.last for buffer in buffers), default=0).bit_length()
    throughout: defaultdict[int, _Edges] = defaultdict(list)  # in use for all of a node's time
    sometime: defaultdict[int, _Edges] = defaultdict(list)  # by a buffer that starts in it
    arena, offsets = 0, {}
    for buffer in buffers:
        size = round_up(buffer.bytes + gap, alignment)
        first = leaves + buffer.first
        lifetime = list(_covering_nodes(first, leaves + buffer.last + 1))
        birth = [first >> level for level in range(first.bit_length())]
        # A rival is alive at this one's birth, or else is born during its life.
        rivals = [throughout[node] for node in birth] + [sometime[node] for node in lifetime]
        offsets[buffer] = start = _lowest_hole([edges for edges in rivals if edges], size)
        for edges in [throughout[node] for node in lifetime] + [sometime[node] for node in birth]:
            _occupy(edges, start, start + size)
        arena = max(arena, start + size)
    return arena, offsets


def _covering_nodes(start: int, stop: int) -> Iterator[int]:
    """The fewest nodes that cover these leaves. Node n has the children 2n and 2n + 1."""
    while start < stop:
        if start % 2:
            yield start
        if stop % 2:
            yield stop - 1
        start, stop = (start + 1) // 2, stop // 2


def _lowest_hole(rivals: Sequence[_Edges], size: int) -> int:
    offset, tried = 0, None
    while offset != tried:
        tried = offset
        for edges in rivals:
            at = bisect_right(edges, offset)
            while at < len(edges) and (at % 2 or edges[at] < offset + size):
                offset, at = edges[at | 1], (at | 1) + 1
    return offset


def _occupy(edges: _Edges, start: int, end: int) -> None:
    low, high = bisect_left(edges, start), bisect_right(edges, end)
    edges[low:high] = [start] * (low % 2 == 0) + [end] * (high % 2 == 0)
