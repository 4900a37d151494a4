"""A table's columns as a series: a row for each step, oldest first, with no cell missing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from runtime.data.holdout import hashes_of
from runtime.data.options import Options
from runtime.data.readers.finder import Finder
from runtime.data.readers.heading import title
from runtime.data.readers.pieces import Table, side_by_side
from runtime.data.reading import Reading
from runtime.data.series.steps import Step
from runtime.data.series.times import TimeColumns, Timeline
from runtime.data.slots import Array
from runtime.data.tables.parsing import Parser
from runtime.errors import UserError


@dataclass(frozen=True)
class Series:
    names: Sequence[str]
    values: Array  # float64 [rows, columns]
    is_filled: Array  # likewise: whether a cell was missing, and has the value before it
    stamps: Array  # each row's time, or else its number
    timeline: Timeline | None
    reading: Reading  # the one given, with the step, the units and the order of dates
    notes: Sequence[str]

    def __len__(self) -> int:
        return len(self.values)

    @property
    def hashes(self) -> Array:
        """Of each row, whatever format it came in."""
        # Adding 0 turns -0 into 0.
        numbers = self.values.astype(np.float32, order="C") + 0
        return hashes_of(
            np.hstack([one.view(np.uint32) for one in (numbers, self.stamps[:, None])])
        )


def read_series(
    table: Table,
    names: Sequence[str],
    time: Sequence[str],
    missing: Sequence[str],
    reading: Reading,
    options: Options,
) -> Series:
    """`names`, `time` and `missing` are as a spec's `data` section has them."""
    finder, notes = Finder(table.names), list[str]()
    columns = finder.each(names, "which the spec reads")
    clock = TimeColumns(table, finder.each(time, "which has the spec's times")) if time else None
    order_of_dates = {"day": True, "month": False}.get(reading.date_order)
    known = replace(reading, table=replace(reading.table, day_first=order_of_dates))
    table.settle_decimal([*columns, *(clock.numeric if clock else ())])
    parser = Parser(table, missing, known, options)
    numbers, stamps = _parsed(table, columns, clock, parser)
    table.decimal = parser.decimal
    notes += parser.notes.values()
    amounts = dict(zip(columns, numbers.T, strict=True))
    reading = replace(reading, table=parser.with_units(reading.table, amounts))
    samples, timeline = np.arange(len(numbers)), None
    if clock:
        step = Step(*reading.time_step) if reading.time_step else None
        stamps = clock.settled(stamps, step, notes)
        samples = clock.in_order(stamps, numbers, notes)
        timeline, places = clock.timeline(stamps, samples, step)
        reading = replace(reading, time_step=tuple(timeline.step))
    else:
        # In a lone column, an empty cell is an empty row.
        places = samples + np.searchsorted(table.gaps, samples, "right") * (len(table.names) == 1)
    if parser.day_first is not None:
        reading = replace(reading, date_order="day" if parser.day_first else "month")

    numbers = numbers[samples]
    own = _span(np.isnan(numbers), [title(table.names, i) for i in columns], notes)
    timeline = timeline and replace(timeline, times=timeline.times[own])
    notes += _filling_notes(table, columns, np.isnan(numbers[own]), samples[own], places[own])
    values = np.full((places[-1] + 1, len(columns)), np.nan)
    values[places] = numbers
    is_filled = np.isnan(values)
    # Only earlier values fill a gap, so that no window sees what it is to forecast.
    for column in np.flatnonzero(is_filled.any(axis=0)):
        sources = np.where(is_filled[:, column], 0, np.arange(len(values)))
        values[:, column] = values[np.maximum.accumulate(sources), column]
    stamps = np.repeat(stamps[samples], np.diff(places, append=len(values)))
    kept = slice(places[own.start], places[own.stop - 1] + 1)
    return Series(names, values[kept], is_filled[kept], stamps[kept], timeline, reading, notes)


def _parsed(
    table: Table, columns: Sequence[int], clock: TimeColumns | None, parser: Parser
) -> tuple[Array, Array]:
    """The numbers, with NaN for a missing one, and each sample's time or number."""
    numeric, timing = (clock.numeric, clock.columns) if clock else ((), ())
    if clash := set(timing).intersection(columns):
        raise UserError(f"the spec has {table.names[min(clash)]!r} in both `time` and `series`")
    blocks, times = [], []
    for piece in table.pieces([*columns, *numeric], [*columns, *timing]):
        if count := len(piece.numbers[columns[0]]):
            blocks.append(side_by_side([parser.amounts(piece, column) for column in columns]))
            times += [clock.read(piece, parser)] if clock else []
            parser.first_sample += count
    if not blocks:
        raise UserError("the table has no rows")
    stamps = np.concatenate(times) if clock else np.arange(parser.first_sample, dtype=np.float64)
    return np.concatenate(blocks), stamps


def _span(is_missing: Array, titles: Sequence[str], notes: list[str]) -> slice:
    """From where every column has begun, to the last row that holds anything."""
    stop = len(is_missing) - int(np.argmin(is_missing[::-1].all(axis=1)))
    shares = is_missing[:stop].mean(axis=0)
    if shares.max() > 0.5:
        raise UserError(f"{titles[shares.argmax()]} is empty in {shares.max():.0%} of the rows")
    firsts = is_missing.argmin(axis=0)
    start = int(firsts.max())
    if start:
        notes.append(
            f"the oldest {start:,} rows are left out: {titles[firsts.argmax()]} has no value yet"
        )
    if stop < len(is_missing):
        notes.append(
            f"the newest {len(is_missing) - stop:,} rows are left out, since they are empty"
        )
    return slice(start, stop)


def _filling_notes(
    table: Table, columns: Sequence[int], is_missing: Array, samples: Array, places: Array
) -> list[str]:
    notes = []
    if count := np.count_nonzero(is_missing):
        row, column = np.unravel_index(is_missing.argmax(), is_missing.shape)
        first = table.place(samples[row], columns[int(column)])
        notes.append(f"empty cells take the value before them: {count:,}, first in {first}")
    if count := places[-1] + 1 - places[0] - len(places):
        first = table.row(samples[(np.diff(places) > 1).argmax()])
        notes.append(f"missing times take the values before them: {count:,}, first after {first}")
    return notes
