"""A piece's columns as numbers. Each different spelling is parsed once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import isnan, nan

import numpy as np

from runtime.data.options import Options
from runtime.data.readers import numbers as spelling
from runtime.data.readers.heading import title
from runtime.data.readers.pieces import Piece, Table, codes_of, numbering
from runtime.data.reading import Reading
from runtime.data.slots import Array
from runtime.data.tables import dates, values
from runtime.errors import UserError

_LARGEST = np.finfo(np.float32).max
_IF_MISSING = (
    "\nhelp: if it stands for a missing value, list it under `missing` in the spec's `data`"
)


class _CellError(Exception):
    """Its text says what is wrong with the cell that is being parsed."""


class Parser:
    """It keeps what the cells have shown so far: their signs, decimal mark and order of dates."""

    def __init__(
        self, table: Table, more_missing: Sequence[str], reading: Reading, options: Options
    ) -> None:
        self._table, self._reading = table, reading
        self.missing = values.missing_words(more_missing)
        self._missing_numbers = []
        for word in more_missing:
            with suppress(ValueError):
                self._missing_numbers.append(float(word))
        self.signs = dict(reading.table.signs)
        self.decimal = options.decimal or table.decimal
        self.day_first = options.day_first
        self.first_sample = 0  # of the piece
        # For a survey: the columns in which a few words may yet turn up, and those that did.
        self.strays: dict[int, set[str]] = {}
        self.notes: dict[int, str] = {}  # by column

    def amounts(self, piece: Piece, column: int) -> Array:
        """NaN where one is missing."""
        numbers = piece.numbers[column].copy()
        if len(odd := np.flatnonzero(np.isnan(numbers))):
            numbers[odd] = self._written_amounts(piece.words[column][odd], column, odd)
        numbers[np.isin(numbers, self._missing_numbers)] = nan
        if len(vast := np.flatnonzero(np.abs(numbers) > _LARGEST)):
            mistake = self._table.mistake(self.first_sample + vast[0], column, "a finite number")
            raise UserError(f"{mistake}{_IF_MISSING}")
        return numbers

    def flags(self, piece: Piece, column: int) -> Array:
        """A third word is as a new category is: nothing is known about it."""

        def parse(cell: str) -> float:
            truth = values.TRUTHS.get(values.category_of(cell), nan)
            if isnan(truth):
                self.notes[column] = (
                    f"{cell[:60]!r} in {title(self._table.names, column)} is neither true nor "
                    "false, and is read as missing"
                )
            return truth

        return self._each(parse, *distinct(piece.words[column]), column)

    def moments(self, piece: Piece, columns: Sequence[int]) -> list[Array]:
        """Seconds since 1970. One column may show the order of day and month for the others."""
        found = {column: distinct(piece.words[column]) for column in columns}
        if self.day_first is None:
            self.day_first = dates.evident_order(c for cells, _ in found.values() for c in cells)
        day_first = self._reading.table.day_first if self.day_first is None else self.day_first

        def parse(cell: str) -> float:
            if isnan(seconds := dates.seconds_of(cell, bool(day_first))):
                order = f" with the {'day' if day_first else 'month'} first" * dates.is_date(cell)
                raise _CellError(f"{cell[:60]!r} is not a date{order or _IF_MISSING}")
            if day_first is None and dates.is_either(cell):
                raise _CellError(
                    f"{cell!r} could have its day or its month first; "
                    "say which with --day-first or --no-day-first"
                )
            return seconds

        return [self._each(parse, *found[column], column) for column in columns]

    def _written_amounts(self, written: Array, column: int, samples: Array) -> Array:
        cells, codes = distinct(written)
        name = self._table.names[column]
        if not self.decimal:
            self.decimal = spelling.evident_mark([cells])
        decimal = self.decimal or self._reading.decimal * (not self._table.separator)

        def parse(cell: str) -> float:
            amount, sign = values.amount_of(cell, decimal)
            if isnan(amount):
                raise _CellError(_why_no_amount(cell, decimal))
            if sign and self.signs.setdefault(name, sign) != sign:
                where = " in training" * (name in self._reading.table.signs)
                raise _CellError(
                    f"{cell!r} is in {sign}, and the column's other amounts{where} are in "
                    f"{self.signs[name]}; write them all in one unit"
                )
            return amount

        return self._each(parse, cells, codes, column, samples)

    def _takes_for_missing(self, cell: str, column: int) -> bool:
        if column not in self.strays or any(map(str.isdecimal, cell)):
            return False
        self.strays[column].add(cell)
        return len(self.strays[column]) <= values.MOST_STRAYS

    def _each(
        self,
        parse: Callable[[str], float],
        cells: Sequence[str],
        codes: Array,
        column: int,
        samples: Array | None = None,
    ) -> Array:
        """For each of `codes`, which are those of the piece's `samples`, or of all."""
        parsed = np.full(len(cells), nan)
        for code, cell in enumerate(cells):
            try:
                if cell.casefold() not in self.missing:
                    parsed[code] = parse(cell)
            except _CellError as error:
                if self._takes_for_missing(cell, column):
                    continue
                first = int(np.argmax(codes == code))
                sample = self.first_sample + (first if samples is None else int(samples[first]))
                raise UserError(f"{self._table.place(sample, column)}: {error}") from None
        return parsed.take(codes)


def distinct(cells: Array) -> tuple[list[str], Array]:
    """The different cells, without blanks around them, and which of those each cell is."""
    numbers = numbering()
    codes = codes_of(cells.tolist(), numbers)
    return [cell.strip() for cell in numbers], codes


def _why_no_amount(cell: str, decimal: str) -> str:
    number, _ = spelling.unsigned(cell)
    if not decimal and spelling.is_either(number):
        return spelling.in_doubt(number)
    if spelling.is_one_number(number):
        return (
            f"{cell!r} has another decimal mark than {decimal or '.'!r}; give the table's with "
            "--decimal, and write all numbers so"
        )
    return f"{cell[:60]!r} is not a number{_IF_MISSING}"
