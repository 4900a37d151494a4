"""A table whose cells are in memory as Python's own values, as those of texts and of JSON are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from runtime.data.readers import numbers as spelling
from runtime.data.readers.heading import Heading, title
from runtime.data.signature import Array
from runtime.errors import SampleError, UserError


@dataclass(frozen=True)
class Records:
    """It is a table's `Cells`. A cell that is missing is None."""

    heading: Heading
    columns: Sequence[Sequence[Any]]
    numbers: Sequence[int]  # of each sample's row or line
    unit: str = "row"
    gaps: Sequence[int] = ()  # the sample that follows each empty row
    separator: str = ""
    decimal: str | None = None  # as the user gave it

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def names(self) -> list[str]:
        return self.heading.names

    def read(self, numbers: Sequence[int], words: Sequence[int]) -> dict[int, Array]:
        written = [[c.strip() for c in self.columns[i] if isinstance(c, str)] for i in numbers]
        mark = self.decimal or spelling.evident_mark(written)
        if not mark:
            spelling.refuse_doubtful_points(written, self.separator)
        values = {i: np.array([_number(cell, mark) for cell in self.columns[i]]) for i in numbers}
        return values | {i: np.array(self.words(i), object) for i in words}

    def first(self, column: int) -> str:
        return self.cell(0, column)

    def cell(self, sample: int, column: int) -> str:
        return _word(self.columns[column][sample]).strip()

    def some(self, column: int) -> Sequence[object]:
        return self.columns[column]

    @contextmanager
    def naming_rows(self) -> Iterator[None]:
        """Errors then say where in the file a sample is."""
        try:
            yield
        except SampleError as error:
            raise UserError(error.told(self.row)) from error

    def row(self, sample: int) -> str:
        return f"{self.unit} {self.numbers[sample]}"

    def place(self, sample: int, column: int) -> str:
        return f"{self.row(sample)}, {title(self.names, column)}"

    def mistake(self, sample: int, column: int, wanted: str) -> UserError:
        cell = self.cell(sample, column)
        problem = f"{cell[:60]!r} is not {wanted}" if cell else "the cell is empty"
        if spelling.is_either(cell) and "," in cell and not self.decimal:
            problem = spelling.in_doubt(cell)
        return UserError(f"{self.place(sample, column)}: {problem}")

    def check_labels(self, labels: Sequence[str], known: Sequence[str]) -> None:
        """The header was settled with all cells in view."""

    def is_nested(self, column: int) -> bool:
        return any(isinstance(cell, list | dict) for cell in self.columns[column])

    def words(self, column: int) -> list[str]:
        for sample, cell in enumerate(self.columns[column]):
            if isinstance(cell, list | dict):
                raise self.mistake(sample, column, "one text or number")
        return list(map(_word, self.columns[column]))


def _word(cell: Any) -> str:
    return "" if cell is None else str(cell)


def _number(cell: Any, decimal: str) -> float:
    if isinstance(cell, str):
        return spelling.value_of(cell.strip(), decimal)
    return float(cell) if isinstance(cell, int | float) else np.nan
