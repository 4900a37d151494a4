"""A filter as a tile reads it. If it is stored otherwise, each thread repacks its own part."""

from __future__ import annotations

from compiler.kernels.cpu.prefetch import is_distant
from compiler.kernels.cpu.team import Worker
from compiler.kernels.cpu.tile import Depth, Form
from compiler.kernels.cpu.winograd import Winograd, spread
from compiler.kernels.geometry import Direction, slides
from compiler.kernels.tiling import panel_width
from compiler.optimise.graph import Value
from compiler.primitives.contraction import Filter
from compiler.tir import bfloat
from compiler.tir.builder import Index, between, divide, grid, let, loop, minimum, round_up
from compiler.tir.memory import Lanes, Pointer, cover, vector_width, vectors
from compiler.tir.vector import Vec, transpose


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
    ) -> None:
        self.worker, self.value, self.filter, self.form = worker, value, filter, form
        self.winograd = winograd
        self.swaps = is_transposed and not filter.depthwise
        self.channels = channels = Direction.of(filter, is_transposed)
        lanes = worker.lanes
        self.outputs = filter.panel  # of each panel, as they lie in the tile's result
        self.depth = Depth(-(-channels.inputs // (2 if form is Form.PAIRS else 1)), 1, self.outputs)
        rows = self.depth.extent
        if form is Form.TERMS:
            self.outputs = vector_width(channels.outputs, lanes)
            self.columns = [Lanes(output * lanes, lanes) for output in range(channels.outputs)]
            rows = -(-channels.inputs // lanes)
            self.depth = Depth(rows, lanes, channels.outputs * lanes)
        else:
            if self.swaps:
                rows = round_up(rows, min(filter.panel, lanes))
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

    def prepare(self, first: Index, count: Index, most: int) -> Pointer:
        """Make some panels ready, and give where panel 0 would be."""
        stored = self.worker.pointer(self.value)
        by_form = {Form.TERMS: self._gather, Form.PAIRS: self._pair}.get(self.form)
        repack = self._swap if self.swaps and self.form is not Form.TERMS else by_form
        if not (repack or self.winograd):
            return stored
        packed = self.worker.scratch("weights", most * self.size) - first * self.size
        for number in between(first, first + count, "panel"):
            out = (packed + number * self.size).shared()
            if repack:
                for tap in loop(self.filter.taps, "tap"):
                    repack(*self.group_and_panel(number), tap, (out + tap * self.tap_size).shared())
            if self.winograd:
                plain = out if repack else stored + number * self.filter.taps * self.tap_size
                self._transform(self.winograd, plain, out)
        return packed

    def _transform(self, winograd: Winograd, plain: Pointer, out: Pointer) -> None:
        for lanes in vectors(self.line_size, self.worker.lanes):
            taps = [(plain + tap * self.line_size).load(lanes) for tap in range(winograd.taps)]
            # The transposed product meets the taps in the opposite order.
            lines = spread(winograd.weight_matrix, taps[::-1] if self.swaps else taps)
            for number, line in enumerate(lines):
                (out + number * self.line_size).store(line, lanes)

    def _stored(self, group: Index, tap: Index, output: Index) -> Pointer:
        """That output's weight for input 0. Inputs are a panel's width apart."""
        filter = self.filter
        panel, column = divide(output, filter.panel)
        row = ((group * filter.panels + panel) * filter.taps + tap) * filter.inputs
        return (self.worker.pointer(self.value) + row * filter.panel + column).shared()

    def _input(self, input: Index) -> Index:
        """Its offset. Past the last input, that one is repeated, for results that nothing reads."""
        return let(minimum(input, self.filter.inputs - 1) * self.filter.panel)

    def _swap(self, group: Index, panel: Index, tap: Index, out: Pointer) -> None:
        """Transpose in registers, a block at a time."""
        lanes = Lanes(0, min(self.filter.panel, self.worker.lanes))
        width, last = (
            self.columns[0].width,
            round_up(self.filter.outputs, lanes.width) - lanes.width,
        )
        for column in loop(len(self.columns), "column"):
            inputs = [self._input(panel * self.outputs + column * width + i) for i in range(width)]
            for block in loop(self.rows // lanes.width, "block"):
                row = block * lanes.width
                if self.form is Form.PAIRS:
                    low = self._stored(group, tap, 2 * row)
                    high = self._stored(group, tap, minimum(2 * row + lanes.width, last))
                    halves = (((low + i).load(lanes), (high + i).load(lanes)) for i in inputs)
                    loaded = [bfloat.pair_neighbours(*pair).shared() for pair in halves]
                    for half in (low, high):
                        self._prefetch_after(half + inputs[0], width)
                else:
                    stored = self._stored(group, tap, row)
                    loaded = [(stored + input).load(lanes) for input in inputs]
                    self._prefetch_after(stored + inputs[0], width)
                corner = (out + row * self.outputs + column * width).shared()
                for lane, vector in enumerate(transpose(loaded)):
                    (corner + lane * self.outputs).store(vector, Lanes(0, width))

    def _prefetch_after(self, block: Pointer, inputs: int) -> None:
        """The next inputs' block. Stored panels lie too far apart for the hardware to follow."""
        if is_distant(self.worker, self.value):
            for input in range(inputs, 2 * inputs):
                (block + input * self.filter.panel).prefetch()

    def _pair(self, group: Index, panel: Index, tap: Index, out: Pointer) -> None:
        stored = self._stored(group, tap, panel * self.outputs)
        for row in loop(self.rows, "row"):
            first, second = (stored + self._input(2 * row + half) for half in range(2))
            for lanes in self.columns:
                pairs = bfloat.pair_lanes(first.load(lanes), second.load(lanes))
                (out + row * self.outputs).store(pairs, lanes)

    def _gather(self, group: Index, panel: Index, tap: Index, out: Pointer) -> None:
        """One number at a time: a filter with so few outputs is small."""
        lanes, terms = self.worker.lanes, self.channels.inputs
        for output, row, lane in grid([self.channels.outputs, self.rows, lanes]):
            term = let(row * lanes + lane, "term")
            ends = (minimum(term, terms - 1), output)
            own_input, own_output = reversed(ends) if self.swaps else ends
            weight = (self._stored(group, tap, own_output) + self._input(own_input)).load()
            place = out + row * self.depth.right + output * lanes + lane
            place.store((Vec.index(term) < terms).select(weight, 0))
