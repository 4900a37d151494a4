"""A piece's columns as numbers. Each different spelling is parsed once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import isnan, nan

import numpy as np

from runtime.data.options import Options
from runtime.data.readers import numbers as spelling
from runtime.data.readers.heading import title
from runtime.data.readers.pieces import Piece, Table, codes_of, numbering
from runtime.data.reading import Reading
from runtime.data.slots import Array
from runtime.data.tables import dates, percents, values
from runtime.data.tables.encoding import Encoding
from runtime.errors import UserError

_LARGEST = np.finfo(np.float32).max
_COMPARED_ROWS = 1000
_MEASURED_ROWS = 4096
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
        # By column: whether its numbers count in percent, and some of the first of them.
        self._firsts: dict[int, tuple[bool, Array]] = {}
        self._factors: dict[int, float] = {}  # for its cells that are written the other way
        self.decimal = options.decimal or table.decimal
        self.day_first = options.day_first
        self.first_sample = 0  # of the piece
        # For a survey: the columns in which a few words may yet turn up, and those that did.
        self.strays: dict[int, set[str]] = {}
        self.notes: dict[int, str] = {}  # by column

    def amounts(self, piece: Piece, column: int) -> Array:
        """NaN where one is missing."""
        numbers = piece.numbers[column].copy()
        are_percents = np.zeros(len(numbers), bool)
        if len(odd := np.flatnonzero(np.isnan(numbers))):
            written = piece.words[column][odd]
            numbers[odd], are_percents[odd] = self._written_amounts(written, column, odd)
        numbers[np.isin(numbers, self._missing_numbers)] = nan
        self._to_one_unit(numbers, are_percents, column)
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

    def with_units(self, known: Encoding, amounts: Mapping[int, Array]) -> Encoding:
        """Add the signs and usual sizes of those columns of amounts that had none."""
        signs, usual = dict(self.signs), dict(known.usual)
        for column, numbers in amounts.items():
            name, some = self._name_of(column), numbers[:: len(numbers) // _MEASURED_ROWS + 1]
            if signs.get(name) == "%" and not self._counts_percents(column):
                del signs[name]
            if name not in usual and (own := percents.Usual.of(some)):
                usual[name] = own
        return replace(known, signs=signs, usual=usual)

    def _name_of(self, column: int) -> str:
        """Under which its sign and its usual sizes are stored."""
        return self._table.names[column].casefold()

    def _counts_percents(self, column: int) -> bool:
        """Whether the column's 12% is 12 because it was first met with that sign."""
        name, trained = self._name_of(column), self._reading.table
        if name in trained.usual or column not in self._firsts:
            return trained.signs.get(name) == "%"
        return self._firsts[column][0]

    def _to_one_unit(self, numbers: Array, are_percents: Array, column: int) -> None:
        """In place, for cells that have a percent sign where the first had none, or the reverse."""
        usual = self._reading.table.usual.get(self._name_of(column))
        if not usual and column not in self._firsts:
            has_percents = len(percents.sizes_of(numbers[are_percents])) > 0
            if not len(sizes := percents.sizes_of(numbers[are_percents == has_percents])):
                return
            self._firsts[column] = has_percents, sizes[:: len(sizes) // _COMPARED_ROWS + 1].copy()
        others = (are_percents != self._counts_percents(column)) & (np.abs(numbers) > 0)
        if others.any():
            if column not in self._factors:
                self._factors[column] = self._factor(numbers, others, column, usual)
            numbers[others] *= self._factors[column]

    def _factor(
        self, numbers: Array, others: Array, column: int, trained: percents.Usual | None
    ) -> float:
        usual = trained or percents.Usual.of(self._firsts[column][1])
        assert usual
        first, is_bare = int(np.argmax(others)), self._counts_percents(column)
        own, usual_sign = ("", "%") if is_bare else ("%", "")
        factors = (1.0, 100.0 if is_bare else 0.01)
        factor = percents.evident_factor(np.abs(numbers[others]), usual, factors)
        written = f"{numbers[first]:g}{own}"
        meant = {one: f"{numbers[first] * one:g}{usual_sign}" for one in factors}
        known = (
            f"{'training had' if trained else 'its other cells have'} sizes from "
            f"{usual.low:.3g}{usual_sign} to {usual.high:.3g}{usual_sign}"
        )
        if factor is None:
            raise UserError(
                f"{self._table.place(self.first_sample + first, column)}: {written} could be "
                f"{' or '.join(meant.values())}, where {known}\nhelp: write the column's numbers "
                f"that way, {'with' if is_bare else 'without'} a percent sign"
            )
        self.notes[column] = (
            f"in {title(self._table.names, column)}, {written} is read as {meant[factor]} and so "
            f"on, since {known}"
        )
        return factor

    def _written_amounts(self, written: Array, column: int, samples: Array) -> tuple[Array, Array]:
        """As they are written, and which of them have a percent sign."""
        cells, codes = distinct(written)
        name, trained, with_percent = self._name_of(column), self._reading.table, set[str]()
        if not self.decimal:
            self.decimal = spelling.evident_mark([cells])
        decimal = self.decimal or self._reading.decimal * (not self._table.separator)

        def parse(cell: str) -> float:
            amount, sign = values.amount_of(cell, decimal)
            if isnan(amount):
                raise _CellError(_why_no_amount(cell, decimal))
            if sign and self.signs.setdefault(name, sign) != sign:
                where = " in training" * (name in trained.signs)
                raise _CellError(
                    f"{cell!r} is in {sign}, and the column's other amounts{where} are in "
                    f"{self.signs[name]}; write them all in one unit"
                )
            if sign == "%":
                with_percent.add(cell)
            elif sign and name in trained.usual and name not in trained.signs:
                self.notes[column] = (
                    f"{title(self._table.names, column)} had no sign in training, and is taken "
                    f"to have been in {sign}"
                )
            return amount

        amounts = self._each(parse, cells, codes, column, samples)
        return amounts, np.array([cell in with_percent for cell in cells], bool).take(codes)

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
