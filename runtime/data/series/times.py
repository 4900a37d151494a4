"""A series' times: read from one column or several, and put in order at even steps."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from math import isnan

import numpy as np

from runtime.data.readers.pieces import Piece, Table
from runtime.data.request import listed
from runtime.data.series import months
from runtime.data.series.steps import DAY, HOUR, Step
from runtime.data.slots import Array
from runtime.data.tables import dates, values
from runtime.data.tables.parsing import Parser, distinct
from runtime.errors import UserError

PARTS = ("year", "month", "day", "hour", "minute", "second")
AS_THEY_STAND = "to take the rows as they stand, write the spec with that column under --ignore"
QUARTER = "quarter"
_CLOCK = (HOUR, 60, 1)
_WAVER = 0.3  # of a step
_MOST_COMPARED = 8  # columns, to say what tells two rows of one time apart


@dataclass(frozen=True)
class Timeline:
    name: str
    step: Step
    times: Array  # in order and all different; dates as a clock in `zone` shows them
    zone: tzinfo | None

    def following(self, count: int) -> list[datetime] | list[float]:
        times = self.step.following(self.times, count)
        if self.step.unit == "numbers":
            return [int(one) if one.is_integer() else round(one, 9) for one in times.tolist()]
        origin = datetime(1970, 1, 1, tzinfo=self.zone)
        try:
            return [origin + timedelta(seconds=one) for one in times.tolist()]
        except OverflowError:
            raise UserError("the forecast would reach past the year 9999") from None

    def written(self, count: int) -> list[str] | list[float]:
        """`following`, with dates as ISO 8601 has them."""
        times = self.following(count)
        moments = [one for one in times if isinstance(one, datetime)]
        if not moments:
            return [one for one in times if not isinstance(one, datetime)]
        are_days = not self.zone and all(one.time() == datetime.min.time() for one in moments)
        are_days &= not (self.times % DAY).any()
        return [str(one.date() if are_days else one) for one in moments]


class TimeColumns:
    """One of dates or numbers; a date's and its hour's; or those of `PARTS` in that order."""

    def __init__(self, table: Table, columns: Sequence[int]) -> None:
        self._table, self.columns = table, columns
        first = table.first(columns[0]).strip()
        self._has_dates = not values.is_amount(first) or (len(first) == 8 and dates.is_date(first))
        self._lacks_century = self._has_dates and not re.search(r"\d{4}", first)
        self._named: dict[int, Callable[[str], float]] = {}  # columns with the names of months
        if not isnan(months.short_month(first)):
            self._named[columns[0]] = months.short_month
        elif len(columns) > 1 and not self._has_dates:
            if table.names[columns[1]].casefold() == QUARTER:
                self._named[columns[1]] = lambda cell: months.month_of("Q" * cell.isdigit() + cell)
            elif not values.is_amount(table.first(columns[1]).strip()):
                self._named[columns[1]] = months.month_of
        self.numeric = [i for i in columns[self._has_dates :] if i not in self._named]
        self.name = table.names[columns[0]] if len(columns) == 1 else "time"
        if len(columns) > (1 + len(_CLOCK) if self._has_dates else len(PARTS)):
            raise UserError(f"`time` has more columns than the parts {listed(PARTS)}")

    def read(self, piece: Piece, parser: Parser) -> Array:
        """The times of all pieces then go through `settled`."""
        parts = [self._part(piece, column, parser) for column in self.columns]
        for column, part in zip(self.columns, parts, strict=True):
            if np.isnan(part).any():
                place = self._table.place(
                    parser.first_sample + int(np.isnan(part).argmax()), column
                )
                raise UserError(f"{place}: the time is missing; fill it in, or remove the row")
        if not self._has_dates and len(parts) > 1:
            year, month, day, *clock = parts if len(parts) > 2 else [*parts, np.array(1)]
            parts = [months.start_of(12 * (year - 1970) + month - 1) + (day - 1) * DAY, *clock]
        return np.asarray(parts[0] + sum(map(np.multiply, parts[1:], _CLOCK)))

    def settled(self, times: Array, known: Step | None, notes: list[str]) -> Array:
        """With a century for years of two digits."""
        if not self._lacks_century:
            return times
        advice = f"help: write the years with four digits; or, {AS_THEY_STAND}"
        if self._named and not known and months.could_be_days(times):
            raise UserError(
                f"{self._time(0)!r} in {self.name!r} could be a month with its year, or a day with "
                f"no year\n{advice}"
            )
        if (whole := months.run_on(times)) is None:
            raise UserError(f"the two-digit years in {self.name!r} fill a century\n{advice}")
        first, last = (np.datetime64(int(one), "s").item().year for one in np.sort(whole)[[0, -1]])
        notes.append(f"the two-digit years in {self.name!r} are read as {first} to {last}")
        return whole

    def in_order(self, times: Array, numbers: Array, notes: list[str]) -> Array:
        """The samples by their times, less any that only repeat another."""
        order = np.argsort(times, kind="stable")
        if (np.diff(order) < 0).any():
            kind = "newest first" if (np.diff(times) <= 0).all() else "out of order"
            notes.append(f"the rows are {kind}, and are read in the order of {self.name!r}")
        repeats = np.flatnonzero(np.diff(times[order]) == 0)
        before, after = numbers[order[repeats]], numbers[order[repeats + 1]]
        differ = ((before != after) & ~(np.isnan(before) & np.isnan(after))).any(axis=1)
        if differ.any():
            at = repeats[differ.argmax()]
            raise self._repeated(order[at], order[at + 1], 5 * len(repeats) > len(times))
        if len(repeats):
            first = self._table.row(order[repeats[0] + 1])
            notes.append(f"rows that repeat another are left out: {len(repeats):,}, as {first}")
        return np.delete(order, repeats + 1)

    def timeline(self, times: Array, order: Array, known: Step | None) -> tuple[Timeline, Array]:
        """With the place of each sample in `order`, in steps from the first."""
        # Finding a late row's cell means reading the file again.
        zone = self._zone(0) and self._zone(order[-1])
        times = _local(times[order], zone)
        are_dates = self._has_dates or len(self.columns) > 1
        found = Step.of(times, are_dates) if len(times) > 1 else known
        if found is None:
            raise UserError("the table has one row, which is no series")
        if known and are_dates == (known.unit == "numbers"):
            here, there = ("dates", "numbers") if are_dates else ("numbers", "dates")
            raise UserError(f"{self.name!r} holds {here}, and in training it held {there}")
        if known and not found.is_like(known):
            raise UserError(
                f"the rows are {found} apart, and the model was trained on rows {known} apart"
            )
        step = known or found
        gaps = np.diff(step.counted(times))
        steps = np.rint(gaps).astype(np.int64)
        if len(uneven := np.flatnonzero((steps < 1) | (np.abs(gaps - steps) > _WAVER))):
            raise self._uneven("is not a whole number of steps", order, uneven[0], step)
        if steps.sum() > 2 * len(steps):
            raise self._uneven(
                "is long", order, int(steps.argmax()), step, "; most times are missing"
            )
        return Timeline(self.name, step, times, zone), np.cumsum(np.insert(steps, 0, 0))

    def _part(self, piece: Piece, column: int, parser: Parser) -> Array:
        if column in self.numeric:
            return parser.amounts(piece, column)
        if column not in self._named:
            return parser.moments(piece, [column])[0]
        cells, codes = distinct(piece.words[column])
        part = np.array([self._named[column](cell) for cell in cells])
        for code in np.flatnonzero(np.isnan(part)):
            if cells[code].casefold() not in parser.missing:
                place = self._table.place(
                    parser.first_sample + int(np.argmax(codes == code)), column
                )
                like = self._table.first(column).strip()[:60]
                hint = f" in the form of {like!r}" * (like != cells[code][:60])
                raise UserError(f"{place}: {cells[code][:60]!r} is no month or quarter{hint}")
        return part.take(codes)

    def _zone(self, sample: int) -> tzinfo | None:
        with suppress(ValueError):
            offset = datetime.fromisoformat(self._time(sample)).utcoffset()
            return None if offset is None else timezone(offset) if offset else UTC
        return None

    def _time(self, sample: int) -> str:
        return " ".join(self._table.cell(sample, column).strip() for column in self.columns)

    def _uneven(self, fault: str, order: Array, at: int, step: Step, more: str = "") -> UserError:
        before, after = (f"{self._time(i)!r} in {self._table.row(i)}" for i in order[at : at + 2])
        return UserError(
            f"the times in {self.name!r} are not evenly spaced: most are {step} apart, but "
            f"{after} {fault} after {before}{more}\n"
            f"help: resample the table to even steps; or, {AS_THEY_STAND}"
        )

    def _repeated(self, first: int, second: int, is_usual: bool) -> UserError:
        table = self._table
        fact = (
            f"{table.row(first)} and {table.row(second)} both have the time {self._time(first)!r}"
        )
        if not is_usual:
            return UserError(
                f"{fact}, with other values\nhelp: keep one row for each time; if clocks went "
                "back there, write the times in UTC or with their offsets"
            )
        some = range(len(table.names))[:_MOST_COMPARED]
        others = [table.names[i] for i in some if table.cell(first, i) != table.cell(second, i)]
        return UserError(
            f"the table seems to hold several series, since many times are repeated: {fact}, and "
            f"differ in {listed(others)}\nhelp: give each series a column of its own, as a pivot "
            "table does, or a file of its own; if another column holds the rest of the time, "
            "join the two"
        )


def _local(times: Array, zone: tzinfo | None) -> Array:
    """In the last row's zone. Days keep their hour, whatever the clocks have done in between."""
    if zone is None:
        return times
    times = times + (zone.utcoffset(None) or timedelta()).total_seconds()
    from_last = times - times[-1]
    whole_days = np.rint(from_last / DAY) * DAY
    are_days = np.abs(from_last - whole_days).max() <= HOUR and np.diff(whole_days).all()
    return np.asarray(times[-1] + whole_days) if are_days else times
