"""Small matrix products on scratch memory, for kernels that chain several.

In bfloat16 a word holds two terms of a sum, so an operand's form depends on the axis summed over.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from compiler.kernels.cpu.matrix import Matrix
from compiler.kernels.cpu.team import Worker
from compiler.kernels.cpu.tile import Depth, Form, Rows, multiply
from compiler.kernels.tiling import panel_width, row_tile, shares_cache_sets
from compiler.targets import Target
from compiler.tir import bfloat
from compiler.tir.builder import Condition, Index, ceil_divide, divide, let, loop, minimum, round_up
from compiler.tir.memory import Lanes, cover, strips
from compiler.tir.vector import Vec

_MOST_TILE_ROWS = 12


def form_for(target: Target, width: int) -> Form:
    return Form.PAIRS if target.takes_pairs(width) else Form.COLUMNS


class Product:
    """Products of one shape. They read and write whole tiles: `spare` more rows, and `columns`."""

    def __init__(self, worker: Worker, form: Form, rows: int, terms: int, columns: int) -> None:
        """`rows` is their usual number, and `terms` the most that add up in one result."""
        self.form, self.terms = form, terms
        least = bfloat.WIDTH if form is Form.PAIRS else 1
        self.panel = panel_width(worker.target, max(columns, least), depth=1)
        self.lanes = cover(self.panel, worker.lanes)
        (self.tile,) = row_tile(worker.target, len(self.lanes), (rows,), (_MOST_TILE_ROWS,))
        self.spare, self.columns = self.tile - 1, round_up(columns, self.panel)

    def __call__(
        self,
        left: Matrix,
        right: Matrix,
        out: Matrix,
        size: tuple[Index, Index],
        accumulate: Condition = False,
    ) -> None:
        """`size` is the rows and the terms."""
        rows, terms = size
        words = ceil_divide(terms, self.form.terms_in_word)
        for panel in loop(self.columns // self.panel, "panel"):
            multiply(
                left.start,
                right.start + panel * self.panel,
                out.start + panel * self.panel,
                [Rows(rows, self.tile, left.row, out.row)],
                [Depth(words, left.column, right.row, self.terms)],
                self.lanes,
                accumulate=accumulate,
                whole_sum=self.terms,
                form=self.form,
            )


class Factor:
    """A matrix that products sum over `along` its rows, `down` its columns, or both.

    In float32 those are one matrix. In bfloat16 each has its own pairs, of neighbours in a row and
    of two rows. `down` may lie in the memory that it is made from, since it is written no faster.
    """

    def __init__(self, form: Form, along: Matrix | None, down: Matrix | None) -> None:
        self.form, self.step = form, form.terms_in_word  # the rows that are stored together
        self._along, self._down = (along, down) if self.step > 1 else (down or along,) * 2

    def along(self, row: Index = 0) -> Matrix:
        assert self._along
        return self._along.below(row)

    def down(self, row: Index = 0) -> Matrix:
        assert self._down
        return self._down.below(divide(row, self.step)[0])

    def below(self, row: Index) -> Factor:
        return Factor(self.form, self._along and self.along(row), self._down and self.down(row))

    def steps(self, rows: Index) -> Iterator[list[Index]]:
        """Loop over the rows that are stored together. There may be one beyond the last."""
        for step in loop(ceil_divide(rows, self.step), "row"):
            yield [step * self.step + row for row in range(self.step)]

    def store(self, first: Index, strip: Sequence[Lanes], rows: Sequence[Sequence[Vec]]) -> None:
        """Some vectors of one step's rows, from an even one on. Their spare lanes must be zeros."""
        if self.step == 1:
            for lanes, vector in zip(strip, rows[0], strict=True):
                self.along(first).start.store(vector, Lanes(lanes.start, lanes.width))
            return
        for number, row in enumerate(rows if self._along else ()):
            padded = [*row, Vec.constant(0)]
            for low in range(0, len(row), 2):
                words = Lanes(divide(strip[low].start, 2)[0], bfloat.WIDTH)
                pairs = bfloat.pair_neighbours(*padded[low : low + 2])
                self.along(first + number).start.store(pairs, words)
        for lanes, *column in zip(strip, *rows, strict=True) if self._down else ():
            pairs = bfloat.pair_lanes(*column)
            self.down(first).start.store(pairs, Lanes(lanes.start, bfloat.WIDTH))

    def fill(
        self, size: tuple[Index, int], widest: int, element: Callable[[Index, Lanes], Vec]
    ) -> None:
        """An odd last row is paired with itself, so the other factor must have zeros there."""
        count, columns = size
        for rows in self.steps(count):
            sources = [rows[0], *(let(minimum(row, count - 1)) for row in rows[1:])]
            for strip in strips(columns, widest, 2):
                strip = [lanes.widened(widest) if self.step > 1 else lanes for lanes in strip]
                loaded = [[element(row, lanes).shared() for lanes in strip] for row in sources]
                self.store(rows[0], strip, loaded)


def scratch_matrix(worker: Worker, name: str, rows: int, columns: int) -> Matrix:
    pitch = columns + worker.lanes * shares_cache_sets(columns)
    return Matrix(worker.scratch(name, rows * pitch), pitch)
