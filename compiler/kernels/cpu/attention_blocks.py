"""What attention's two kernels share. Scores exist only in scratch memory, a few at a time.

A block of one side, queries or keys, is *held* in L2 while chunks of the other side *pass* by. The
block is cut into strips as wide as a tile, and scores are [passing, strip]. So only what is held is
transposed, and a strip skips the part of a chunk that it cannot see.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

from compiler.kernels.attention import Heads, Part
from compiler.kernels.cpu.matrix import Matrix, copy_transposed
from compiler.kernels.cpu.prefetch import RowPrefetch, is_distant
from compiler.kernels.cpu.products import Factor, Product, form_for, scratch_matrix
from compiler.kernels.cpu.team import Worker
from compiler.kernels.cpu.tile import Form
from compiler.kernels.tiling import FLOAT_BYTES, even_block, panel_width
from compiler.sizes import largest
from compiler.tir.builder import (
    Index,
    Interval,
    between,
    blocks,
    ceil_divide,
    choose,
    divide,
    equal,
    let,
    loop,
    maximum,
    minimum,
    round_up,
    when,
)
from compiler.tir.memory import Lanes, cover, vector_width
from compiler.tir.vector import Vec

# A causal strip wastes half a square of its width, which is little in a sample this many times it.
_STRIPS_TO_HIDE_DIAGONAL = 32
_MOST_IN_CHUNK = 128  # rows, by which a strip's own work for each chunk no longer counts


class Span(NamedTuple):
    """Some adjacent queries or keys."""

    first: Index
    count: Index


class Strip(NamedTuple):
    first: Index
    count: Index
    place: Index  # in its block


class Blocks(Heads, ABC):
    def __init__(self, worker: Worker, holds_keys: bool, held_matrices: int) -> None:
        super().__init__(worker)
        self.worker, self.lanes, self.holds_keys = worker, worker.lanes, holds_keys
        self.q, self.k, self.v = self.parts(self.operands)
        # Scores are exponents of two, since that saves an instruction for each.
        self.query_scale = self.attention.scale / math.log(2)
        self.form = form_for(worker.target, self.size)
        self.step = self.form.terms_in_word

        held, passing = reversed(self.lengths) if holds_keys else self.lengths
        most_held, most_passing = largest(held), largest(passing)
        is_long = most_held >= _STRIPS_TO_HIDE_DIAGONAL * 2 * self.lanes
        is_wide = isinstance(held, int) and (is_long or not self.attention.causal)
        wanted = most_held if is_wide else min(most_held, 2 * self.lanes)
        self.width = panel_width(worker.target, max(wanted, self.lanes * (self.step > 1)), depth=1)
        self.strip_lanes = cover(self.width, self.lanes)
        fitting = worker.target.l2 // 2 // (held_matrices * self.size * FLOAT_BYTES)
        self.block = even_block(most_held, fitting, self.width)
        # A chunk's scores and their adjoints take up to half of L1.
        fitting = min(worker.target.l1 // 4 // (self.width * FLOAT_BYTES), _MOST_IN_CHUNK)
        self.chunk = even_block(most_passing, fitting, 4)

        usual = min(most_passing, self.width if self.attention.causal else self.chunk)
        self.to_scores = Product(worker, self.form, usual, self.size, self.width)
        terms = most_passing * (self.group if holds_keys else 1)
        self.to_held = Product(worker, self.form, min(most_held, self.width), terms, self.size)
        self.to_passing = Product(worker, self.form, usual, self.width, self.size)
        self.prefetches: dict[str, RowPrefetch] = {}
        self.chunk_rows = self.chunk + max(self.to_scores.spare, self.to_passing.spare)

    @abstractmethod
    def seen_by(self, first: Index, count: Index) -> Interval:
        """What passes that any of these held ones see, or are seen by."""

    def matrix(self, part: Part, head: Index, first: Index = 0) -> Matrix:
        return Matrix(self.start(part, head), part.pitch).from_corner(first, 0)

    def prefetch_after(self, side: str, head: Index, span: Span, *parts: Part) -> None:
        """Have the products to come fetch the rows that follow these, or the next head's first."""
        length = self.keys if parts[0] is self.k else self.queries
        is_last = span.first + span.count >= length
        head, first = head + choose(is_last, 1, 0), choose(is_last, 0, span.first + span.count)
        distant = (part for part in parts if is_distant(self.worker, part.value))
        if matrices := [self.matrix(part, head, first) for part in distant]:
            self.prefetches[side] = RowPrefetch(matrices, span.count, self.size)

    def spans(self, part: Interval, length: Index) -> Iterator[Interval]:
        """Loop over the positions that some of a sample's strips stand for.

        Under a causal mask they are taken from both ends in turn, so equal parts have equal work.
        """
        first, last, strips = *part, let(ceil_divide(length, self.width), "strips")
        is_folded = self.attention.causal and not self.attention.window and last - first < strips
        for half in loop(choose(is_folded, 2, 1), "half"):
            edges = []
            for own, other in (first, last), (last, first):
                folded = choose(equal(half, 0), ceil_divide(own, 2), strips - divide(other, 2)[0])
                edges.append(let(minimum(choose(is_folded, folded, own) * self.width, length)))
            yield Interval(*edges)

    def strips(self, block: Span) -> Iterator[Strip]:
        for place, count in blocks(0, block.count, self.width):
            yield Strip(let(block.first + place, "first"), count, place)

    def meetings(self, block: Span, chunk: Span) -> Iterator[tuple[Strip, Span]]:
        """Loop over the strips that see some of a chunk, and give that in whole steps."""
        for strip in self.strips(block):
            seen = self.seen_by(strip.first, strip.count)
            first = let(self._whole_steps(maximum(seen.first, chunk.first)), "first")
            last = minimum(seen.last, chunk.first + chunk.count)
            count = let(self._whole_steps(last + (self.step - 1)) - first, "count")
            for _ in when(count > 0):
                yield strip, Span(first, count)

    def _whole_steps(self, rows: Index) -> Index:
        return divide(rows, self.step)[0] * self.step

    def factor(self, name: str, rows: int, along: bool = False, down: bool = False) -> Factor:
        """Of [rows, D]."""
        columns = self.to_held.columns
        words = round_up(ceil_divide(columns, self.step), min(self.lanes, self.to_held.panel))
        has_own_along = along and (self.step > 1 or not down)
        return Factor(
            self.form,
            scratch_matrix(self.worker, f"{name}_along", rows, words) if has_own_along else None,
            self.sums(f"{name}_down", ceil_divide(rows, self.step)) if down else None,
        )

    def sums(self, name: str, rows: int) -> Matrix:
        """[rows, D] in float32."""
        return scratch_matrix(self.worker, name, rows, self.to_held.columns)

    def held_sums(self, name: str, strip: Strip) -> Matrix:
        rows = round_up(self.width, self.to_held.tile)
        sums = self.sums(name, self.block // self.width * rows)
        return sums.from_corner(divide(strip.place, self.width)[0] * rows, 0)

    def stage(
        self, out: Factor, source: Matrix, rows: Index, scale: Callable[[Index], Vec] | None = None
    ) -> None:
        def element(row: Index, lanes: Lanes) -> Vec:
            vector = source.at(row).load(lanes)
            return vector * scale(row) if scale else vector

        out.fill((rows, self.size), self.lanes, element)

    def across(self, name: str, strip: Strip) -> Matrix:
        """The strip's [D, strip]."""
        words = ceil_divide(self.size, self.step)
        rows = round_up(words, vector_width(words, self.lanes))
        return Matrix(self.worker.scratch(name, rows * self.block) + strip.place * rows, self.width)

    def hold(self, name: str, strip: Strip, staged: Factor) -> None:
        """Transpose it. Lanes beyond the strip's end repeat its last."""
        words = ceil_divide(self.size, self.step)
        block = self.strip_lanes[0].width, vector_width(words, self.lanes)
        out = self.across(name, strip)
        copy_transposed(staged.along(), out, strip.count, words, block, self.width)

    def compare(self, name: str, passing: Matrix, held: Matrix, count: Index) -> Matrix:
        out = Matrix(self.worker.scratch(name, self.chunk_rows * self.width), self.width)
        tile = self.to_scores.tile
        for row, _ in blocks(0, count, tile):
            for ahead in self.prefetches.values():
                ahead()
            self.to_scores(passing.from_corner(row, 0), held, out.below(row), (tile, self.size))
        return out

    def mask(self, scores: Matrix, strip: Strip, met: Span) -> None:
        """Only at the ends of what it meets does a strip have lanes that see less than others."""
        last = met.first + met.count
        ends = []
        if self.attention.window or (self.attention.causal and self.holds_keys):
            ends.append(
                (met.first, minimum(self.seen_by(strip.first + self.width - 1, 1).first, last))
            )
        if (
            self.attention.window
            or (self.attention.causal and not self.holds_keys)
            or self.step > 1
        ):
            ends.append((maximum(self.seen_by(strip.first, 1).last, met.first), last))
        for row in (row for end in ends for row in between(*end, "row")):
            own = scores.at(row - met.first)
            for lanes in self.strip_lanes:
                query, key = self._query_and_key(strip, row, lanes)
                is_seen = self.sees(query, key) & (query < Vec.index(self.queries))
                own.store(is_seen.select(own.load(lanes), -math.inf), lanes)

    def _query_and_key(self, strip: Strip, row: Index, lanes: Lanes) -> tuple[Vec, Vec]:
        held, passing = (lanes + strip.first).columns, Vec.index(row)
        return (passing, held) if self.holds_keys else (held, passing)

    def weight(self, exponent: Vec) -> Vec:
        return exponent.exp2_of_negative(is_coarse=self.form is Form.PAIRS).shared()

    def kept(self, head: Index, strip: Strip, row: Index, lanes: Lanes) -> Vec:
        return self.dropout_factor(head, *self._query_and_key(strip, row, lanes))
