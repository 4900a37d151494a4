"""The gradients of a wide head's weights and bias, from scores that are computed again.

Threads share the classes. Each takes a chunk of them through all the rows that count, and then
runs the epilogue, which is usually the optimizer, on sums that are still in cache.
"""

from __future__ import annotations

from collections.abc import Sequence

from compiler.kernels.cpu.epilogue import SHORT_BLOCK_ROWS, Epilogue
from compiler.kernels.cpu.head_blocks import HeadBlocks
from compiler.kernels.cpu.team import Team, Worker
from compiler.kernels.point import Point
from compiler.primitives.contraction import Filter
from compiler.tir.builder import Index, blocks, ceil_divide, divide, let, loop
from compiler.tir.memory import Lanes, cover, vectors


def pool_scores_back(team: Team) -> None:
    with team.subroutine() as worker:
        _Gradients(worker).run()


class _Gradients(HeadBlocks):
    def __init__(self, worker: Worker) -> None:
        anchor, writes = worker.team.anchor, worker.kernel.writes
        self.adjoint, self.pooled, self.peaks, *operands = anchor.operands
        super().__init__(worker, operands)
        self.filter: Filter = worker.team.primitive.filter
        self.start = self.starts[worker.team.primitive.number]
        self.for_weights, self.for_bias = anchor.results
        self.wants_bias, self.wants_weights = self.for_bias in writes, writes != (self.for_bias,)
        self.block = min(self.most_rows, self.terms_at_once)
        self.by_row = self.matrix("by_row", self.block, self.inputs)
        self.slopes = self.matrix("slopes", self.block, self.chunk)
        self.sums = self.matrix("sums", self.filter.inputs, self.chunk)
        self.bias_sums = worker.scratch("bias_sums", self.chunk, "float64")
        self.epilogue = Epilogue(worker)

    def run(self) -> None:
        head = self.head
        for part in loop(head.parts, "part"):
            for first, count in self.chunks(part, self.worker.share(head.part // head.granule)):
                self.summed_down(self.weights, self.inputs, count)
                self.sums.start.clear(self.filter.inputs * self.sums.row, self.lanes)
                self.bias_sums.clear(self.chunk, self.lanes)
                for rank, rows in blocks(0, self.counted, self.block):
                    self._take_rows(rank, rows, part, first, count)
                self._finish(first, count)

    def _take_rows(self, rank: Index, rows: Index, part: Index, first: Index, count: Index) -> None:
        self.stage_inputs(self.by_row, rank, rows)
        size, most = (rows, self.inputs), (self.block, self.inputs)
        inputs = self.summed_along(self.by_row, size, most)
        self.multiply(inputs, self.weights, self.slopes, (*size, count), most)
        for row in loop(rows, "row"):
            self._through_pooling(let(rank + row), row, part, first, count)
        if self.wants_weights:
            own = self.filter.inputs
            left = self.summed_down(self.by_row.from_corner(0, self.start), rows, own).transposed
            right, most = self.summed_down(self.slopes, rows, count), (own, self.most_rows)
            self.multiply(left, right, self.sums, (own, rows, count), most, accumulate=True)

    def _through_pooling(
        self, rank: Index, row: Index, part: Index, first: Index, count: Index
    ) -> None:
        """Turn one row's scores into their adjoints."""
        groups, label = 1 + self.head.parts, (self.labels + rank).load()
        adjoint = self.row(self.adjoint, rank, groups)
        of_label, of_part = adjoint.load(), (adjoint + 1 + part).load()
        pooled, peak = (
            (self.row(one, rank, groups) + 1 + part).load() for one in (self.pooled, self.peaks)
        )
        for lanes in vectors(count, self.lanes):
            score = self.slopes.at(row).load(lanes)
            if bias := self.operands.bias:
                score += self.worker.pointer(bias).load(lanes + first)
            is_label = (lanes + first).columns.equals(label)
            slope = is_label.select(of_label, (score - peak - pooled).exp() * of_part).shared()
            self.slopes.at(row).store(slope, lanes)
            if self.wants_bias:
                self.bias_sums.add(slope, lanes)

    def _finish(self, first: Index, count: Index) -> None:
        worker, filter = self.worker, self.filter
        for lanes in vectors(count, self.lanes) if self.wants_bias else ():
            worker.pointer(self.for_bias).store(self.bias_sums.load(lanes), lanes + first)
        for panel in loop(ceil_divide(count, filter.panel), "panel") if self.wants_weights else ():
            for input, inputs in blocks(0, filter.inputs, SHORT_BLOCK_ROWS):
                self._finish_block(first, let(panel * filter.panel), input, inputs)

    def _finish_block(self, first: Index, column: Index, input: Index, inputs: Index) -> None:
        filter, sums = self.filter, self.sums.from_corner(input, column)
        first_row = let(divide(first + column, filter.panel)[0] * filter.inputs + input)

        def locate(place: Sequence[Index], lanes: Lanes) -> Point:
            total = sums.at(place[0]).load(lanes)
            if filter.outputs % filter.panel:  # what fills up a panel must stay zero
                total = ((lanes + first + column).columns < filter.outputs).select(total, 0)
            known = {self.for_weights: total.shared()}
            return Point(self.worker, filter.shape, let(first_row + place[0], "row"), lanes, known)

        self.epilogue.finish(cover(filter.panel, self.lanes), [inputs], locate)
