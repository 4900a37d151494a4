"""The register tile: out[row, column] = sum over k of left[row, k] * right[k, column].

Rows and k may each run over several strided axes, which is all that tells a dense layer from a
convolution, from attention, or from any of their gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from itertools import product
from math import prod
from typing import NamedTuple

from compiler.tir import bfloat
from compiler.tir.builder import (
    Condition,
    Index,
    blocks,
    branch,
    ceil_divide,
    divide,
    equal,
    grid,
    when,
)
from compiler.tir.memory import Lanes, Pointer, Variable, vector_width
from compiler.tir.summation import LONGEST_UNCUT_PRODUCT, run_length
from compiler.tir.vector import Vec, sum_each

_LEAST_RUN = 256  # so that ending a run costs under 1% of its products


class Form(Enum):
    """What the lanes of a vector hold."""

    COLUMNS = auto()  # adjacent columns; one number of left meets them all
    PAIRS = auto()  # the same, with two values of k in each word, as bfloat16
    CHANNELS = auto()  # adjacent columns, each with its own number of left: depthwise
    TERMS = auto()  # adjacent values of k, added up at the end: for very few columns

    @property
    def terms_in_word(self) -> int:
        return 2 if self is Form.PAIRS else 1


class Rows(NamedTuple):
    """An axis of the rows, with strides. It is run to a whole number of tiles, so leave room."""

    extent: Index
    tile: int
    left: Index
    out: Index
    right: Index = 0  # only where the tile is 1


class Depth(NamedTuple):
    """An axis that is summed over, with strides."""

    extent: Index
    left: Index
    right: Index
    most: int = 0  # the greatest extent, where that varies

    @property
    def longest(self) -> int:
        return self.extent if isinstance(self.extent, int) else self.most


def multiply(
    left: Pointer,
    right: Pointer,
    out: Pointer,
    rows: Sequence[Rows],
    depth: Sequence[Depth],
    columns: Sequence[Lanes],
    *,
    unrolled: Depth | None = None,
    accumulate: Condition = False,
    whole_sum: int = 0,
    form: Form = Form.COLUMNS,
    prefetch: Callable[[], None] = lambda: None,
    before_tile: Sequence[Callable[[], None]] = (),
) -> None:
    """`columns` are the vectors of right that one step reads: for TERMS, one for each column.

    `unrolled` is one more axis of the sum, along which a row meets what its neighbours do.

    `whole_sum` is the most terms of all the calls that accumulate into one result. A long sum is
    taken in runs that each start from zero, so that small terms do not meet a large total.
    """
    depth, unrolled = _merged(depth), unrolled or Depth(1, 0, 0)
    terms = max(whole_sum, prod(axis.longest for axis in (*depth, unrolled)))
    is_long = terms > LONGEST_UNCUT_PRODUCT
    # The lanes of TERMS are added up before they are stored, so they cannot start from `out`.
    adds_at_end = is_long or (form is Form.TERMS and accumulate is not False)
    places = list(product(*(range(axis.tile) for axis in rows)))
    left_strides, out_strides = [axis.left for axis in rows], [axis.out for axis in rows]
    right_strides = [axis.right for axis in rows]
    left_steps, right_steps = [axis.left for axis in depth], [axis.right for axis in depth]

    def tiles(k: Sequence[Index]) -> Iterator[tuple[Pointer, Pointer, list[Pointer]]]:
        for tile in grid([ceil_divide(axis.extent, axis.tile) for axis in rows]):
            corner = [number * axis.tile for number, axis in zip(tile, rows, strict=True)]
            left_corner = (left + _dot(corner, left_strides) + _dot(k, left_steps)).shared()
            out_corner = (out + _dot(corner, out_strides)).shared()
            right_corner = (right + _dot(corner, right_strides) + _dot(k, right_steps)).shared()
            yield left_corner, right_corner, [out_corner + _dot(it, out_strides) for it in places]

    for continues in branch(accumulate) if adds_at_end else ():
        for *_, outs in () if continues else tiles([0] * len(depth)):
            for pointer, lanes in product(outs, _stored(columns, form)):
                pointer.store(0, lanes)
    length = max(run_length(terms), _LEAST_RUN) if is_long else terms
    # Were the runs inside the loop over tiles, LLVM would keep their totals in registers too.
    for start, extents in _runs(depth, length):
        for left_corner, right_corner, outs in tiles(start):
            sums = [
                [Variable(Vec.constant(0, width=c.width), "sum") for c in columns] for _ in outs
            ]
            for _ in when(not adds_at_end and accumulate):
                for pointer, row in zip(outs, sums, strict=True):
                    for lanes, total in zip(columns, row, strict=True):
                        total.set(pointer.load(lanes))
            for call in before_tile:
                call()
            for k in grid(extents):
                prefetch()
                left_k = (left_corner + _dot(k, left_steps)).shared()
                right_k = (right_corner + _dot(k, right_steps)).shared()
                factors: dict[int, list[Vec]] = {}
                for offset, number, step in _uses(places, left_strides, unrolled):
                    if step not in factors:
                        own_right = right_k + step * unrolled.right
                        factors[step] = [own_right.load(lanes) for lanes in columns]
                    own = _left_terms(left_k + offset, columns, form)
                    _add_products(sums[number], own, factors[step], form)
            for pointer, row in zip(outs, sums, strict=True):
                totals = [total.current for total in row]
                totals = [sum_each(totals)] if form is Form.TERMS else totals
                for vector, lanes in zip(totals, _stored(columns, form), strict=True):
                    (pointer.add if adds_at_end else pointer.store)(vector, lanes)


def _uses(
    places: Sequence[Sequence[int]], strides: Sequence[Index], unrolled: Depth
) -> list[tuple[Index, int, int]]:
    """Each offset into left, with its row and step. Equal ones are adjacent, and so one load."""
    uses = [
        (_dot(place, strides) + step * unrolled.left, number, step)
        for step in range(unrolled.extent)
        for number, place in enumerate(places)
    ]
    is_fixed = all(isinstance(offset, int) for offset, *_ in uses)
    return sorted(uses) if unrolled.extent > 1 and is_fixed else uses


def _runs(depth: Sequence[Depth], length: int) -> Iterator[tuple[list[Index], list[Index]]]:
    """Loop over runs of at most `length` values of k, giving each one's start and extents."""
    extents, inner_terms = [axis.extent for axis in depth], 1
    for cut in reversed(range(len(depth))):
        if inner_terms * depth[cut].longest > length:
            inner = extents[cut + 1 :]
            for outer in grid(extents[:cut]):
                for first, count in blocks(0, extents[cut], length // inner_terms):
                    yield [*outer, first, *[0] * len(inner)], [*[1] * cut, count, *inner]
            return
        inner_terms *= depth[cut].longest
    yield [0] * len(depth), extents


def _add_products(
    sums: Sequence[Variable], terms: Sequence[Vec], factors: Sequence[Vec], form: Form
) -> None:
    for term, factor, total in zip(terms, factors, sums, strict=True):
        if form is Form.PAIRS:
            total.set(bfloat.add_products(total.current, term, factor))
        else:
            total.add(term * factor)


def _left_terms(source: Pointer, columns: Sequence[Lanes], form: Form) -> list[Vec]:
    if form is Form.CHANNELS:
        return [source.load(lanes) for lanes in columns]
    return [source.load(Lanes(0, columns[0].width if form is Form.TERMS else 1))] * len(columns)


def _stored(columns: Sequence[Lanes], form: Form) -> Sequence[Lanes]:
    """The vectors of one row of the result."""
    is_folded = form is Form.TERMS
    return [Lanes(0, vector_width(len(columns), columns[0].width))] if is_folded else columns


def _dot(indices: Sequence[Index], strides: Sequence[Index]) -> Index:
    return sum(index * stride for index, stride in zip(indices, strides, strict=True))


def _merged(depth: Sequence[Depth]) -> list[Depth]:
    """Axes that continue one another in both operands make one longer loop."""
    merged: list[Depth] = []
    for inner in depth:
        is_fixed = merged and all(isinstance(number, int) for number in (*inner, *merged[-1][1:]))
        if isinstance(inner.extent, int) and inner.extent == 1:
            continue
        if is_fixed and merged[-1][1:3] == (inner.left * inner.extent, inner.right * inner.extent):
            outer = merged.pop()
            extent, most = outer.extent * inner.extent, outer.longest * inner.extent
            inner = inner._replace(extent=extent, most=most)
        merged.append(inner)
    return merged


def lone_or_many(rows: Rows) -> Iterator[Rows]:
    """Branch to give a lone sample a tile of its own, since it would leave most of one idle."""
    for is_lone in branch(rows.tile > 1 and equal(rows.extent, 1)):
        yield rows._replace(extent=1, tile=1) if is_lone else rows


def block_sizes(block: Index, size: int, extent: int) -> Iterator[int]:
    """Branch on whether this is the short last block of an extent, giving each arm its size."""
    whole, rest = divide(extent, size)
    for is_whole in branch(block < whole if whole and rest else not rest):
        yield size if is_whole else rest
