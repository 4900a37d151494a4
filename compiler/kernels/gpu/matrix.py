"""Matrices in device memory, as factors of a block's products."""

from __future__ import annotations

from typing import NamedTuple

from compiler.kernels.gpu.product import Factor
from compiler.kernels.gpu.run import Fetched, fetch_run
from compiler.kernels.gpu.tiling import Layout
from compiler.tir.builder import Index
from compiler.tir.memory import Pointer


class Matrix(NamedTuple):
    start: Pointer
    pitch: Index
    length: int  # of its runs
    is_transposed: bool = False

    @property
    def transposed(self) -> Matrix:
        return self._replace(is_transposed=not self.is_transposed)

    def at(self, row: Index, column: Index) -> Pointer:
        row, column = (column, row) if self.is_transposed else (row, column)
        return self.start + (row * self.pitch + column)

    def rows(self, first: Index, extent: Index) -> Factor:
        """As a factor whose terms are its columns."""

        def fetch(row: Index, column: Index, length: int) -> Fetched:
            return fetch_run(self.at(row, column), length)

        return Factor(fetch, first, extent, Layout(not self.is_transposed, self.length))
