"""Small matrix products on scratch memory, for kernels that chain several."""

from __future__ import annotations

from typing import NamedTuple

from compiler.tir.builder import (
    Index,
    ceil_divide,
    equal,
    grid,
    let,
    loop,
    minimum,
)
from compiler.tir.memory import Lanes, Pointer, vectors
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
    source: Matrix,
    out: Matrix,
    rows: Index,
    columns: Index,
    block: tuple[int, int],
    filled: int = 0,
) -> None:
    """Copy whole blocks of `block` rows and columns. The last row is repeated, up to `filled`."""
    height, width = block
    for down, along in grid([ceil_divide(filled or rows, height), ceil_divide(columns, width)]):
        starts = (let(minimum(down * height + row, rows - 1)) for row in range(height))
        loaded = [source.at(row).load(Lanes(along * width, width)) for row in starts]
        for column, vector in enumerate(transpose(loaded)):
            out.at(along * width + column).store(vector, Lanes(down * height, height))
