"""What the kernels of a wide head share: the rows that count, staged blocks, and their products.

The filters' inputs are staged end to end, so that the scores are one product.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate

from compiler.kernels.cpu.matrix import Matrix
from compiler.kernels.cpu.prefetch import LINE_FLOATS
from compiler.kernels.cpu.stored import StoredWeights
from compiler.kernels.cpu.team import Worker
from compiler.kernels.cpu.tile import Depth, Form, Rows, multiply
from compiler.kernels.tiling import FLOAT_BYTES, even_block, row_tile
from compiler.optimise.graph import Value
from compiler.primitives.head import Head
from compiler.tir import bfloat
from compiler.tir.builder import (
    Condition,
    Index,
    Interval,
    between,
    blocks,
    branch,
    ceil_divide,
    divide,
    equal,
    grid,
    let,
    loop,
    minimum,
    round_up,
    when,
)
from compiler.tir.memory import Lanes, Pointer, Variable, cover, vectors
from compiler.tir.vector import Vec

_TILE_VECTORS = 3  # which leave room for 4 or 8 rows, and those divide a panel
_MOST_TILE_ROWS = 12
_INPUTS_AT_ONCE = 8  # as many as the narrowest storage has in a word


class HeadBlocks:
    def __init__(self, worker: Worker, operands: Sequence[Value]) -> None:
        self.worker, self.lanes = worker, worker.lanes
        self.head: Head = worker.team.primitive.head
        self.operands = self.head.operands(operands)
        self.is_paired = worker.target.bfloat16
        *self.starts, self.inputs = accumulate((one.inputs for one in self.head.filters), initial=0)
        self.width = _TILE_VECTORS * self.lanes
        # A tile's columns stay in L1 for this many terms, beside the rows that stream past.
        self.terms_at_once = round_up(worker.target.l1 // 3 // (self.width * FLOAT_BYTES), 2)
        most = self.terms_at_once * (1 + self.is_paired)
        self.chunk = even_block(self.head.part, most, self.head.granule)
        self.weights = self.matrix("weights", self.inputs, self.chunk)
        self.most_rows = self.operands.labels.type.elements
        self.rows, self.labels = (
            worker.scratch(name, self.most_rows + self.lanes, "int32")
            for name in ("rows", "labels")
        )
        self.counted = self._list_rows()

    def _list_rows(self) -> Index:
        """Every thread lists them all, which costs less than waiting for another."""
        count = Variable(Vec.index(0), "counted")
        for row in loop(self.worker.count(self.operands.labels.shape), "row"):
            label = (self.worker.pointer(self.operands.labels) + row).load()
            for _ in when((label >= 0).expr):
                (self.rows + count.current.expr).store(Vec.index(row))
                (self.labels + count.current.expr).store(label)
                count.add(1)
        return let(count.current.expr, "counted")

    def row(self, value: Value, rank: Index, size: int) -> Pointer:
        """Where a row that counts starts, in a tensor that has `size` numbers for each."""
        return (self.worker.pointer(value) + (self.rows + rank).load().expr * size).shared()

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        """With room for whole tiles. Rows are an odd number of lines apart, to use all of L1."""
        line = LINE_FLOATS if self.lanes > 1 else 1
        pitch = (-(-(columns + 1) // line) | 1) * line
        return Matrix(self.worker.scratch(name, self.with_room(rows) * pitch), pitch)

    def with_room(self, rows: int) -> int:
        return round_up(rows, self.lanes) + _MOST_TILE_ROWS

    def chunks(self, part: Index, granules: Interval) -> Iterator[tuple[Index, Index]]:
        """Loop over some of a part, giving each chunk's first class and size, and stage that."""
        head = self.head
        first, last = (
            minimum(part * head.part + edge * head.granule, head.classes) for edge in granules
        )
        for start, count in blocks(first, last, self.chunk):
            self._stage_weights(start, count)
            yield start, count

    def _stage_weights(self, first: Index, count: Index) -> None:
        """As float32 [inputs, classes]."""
        each = zip(self.head.filters, self.operands.weights, self.starts, strict=True)
        for filter, value, start in each:
            stored = StoredWeights(self.worker, value, filter)
            step = min(filter.inputs & -filter.inputs, _INPUTS_AT_ONCE)
            for panel in loop(ceil_divide(count, filter.panel), "panel"):
                column = stored.column(0, first + panel * filter.panel)
                for input, _ in blocks(0, filter.inputs, step):
                    out = self.weights.from_corner(start + input, panel * filter.panel)
                    for lanes in cover(filter.panel, self.lanes):
                        for row, vector in enumerate(stored.load(column, 0, input, step, lanes)):
                            out.at(row).store(vector, lanes)

    def stage_inputs(self, out: Matrix, first: Index, count: Index) -> None:
        """Some of the rows that count, as [rows, inputs]."""
        for rank in between(first, first + count, "rank"):
            each = zip(self.head.filters, self.operands.inputs, self.starts, strict=True)
            for filter, value, start in each:
                source = self.row(value, rank, filter.inputs)
                for lanes in vectors(filter.inputs, self.lanes):
                    (out.at(rank - first) + start).store(source.load(lanes), lanes)

    def summed_down(self, matrix: Matrix, rows: Index, columns: Index) -> Matrix:
        """For a product that sums over its rows. In bfloat16, they are paired in place."""
        if self.is_paired:
            for _ in when(equal(divide(rows, 2)[1], 1)):
                matrix.at(rows).clear(columns, self.lanes)
            for pair, vector in grid([ceil_divide(rows, 2), ceil_divide(columns, self.lanes)]):
                lanes = Lanes(vector * self.lanes, self.lanes)
                halves = (matrix.at(2 * pair + half).load(lanes) for half in range(2))
                matrix.at(pair).store(bfloat.pair_lanes(*halves), lanes)
        return matrix

    def summed_along(
        self, matrix: Matrix, size: tuple[Index, Index], most: tuple[int, int]
    ) -> Matrix:
        """For a product that sums over its columns. In bfloat16, a copy has them in pairs."""
        if not self.is_paired:
            return matrix
        (rows, columns), width = size, self.lanes
        out = self.matrix("pairs", most[0], round_up(most[1], 2 * width) // 2)
        for row in loop(rows, "row"):
            for _ in when(equal(divide(columns, 2)[1], 1)):
                (matrix.at(row) + columns).store(0)
            for vector in loop(ceil_divide(columns, 2 * width), "vector"):
                halves = (
                    matrix.at(row).load(Lanes((2 * vector + n) * width, width)) for n in (0, 1)
                )
                out.at(row).store(bfloat.pair_neighbours(*halves), Lanes(vector * width, width))
        return out

    def multiply(
        self,
        left: Matrix,
        right: Matrix,
        out: Matrix,
        size: tuple[Index, Index, Index],
        most: tuple[int, int],
        accumulate: bool = False,
    ) -> None:
        """`size` is the rows, the terms and the columns. `most` is the rows, and the terms of all
        the products that add up in `out`.
        """
        rows, terms, columns = size
        terms = ceil_divide(terms, 1 + self.is_paired)
        run = (
            even_block(terms, self.terms_at_once)
            if isinstance(terms, int)
            else max(self.terms_at_once, self.chunk)
        )
        for first, count in blocks(0, terms, run):
            continues: Condition = accumulate or first > 0
            for column, lanes in self._strips(columns):
                limit = min(most[0], _MOST_TILE_ROWS)
                (tile,) = row_tile(self.worker.target, len(lanes), most[:1], (limit,))
                multiply(
                    left.from_corner(0, first).start,
                    right.from_corner(first, column).start,
                    out.start + column,
                    [Rows(rows, tile, left.row, out.row)],
                    [Depth(count, left.column, right.row, run)],
                    lanes,
                    accumulate=continues,
                    whole_sum=most[1],
                    form=Form.PAIRS if self.is_paired else Form.COLUMNS,
                )

    def _strips(self, columns: Index) -> Iterator[tuple[Index, list[Lanes]]]:
        """Loop over strips as wide as a tile, and branch to give the last a narrower one."""
        for first, count in blocks(0, ceil_divide(columns, self.lanes), _TILE_VECTORS):
            for vector_count in _each_value(count, _TILE_VECTORS):
                yield first * self.lanes, cover(vector_count * self.lanes, self.lanes)


def _each_value(count: Index, most: int) -> Iterator[int]:
    """Branch on a count from 1 to `most`."""
    for is_most in branch(most == 1 or equal(count, most)):
        yield from [most] if is_most else _each_value(count, most - 1)
