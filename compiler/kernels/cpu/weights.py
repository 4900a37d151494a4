"""A filter as a tile reads it. If it is stored otherwise, each thread repacks its own part."""

from __future__ import annotations

from collections.abc import Callable
from math import gcd

from compiler.kernels.cpu.prefetch import is_distant
from compiler.kernels.cpu.stored import StoredWeights
from compiler.kernels.cpu.team import Worker
from compiler.kernels.cpu.tile import Depth, Form
from compiler.kernels.cpu.winograd import Winograd, spread
from compiler.kernels.geometry import Direction, slides
from compiler.kernels.tiling import panel_width
from compiler.optimise.graph import Value
from compiler.primitives.contraction import Filter
from compiler.tir import bfloat
from compiler.tir.builder import (
    Index,
    between,
    blocks,
    ceil_divide,
    divide,
    grid,
    let,
    loop,
    minimum,
    round_up,
)
from compiler.tir.memory import SCALAR, Lanes, Pointer, cover, vector_width, vectors
from compiler.tir.vector import Vec, transpose

_INPUTS_WIDENED_TOGETHER = 8  # a whole word of the narrowest storage


class Panels:
    """[group and panel, tap, rows, width], where a row is one step of the sum."""

    def __init__(
        self,
        worker: Worker,
        value: Value,
        filter: Filter,
        is_transposed: bool,
        form: Form,
        winograd: Winograd | None = None,
        beside: Panels | None = None,
        chunk: int | None = None,
    ) -> None:
        """With `beside`, it is cut into the same panels as that, and has its own scratch. With
        `chunk`, a transposed panel has only so many of its terms at a time.
        """
        self.name = "shallow_weights" if beside else "weights"
        self.worker, self.value, self.filter, self.form = worker, value, filter, form
        self.winograd, self.stored = winograd, StoredWeights(worker, value, filter)
        self.swaps = is_transposed and not filter.depthwise
        self.channels = channels = Direction.of(filter, is_transposed)
        lanes = worker.lanes
        # Of each panel, as they lie in the tile's result.
        self.outputs: int = beside.outputs if beside else filter.panel
        self.depth = Depth(-(-(chunk or channels.inputs) // form.terms_in_word), 1, self.outputs)
        rows = self.depth.extent
        if form is Form.TERMS:
            self.outputs = vector_width(channels.outputs, lanes)
            self.columns = [Lanes(output * lanes, lanes) for output in range(channels.outputs)]
            rows = -(-channels.inputs // lanes)
            self.depth = Depth(rows, lanes, channels.outputs * lanes)
        elif filter.spanned:
            self.outputs = vector_width(channels.outputs, lanes) if self.swaps else filter.panel
            self.depth = Depth(rows, self.outputs, self.outputs)
            self.columns = cover(self.outputs, lanes)
        else:
            if self.swaps:
                rows = round_up(rows, min(filter.panel, lanes))
            if self.swaps and not beside:
                self.outputs = panel_width(worker.target, channels.outputs, filter.taps * rows)
                self.depth = self.depth._replace(right=self.outputs)
            self.columns = cover(self.outputs, lanes)
        self.rows, self.tap_size = rows, rows * self.depth.right
        self.line_size = slides(filter)[1].taps * self.tap_size
        self.size = (winograd.products if winograd else slides(filter)[0].taps) * self.line_size
        self.in_group = -(-channels.outputs // self.outputs)
        self.count = channels.groups * self.in_group

    def group_and_panel(self, number: Index) -> tuple[Index, Index]:
        return (0, number) if self.channels.groups == 1 else divide(number, self.in_group)

    @property
    def are_read_in_place(self) -> bool:
        return not (self._repacking() or self.winograd)

    def prepare(self, first: Index, count: Index, most: int, lasts: bool = False) -> Pointer:
        """Make some panels ready, and give where panel 0 would be. `lasts` is for later rounds."""
        stored = self.worker.pointer(self.value)
        if self.are_read_in_place:
            return stored
        repack = self._repacking()
        reserve = self.worker.partial if lasts else self.worker.scratch
        packed = reserve(self.name, most * self.size) - first * self.size
        for number in between(first, first + count, "panel"):
            out = (packed + number * self.size).shared()
            if repack:
                for tap in loop(self.filter.taps, "tap"):
                    repack(*self.group_and_panel(number), tap, (out + tap * self.tap_size).shared())
            if self.winograd:
                plain = out if repack else stored + number * self.filter.taps * self.tap_size
                self._transform(self.winograd, plain, out)
        return packed

    def prepare_chunk(self, panel: Index, term: Index, rows: Index) -> Pointer:
        """Make so many rows of one panel ready, from that term on."""
        out = self.worker.scratch(self.name, self.size)
        self._swap(0, panel, 0, out, term, rows)
        return out

    def _repacking(self) -> Callable[[Index, Index, Index, Pointer], None] | None:
        """What makes one tap of one panel, unless it is stored just so."""
        if self.form is Form.TERMS:
            return self._gather
        if self.swaps:
            return self._swap_within_groups if self.filter.spanned else self._swap
        if self.form is Form.PAIRS:
            return (
                None
                if self.filter.storage == "bf16" and self.filter.inputs % 2 == 0
                else self._pair
            )
        is_ready = self.filter.storage == "f32" and self.outputs == self.filter.panel
        return None if is_ready else self._widen

    def _transform(self, winograd: Winograd, plain: Pointer, out: Pointer) -> None:
        for lanes in vectors(self.line_size, self.worker.lanes):
            taps = [(plain + tap * self.line_size).load(lanes) for tap in range(winograd.taps)]
            # The transposed product meets the taps in the opposite order.
            lines = spread(winograd.weight_matrix, taps[::-1] if self.swaps else taps)
            for number, line in enumerate(lines):
                (out + number * self.line_size).store(line, lanes)

    def _swap(
        self,
        group: Index,
        panel: Index,
        tap: Index,
        out: Pointer,
        term: Index = 0,
        rows: Index | None = None,
    ) -> None:
        """Transpose in registers, a block at a time."""
        lanes, width = Lanes(0, min(self.filter.panel, self.worker.lanes)), self.columns[0].width
        last = round_up(self.filter.outputs, lanes.width) - lanes.width

        def load(output: Index, input: Index) -> list[Vec]:
            column = self.stored.column(group, output)
            self._prefetch(self.stored.word(column, tap, input + width), width)
            return self.stored.load(column, tap, input, width, lanes)

        count = ceil_divide(self.rows if rows is None else rows, lanes.width)
        for column, block in grid([len(self.columns), count]):
            input, row = panel * self.outputs + column * width, block * lanes.width
            first = term + row * self.form.terms_in_word
            if self.form is Form.PAIRS:
                halves = load(first, input), load(minimum(first + lanes.width, last), input)
                loaded = [bfloat.pair_neighbours(*pair) for pair in zip(*halves, strict=True)]
            else:
                loaded = load(first, input)
            corner = (out + row * self.outputs + column * width).shared()
            for lane, vector in enumerate(transpose([one.shared() for one in loaded])):
                (corner + lane * self.outputs).store(vector, Lanes(0, width))

    def _swap_within_groups(self, group: Index, panel: Index, tap: Index, out: Pointer) -> None:
        """One number at a time: a filter with such narrow groups is small."""
        for lane in loop(self.outputs, "lane"):
            channel = minimum(panel * self.outputs + lane, self.channels.outputs - 1)
            own, input = divide(channel, self.filter.inputs)
            for row in range(self.rows):
                column = self.stored.column(group, own * self.rows + row)
                (weight,) = self.stored.load(column, tap, input, 1, SCALAR)
                (out + row * self.outputs + lane).store(weight)

    def _prefetch(self, block: Pointer, inputs: int) -> None:
        """Stored panels lie too far apart for the hardware to follow."""
        if is_distant(self.worker, self.value):
            for word in range(-(-inputs // self.filter.words.terms_in_word)):
                (block + word * self.filter.panel).prefetch()

    def _widen(self, group: Index, panel: Index, tap: Index, out: Pointer) -> None:
        columns = self.stored.columns(group, panel * self.outputs, self.columns)
        count = gcd(self.rows, _INPUTS_WIDENED_TOGETHER)
        for first, _ in blocks(0, self.rows, count):
            for column, lanes in zip(columns, self.columns, strict=True):
                for row, weights in enumerate(self.stored.load(column, tap, first, count, lanes)):
                    (out + (first + row) * self.outputs).store(weights, lanes)

    def _pair(self, group: Index, panel: Index, tap: Index, out: Pointer) -> None:
        column = self.stored.column(group, panel * self.outputs)
        for row in loop(self.rows, "row"):
            for lanes in self.columns:
                pairs = bfloat.pair_lanes(*self.stored.load(column, tap, 2 * row, 2, lanes))
                (out + row * self.outputs).store(pairs, lanes)

    def _gather(self, group: Index, panel: Index, tap: Index, out: Pointer) -> None:
        """One number at a time: a filter with so few outputs is small."""
        lanes, terms = self.worker.lanes, self.channels.inputs
        for output, row, lane in grid([self.channels.outputs, self.rows, lanes]):
            term = let(row * lanes + lane, "term")
            ends = (minimum(term, terms - 1), output)
            own_input, own_output = reversed(ends) if self.swaps else ends
            column = self.stored.column(group, own_output)
            (weight,) = self.stored.load(column, tap, own_input, 1, SCALAR)
            place = out + row * self.depth.right + output * lanes + lane
            place.store((Vec.index(term) < terms).select(weight, 0))
