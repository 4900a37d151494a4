"""Batched products of two activations.

A thread takes a band of one matrix's rows and a chunk of their terms, which stay in cache while
panels of the right operand go by. The epilogue runs on each panel's sums after the last chunk.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import isqrt

from compiler.kernels.cpu.epilogue import Epilogue
from compiler.kernels.cpu.matrix import Matrix, copy_matrix
from compiler.kernels.cpu.team import Team, Worker
from compiler.kernels.cpu.tile import Depth, Form, Rows, block_sizes, multiply
from compiler.kernels.cpu.units import Units
from compiler.kernels.point import Point
from compiler.kernels.tiling import FLOAT_BYTES, even_block, panel_width, row_tile
from compiler.optimise.graph import Value
from compiler.primitives.matmul import BatchedProduct
from compiler.sizes import Shape, is_ragged, largest
from compiler.tir.builder import (
    Condition,
    Index,
    Interval,
    between,
    blocks,
    ceil_divide,
    equal,
    let,
    loop,
    maximum,
    minimum,
    round_up,
    when,
)
from compiler.tir.memory import Lanes, Pointer, cover, vector_width, vectors
from compiler.tir.summation import run_length

_MOST_TILE_ROWS = 8  # rows that are read in place may share a set of the cache, which has 8 ways


def batched_product(team: Team) -> None:
    with team.subroutine() as worker:
        _Product(worker).run()


class _Product:
    def __init__(self, worker: Worker) -> None:
        self.worker, team = worker, worker.team
        self.primitive: BatchedProduct = team.primitive
        self.left, self.right = team.anchor.operands
        self.sizes = sizes = self.primitive.sizes(self.left.shape, self.right.shape)
        self.most_rows, self.most_terms, self.most_columns = map(largest, sizes[1:])
        self._choose_tile()
        self._choose_blocks()
        self.epilogue = Epilogue(worker)
        # A ragged tile reads whole rows beyond the last.
        is_even = isinstance(sizes.rows, int) and sizes.rows % self.tile == 0
        row_stride = 1 if self.primitive.transposes_left else self.most_terms
        team.may_overread(max(0 if is_even else (self.tile - 1) * row_stride, self.panel))
        team.may_overread(worker.lanes)

    def _choose_tile(self) -> None:
        target, lanes = self.worker.target, self.worker.lanes
        # So few columns would leave most lanes idle, as in a matrix times a vector.
        is_narrow = self.most_columns <= lanes // 4 and self.most_terms >= lanes
        self.form = Form.TERMS if is_narrow else Form.COLUMNS
        self.panel = panel_width(target, self.most_columns, depth=1)
        vectors_in_row = self.most_columns if is_narrow else -(-self.panel // lanes)
        (self.tile,) = row_tile(target, vectors_in_row, (self.most_rows,), (_MOST_TILE_ROWS,))

    def _choose_blocks(self) -> None:
        """The left operand's block and the sums that wait for more terms each get a fifth of L2."""
        lanes, floats = self.worker.lanes, self.worker.target.l2 // 5 // FLOAT_BYTES
        most = max(isqrt(floats), run_length(self.most_terms))
        self.chunk = even_block(self.most_terms, most, lanes)
        self.band = even_block(self.most_rows, floats // max(self.chunk, self.panel), self.tile)
        panels = -(-self.most_columns // self.panel)
        is_one_chunk = self.most_terms <= self.chunk
        # With one chunk a panel is finished at once, so the next can reuse its memory.
        self.panel_stride = 0 if is_one_chunk else self.band * self.panel
        self.span = panels if is_one_chunk else even_block(panels, floats // self.panel_stride)
        size = self.band * self.panel + (self.span - 1) * self.panel_stride
        self.sums = self.worker.scratch("sums", size)

    def run(self) -> None:
        worker = self.worker
        tiles = Units(worker, self.sizes.batch, (self.sizes.rows,), self.tile)
        panels = ceil_divide(worker.longest(self.sizes.columns), self.panel)
        my_tiles, my_panels = worker.share_grid(tiles.count, panels)
        for sample, matrix, tile, tile_count, _ in tiles.runs(my_tiles, self.band // self.tile):
            self.sample, self.matrix = sample, matrix
            self.rows, self.terms, self.columns = (let(sample.size(s)) for s in self.sizes[1:])
            row = let(tile * self.tile, "row")
            rows = let(minimum(tile_count * self.tile, self.rows - row), "rows")
            last = my_panels.last
            if is_ragged(self.sizes.columns):
                last = maximum(
                    minimum(last, ceil_divide(self.columns, self.panel)), my_panels.first
                )
            for first, count in blocks(my_panels.first, last, self.span):
                self._run_block(row, rows, Interval(first, first + count))

    def _run_block(self, row: Index, rows: Index, panels: Interval) -> None:
        left = self._matrix(self.left, self.primitive.transposes_left)
        right = self._matrix(self.right, self.primitive.transposes_right)
        first_row = let(self._start(self.worker.kernel.domain[:-1]) + row, "first_row")
        for term, terms in blocks(0, self.terms, self.chunk):
            own_left = self._stage_left(left.from_corner(row, term), rows, terms)
            for panel in between(*panels, "panel"):
                own_right = self._stage_right(right.from_corner(term, 0), panel, terms)
                sums = (self.sums + (panel - panels.first) * self.panel_stride).shared()
                continues = self.most_terms > self.chunk and term > 0
                self._multiply(own_left, own_right, sums, rows, terms, continues)
                for _ in when(self.most_terms <= self.chunk or equal(term + terms, self.terms)):
                    self._finish(sums, first_row, rows, panel)

    def _start(self, shape: Shape) -> Index:
        """The elements before the current matrix, in a tensor whose first axes count matrices."""
        sample, axes = self.sample, len(self.sizes.batch)
        return sample.start(shape) + self.matrix * sample.count(shape[axes:]) if axes else 0

    def _matrix(self, value: Value, is_transposed: bool) -> Matrix:
        columns = let(self.sample.size(value.shape[-1]))
        stored = Matrix((self.worker.pointer(value) + self._start(value.shape)).shared(), columns)
        return stored.transposed if is_transposed else stored

    def _stage_left(self, left: Matrix, rows: Index, terms: Index) -> Matrix:
        if self.form is Form.TERMS:
            return self._in_whole_vectors("left", left, rows, self.band, terms)
        if left.has_adjacent_columns or self.most_rows <= self.band:
            return left
        # In place, each term would come from another page.
        by_term = self._stage("left", left.transposed, (terms, rows), (self.chunk, self.band))
        return by_term.transposed

    def _stage_right(self, right: Matrix, panel: Index, terms: Index) -> Matrix:
        if self.form is Form.TERMS:
            by_column = right.transposed
            return self._in_whole_vectors("right", by_column, self.columns, self.panel, terms)
        right = right.from_corner(0, panel * self.panel)
        repays_copy = self.most_columns > self.panel and self.most_rows > 2 * self.tile
        if right.has_adjacent_columns and not repays_copy:
            return right
        columns = minimum(self.panel, self.columns - panel * self.panel)
        return self._stage("right", right, (terms, columns), (self.chunk, self.panel))

    def _in_whole_vectors(
        self, name: str, source: Matrix, rows: Index, most_rows: int, terms: Index
    ) -> Matrix:
        """With each row's terms adjacent, and followed by zeros up to the end of a vector."""
        lanes = self.worker.lanes
        is_whole = isinstance(self.terms, int) and self.terms % lanes == 0
        if is_whole and source.has_adjacent_columns:
            return source
        staged = self._stage(name, source, (rows, terms), (most_rows, self.chunk + lanes))
        for row in loop(0 if is_whole else rows, "row"):
            staged.at(row).store(0, Lanes(terms, lanes))
        return staged

    def _stage(
        self, name: str, source: Matrix, size: tuple[Index, Index], most: tuple[int, int]
    ) -> Matrix:
        height, width = (vector_width(extent, self.worker.lanes) for extent in most)
        pitch = round_up(most[1], width)
        staged = Matrix(self.worker.scratch(name, round_up(most[0], height) * pitch), pitch)
        copy_matrix(source, staged, size, (height, width))
        return staged

    def _multiply(
        self,
        left: Matrix,
        right: Matrix,
        sums: Pointer,
        rows: Index,
        terms: Index,
        continues: Condition,
    ) -> None:
        lanes = self.worker.lanes
        if self.form is Form.TERMS:
            columns = [Lanes(column * right.row, lanes) for column in range(self.most_columns)]
            depth = Depth(ceil_divide(terms, lanes), lanes, lanes, self.chunk // lanes)
        else:
            columns = cover(self.panel, lanes)
            depth = Depth(terms, left.column, right.row, self.chunk)
        multiply(
            left.start,
            right.start,
            sums,
            [Rows(rows, self.tile, left.row, self.panel)],
            [depth],
            columns,
            accumulate=continues,
            whole_sum=self.most_terms,
            form=self.form,
        )

    def _finish(self, sums: Pointer, first_row: Index, rows: Index, panel: Index) -> None:
        worker, (result,) = self.worker, self.worker.team.anchor.results
        column = let(panel * self.panel, "column")

        def locate(place: Sequence[Index], lanes: Lanes) -> Point:
            total = (sums + place[0] * self.panel - column).load(Lanes(lanes.start, lanes.width))
            row = let(first_row + place[0], "row")
            sample = self.sample if self.sizes.batch else None
            return Point(worker, worker.kernel.domain, row, lanes, {result: total}, sample)

        for strip in self._strips(panel, column):
            self.epilogue.finish(strip, [rows], locate, self.band)

    def _strips(self, panel: Index, column: Index) -> Iterator[list[Lanes]]:
        widest = min(self.worker.lanes, self.panel)
        if isinstance(self.columns, int):
            for width in block_sizes(panel, self.panel, self.columns):
                yield cover(width, widest, column)
        else:
            for lanes in vectors(minimum(self.panel, self.columns - column), widest, column):
                yield [lanes]
