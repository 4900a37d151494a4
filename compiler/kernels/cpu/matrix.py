"""Small matrix products on scratch memory, for kernels that chain several."""

from __future__ import annotations

from typing import NamedTuple

from compiler.kernels.cpu.team import Worker
from compiler.kernels.cpu.tile import Depth, Rows, multiply
from compiler.kernels.tiling import panel_width, row_tile
from compiler.tir.builder import (
    Condition,
    Index,
    ceil_divide,
    equal,
    grid,
    let,
    loop,
    minimum,
    round_up,
)
from compiler.tir.memory import Lanes, Pointer, cover, vectors
from compiler.tir.vector import transpose


class Matrix(NamedTuple):
    start: Pointer
    row: Index  # strides
    column: Index = 1

    @property
    def transposed(self) -> Matrix:
        return Matrix(self.start, self.column, self.row)

    @property
    def has_adjacent_columns(self) -> bool:
        return equal(self.column, 1) is True

    def at(self, row: Index) -> Pointer:
        return self.start + row * self.row

    def below(self, row: Index) -> Matrix:
        return self._replace(start=self.at(row))

    def from_corner(self, row: Index, column: Index) -> Matrix:
        return self._replace(start=(self.at(row) + column * self.column).shared())


class Product:
    """Products of one shape. Results are written in whole tiles, so take them from `matrix`."""

    def __init__(
        self, worker: Worker, rows: int, terms: int, columns: int, step: int | None = None
    ) -> None:
        """`step` is how finely the number of columns varies from one product to the next."""
        self.worker, self.terms = worker, terms
        self.panel = panel_width(worker.target, min(step or columns, columns), depth=1)
        self.lanes = cover(self.panel, worker.lanes)
        (self.tile,) = row_tile(worker.target, len(self.lanes), (rows,), (min(rows, 12),))
        self.rows, self.columns = round_up(rows, self.tile), round_up(columns, self.panel)

    def matrix(self, name: str, rows: int | None = None) -> Matrix:
        return Matrix(self.worker.scratch(name, (rows or self.rows) * self.columns), self.columns)

    def __call__(
        self,
        left: Matrix,
        right: Matrix,
        out: Matrix,
        size: tuple[Index, Index, Index],
        accumulate: Condition = False,
    ) -> None:
        """`size` is the rows, the depth and the columns."""
        rows, depth, columns = size
        for panel in loop(ceil_divide(columns, self.panel), "panel"):
            multiply(
                left.start,
                right.start + panel * self.panel,
                out.start + panel * self.panel,
                [Rows(rows, self.tile, left.row, out.row)],
                [Depth(depth, left.column, right.row, self.terms)],
                self.lanes,
                accumulate=accumulate,
                whole_sum=self.terms,
            )


def copy_matrix(
    source: Matrix, out: Matrix, size: tuple[Index, Index], block: tuple[int, int]
) -> None:
    """Into adjacent columns. It may fill whole blocks, whose sides are widths of vectors."""
    rows, columns = size
    if source.has_adjacent_columns:
        copy_rows(source, out, rows, columns, block[1])
    else:
        copy_transposed(source.transposed, out, columns, rows, (block[1], block[0]))


def copy_rows(source: Matrix, out: Matrix, rows: Index, columns: Index, widest: int) -> None:
    for row in loop(rows, "row"):
        for lanes in vectors(columns, widest):
            out.at(row).store(source.at(row).load(lanes), lanes)


def copy_transposed(
    source: Matrix, out: Matrix, rows: Index, columns: Index, block: tuple[int, int]
) -> None:
    """Copy whole blocks of `block` rows and columns. Past the last row, that row is repeated."""
    height, width = block
    for down, along in grid([ceil_divide(rows, height), ceil_divide(columns, width)]):
        starts = (let(minimum(down * height + row, rows - 1)) for row in range(height))
        loaded = [source.at(row).load(Lanes(along * width, width)) for row in starts]
        for column, vector in enumerate(transpose(loaded)):
            out.at(along * width + column).store(vector, Lanes(down * height, height))
