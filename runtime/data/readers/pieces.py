"""A table of any format and size, which is read some rows at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from runtime.data.readers.heading import Heading, title
from runtime.data.signature import Array
from runtime.data.spool import Spool
from runtime.errors import UserError


class Piece(NamedTuple):
    """Some columns of some rows, by the column's index."""

    numbers: dict[int, Array]  # float64, with NaN for all that is not plainly a number
    words: dict[int, Array]  # strings; of a column that is in both, only those beside a NaN count


class Matrix(dict[int, Array]):
    """Columns by index, of which those of numbers lie side by side in one array."""

    def __init__(self, numbers: Sequence[int], rows: Array) -> None:
        super().__init__(zip(numbers, rows.T, strict=True))
        self._numbers, self._rows = list(numbers), rows

    def view(self, columns: Sequence[int]) -> Array | None:
        """[rows, columns], if they are the first ones."""
        are_first = self._numbers[: len(columns)] == list(columns)
        return self._rows[:, : len(columns)] if are_first else None


class Table(ABC):
    """It is a table's `Cells`."""

    gaps: Sequence[int] = ()  # the sample that follows each empty row, once all have been read
    nested: frozenset[int] = frozenset()  # the columns that hold lists or objects
    separator = ""
    decimal = ""
    part = ""  # which of the file's tables it is

    def __init__(self, heading: Heading) -> None:
        self.heading = heading
        self.names: Sequence[str] = heading.names  # or the training table's, by position

    @abstractmethod
    def pieces(self, numbers: Sequence[int], words: Sequence[int]) -> Iterator[Piece]: ...

    @abstractmethod
    def row(self, sample: int) -> str:
        """Where a sample is, in the user's terms."""

    @abstractmethod
    def cell(self, sample: int, column: int) -> str: ...

    def settle_decimal(self, numeric: Sequence[int]) -> None:  # noqa: B027
        """Find the decimal mark of these columns, if the format writes numbers as text."""

    def check_labels(self, labels: Sequence[str], known: Sequence[str]) -> None:  # noqa: B027
        """Refuse what a class column shows to be wrong with a layout that was guessed."""

    def read(self, numbers: Sequence[int], words: Sequence[int]) -> dict[int, Array]:
        rows, columns = Spool(np.float64, len(numbers)), {i: Words() for i in words}
        for piece in self.pieces(numbers, words):
            if numbers:
                rows.append(side_by_side([piece.numbers[i] for i in numbers]))
            for index, column in columns.items():
                column.append(piece.words[index])
        values = Matrix(numbers, rows.finish())
        values |= {index: column.finish() for index, column in columns.items()}
        return values

    def first(self, column: int) -> str:
        return self.cell(0, column)

    def place(self, sample: int, column: int) -> str:
        return f"{self.row(sample)}, {title(self.names, column)}"

    def mistake(self, sample: int, column: int, wanted: str) -> UserError:
        cell = self.cell(sample, column)
        problem = f"{cell[:60]!r} is not {wanted}" if cell else "the cell is empty"
        return UserError(f"{self.place(sample, column)}: {problem}")


class Words:
    """A whole column of strings, in which equal ones are one object."""

    def __init__(self) -> None:
        self._numbers, self._codes = numbering(), Spool(np.int32)

    def append(self, cells: Array) -> None:
        self._codes.append(codes_of(cells.tolist(), self._numbers))

    def finish(self) -> Array:
        return np.array(list(self._numbers), object).take(self._codes.finish())


def numbering() -> dict[str, int]:
    """It gives each new key the next number."""
    return defaultdict(count().__next__)


def codes_of(cells: Sequence[str], numbers: dict[str, int]) -> Array:
    return np.fromiter(map(numbers.__getitem__, cells), np.int32, len(cells))


def side_by_side(columns: Sequence[Array]) -> Array:
    """As rows. Writing whole columns with a stride would be several times slower."""
    rows = np.empty((len(columns[0]), len(columns)), columns[0].dtype)
    step = max((1 << 15) // len(columns), 256)
    for first in range(0, len(rows), step):
        rows[first : first + step] = np.array([one[first : first + step] for one in columns]).T
    return rows
