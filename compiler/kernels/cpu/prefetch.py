"""Fetches weights that are too large for the caches while the multipliers are busy."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.kernels.cpu.matrix import Matrix
from compiler.kernels.cpu.team import LINE_BYTES, Worker
from compiler.kernels.tiling import FLOAT_BYTES
from compiler.optimise.graph import Value
from compiler.sizes import largest
from compiler.tir.builder import Index, loop, when
from compiler.tir.memory import Variable
from compiler.tir.vector import Vec

LINE_FLOATS = LINE_BYTES // FLOAT_BYTES


def is_distant(worker: Worker, value: Value) -> bool:
    """Whether it is too large for a core's caches, on a target that can prefetch."""
    return worker.lanes > 1 and value.type.bytes > worker.target.l2


def prefetch_row(worker: Worker, table: Value, row: Index) -> None:
    """For rows that indices choose, which the hardware cannot foresee."""
    columns = largest(table.type.columns)
    for line in loop(-(-columns // LINE_FLOATS), "line"):
        (worker.pointer(table) + row * columns + line * LINE_FLOATS).prefetch()


class RowPrefetch:
    """Each call fetches one more row of each matrix, until there are none left."""

    def __init__(self, matrices: Sequence[Matrix], rows: Index, columns: int) -> None:
        self.matrices, self.rows, self.columns = matrices, rows, columns
        self.row = Variable(Vec.index(0), "ahead")

    def __call__(self) -> None:
        for _ in when(self.row.current.expr < self.rows):
            for matrix in self.matrices:
                for column in range(0, self.columns, LINE_FLOATS):
                    (matrix.at(self.row.current.expr) + column).prefetch()
            self.row.add(1)


class Prefetch:
    """Called in each of about `steps` steps of a tile's sum, it creeps through the same run of
    floats in each tensor. Asking for many lines at once, between tiles, gains nothing.
    """

    def __init__(
        self, worker: Worker, values: Sequence[Value], start: Index, floats: int, steps: int
    ) -> None:
        self.advance = -(-floats // steps)
        keeps_up = self.advance <= LINE_FLOATS
        distant = [value for value in values if keeps_up and is_distant(worker, value)]
        self.tensors = [worker.pointer(value) for value in distant]
        self.place = Variable(Vec.index(start), "ahead") if distant else None

    def __call__(self) -> None:
        if self.place:
            for tensor in self.tensors:
                (tensor + self.place.current.expr).prefetch()
            self.place.add(self.advance)
