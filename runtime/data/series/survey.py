"""What a table in time order holds, for writing a spec that forecasts it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import isnan
from pathlib import Path
from typing import Literal

import numpy as np

from runtime.data.options import Options
from runtime.data.readers import blaming, require_readable, table_files
from runtime.data.readers.columns import TARGET_NAMES
from runtime.data.readers.finder import Finder
from runtime.data.readers.kinds import subject
from runtime.data.readers.pieces import Table
from runtime.data.reading import Reading
from runtime.data.series import months
from runtime.data.series.rows import Series, read_series
from runtime.data.series.times import AS_THEY_STAND, PARTS, QUARTER, TimeColumns
from runtime.data.slots import Array
from runtime.data.survey import to_classify
from runtime.data.tables import dates, values
from runtime.data.tables.kinds import Verdict, judge
from runtime.data.tables.parsing import Parser
from runtime.data.tables.survey import some_rows
from runtime.errors import UserError

Likeness = Literal["plain", "possible"] | None

_FOR_TIMES = ("t", "time", "timestamp", "timestep", "step", "period", "date", "week", *PARTS)
_JUDGED_ROWS = 2000
_FEW = 10  # different values, which may be classes
_MOST = 0.9  # of a column's cells
# 201901, 20190131, 2019.01 and 01.2019, also once they have lost a zero at either end.
_DATE_AS_NUMBER = re.compile(
    r"(19|20)\d\d((0[1-9]|1[0-2])([0-3]\d)?|\.(0[1-9]|1[0-2]?))|(0?[1-9]|1[0-2])\.(19|20)\d\d?"
)


@dataclass(frozen=True)
class SeriesSurvey:
    series: Series  # with the columns that are forecast first
    labels: Sequence[str]  # those, if they are not all
    time: Sequence[str]
    missing: Sequence[str]  # words that are read so
    reasons: Mapping[str, str]  # for each column that is left out


def survey_series(path: Path, options: Options) -> SeriesSurvey:
    """It reads the whole table as `train` will, and refuses what that would."""
    with _opened(path, options) as table:
        names, finder = table.names, Finder(table.names)
        labels = list(dict.fromkeys(finder.option("--label", options.label)))
        reasons = dict.fromkeys(finder.option("--ignore", options.ignore), "as asked")
        reasons |= dict.fromkeys(table.nested, "it holds lists")
        some, count = some_rows(
            table, [i for i in range(len(names)) if i in labels or i not in reasons]
        )
        verdicts = {i: judge(names[i], cells.tolist(), count) for i, cells in some.items()}
        time = _time_columns(table, {i: one for i, one in verdicts.items() if i not in labels})
        others = [i for i in some if i not in (*labels, *time)]
        reasons |= {i: why for i in others if (why := _left_out(table, i, verdicts[i], some[i]))}
        read = [*labels, *(i for i in others if i not in reasons)]
        for column in () if time else others:
            _refuse_unread_times(names[column], some[column])
        if not read:
            causes = "".join(f"\n  {names[i]!r}: {reasons[i]}" for i in sorted(reasons)[:12])
            raise UserError(f"there is no column of numbers to forecast{causes}")
        for column in () if time else (i for i in others if verdicts[i].kind == "categories"):
            _refuse_stacked(names[column], some[column])
        missing = sorted({word for i in read for word in verdicts[i].strays})
        own, timing, labelled = ([names[i] for i in one] for one in (read, time, labels))
        series = read_series(table, own, timing, missing, Reading(), options)
    left_out = {names[i]: reasons[i] for i in sorted(reasons) if i not in labels}
    return SeriesSurvey(series, labelled * (labels != read), timing, missing, left_out)


def likeness_to_series(path: Path, options: Options) -> Likeness:
    """Possible if it has dates at even steps and numbers to forecast; plain if nothing else."""
    with suppress(UserError, StopIteration), _opened(path, options) as table:
        finder = Finder(table.names)
        ignored = finder.option("--ignore", options.ignore)
        labels = finder.option("--label", options.label)
        columns = [i for i in range(len(table.names)) if i not in (*ignored, *table.nested)]
        if not any(_may_be_dated(table, i) for i in columns):
            return None
        head = next(table.pieces([], columns)).words
        some = {i: head[i][:_JUDGED_ROWS].tolist() for i in columns}
        verdicts = {i: judge(table.names[i], cells, len(cells)) for i, cells in some.items()}
        time = _time_columns(table, {i: one for i, one in verdicts.items() if i not in labels})
        others = [i for i in columns if i not in time and verdicts[i].kind]
        numbers = [i for i in others if verdicts[i].kind == "numbers"]
        if not (time and numbers and set(labels) <= set(numbers) and _may_be_dated(table, time[0])):
            return None
        if not _are_even(table, TimeColumns(table, time), options):
            return None
        if labels:
            return "plain" if set(others) == set(labels) else "possible"
        has_label = any(table.names[i].casefold() in TARGET_NAMES for i in others)
        has_label |= len(set(head[others[-1]].tolist())) <= _FEW
        return "possible" if numbers != others or (has_label and len(others) > 1) else "plain"
    return None


def _may_be_dated(table: Table, column: int) -> bool:
    first = table.first(column).strip()
    is_date = dates.is_date(first) or not isnan(months.short_month(first))
    return is_date or subject(table.names[column]) == "year"


def _are_even(table: Table, clock: TimeColumns, options: Options) -> bool:
    piece = next(table.pieces(clock.numeric, clock.columns))
    times = clock.read(piece, Parser(table, (), Reading(), options))
    gaps = np.diff(np.sort(clock.settled(times, None, [])))
    usual = np.median(gaps) if len(gaps) else 0
    return bool(usual and np.mean(np.abs(gaps - usual) <= 0.12 * usual) >= 0.7)


@contextmanager
def _opened(path: Path, options: Options) -> Iterator[Table]:
    with blaming(path):
        require_readable(path)
        if path.suffix.lower() not in table_files.SUFFIXES:
            raise UserError("a series is one .csv, .tsv, .data, .jsonl, .parquet or .xlsx file")
        with table_files.opened(path, to_classify(options)) as table:
            yield table


def _time_columns(table: Table, verdicts: Mapping[int, Verdict]) -> list[int]:
    """The first that holds dates, with any beside it for the hour; else those named for a time."""
    by_name = {table.names[i].casefold(): i for i in verdicts if values.is_amount(table.first(i))}
    firsts = {i: table.first(i).strip() for i in verdicts}
    dated = [i for i, verdict in verdicts.items() if verdict.kind == "dates"]
    if dated := dated or [i for i in verdicts if not isnan(months.short_month(firsts[i]))]:
        has_hour = ":" in table.first(dated[0])
        hours = [i for name, i in by_name.items() if name == "hour" or ":" in table.first(i)]
        return dated[:1] + hours[:1] * (not has_hour)
    in_words = [i for i in verdicts if not isnan(months.month_of(firsts[i]))]
    in_words.sort(key=lambda i: (table.names[i].casefold() != "month", len(firsts[i]) < 3))
    within = [*in_words, *(i for name, i in by_name.items() if name == QUARTER)]
    if "year" in by_name and within:
        by_name.setdefault("month", within[0])
    parts = PARTS[: next((at for at, part in enumerate(PARTS) if part not in by_name), len(PARTS))]
    named = [by_name[name] for name in _FOR_TIMES if name in by_name]
    # Under such a name, a table's only column is what was measured.
    return [by_name[part] for part in parts] or named[: len(verdicts) > 1]


def _left_out(table: Table, column: int, verdict: Verdict, cells: Array) -> str:
    """Why, if it is."""
    if column in table.heading.unused:
        return "it has no name"
    if verdict.kind != "numbers":
        return verdict.reason or f"it holds {verdict.kind}"
    missing = values.missing_words(verdict.strays)
    share = np.mean([cell.strip().casefold() in missing for cell in cells.tolist()])
    return "mostly empty" * bool(share > 0.5)


def _refuse_unread_times(name: str, cells: Array) -> None:
    """Without them, a table that is newest first would be forecast backwards."""
    different = list(dict.fromkeys(cell.strip() for cell in cells.tolist()))
    if len(different) < max(_MOST * len(cells), 2):
        return
    words = [cell for cell in different if not values.is_amount(cell)]
    if 2 * len(words) > len(different) or all(map(_DATE_AS_NUMBER.fullmatch, different)):
        example = next((cell for cell in words if not dates.is_date(cell)), different[0])
        raise UserError(
            f"{name!r} may hold the rows' times, but {example[:60]!r} cannot be read as one\n"
            f"help: write them as 2019-01-31, 2019-01 or 2019Q1; or, {AS_THEY_STAND}"
        )


def _refuse_stacked(name: str, cells: Array) -> None:
    runs = 1 + np.count_nonzero(cells[1:] != cells[:-1])
    if runs == len(set(cells.tolist())):
        raise UserError(
            f"the table seems to hold several series, one below another, told apart by {name!r}\n"
            "help: give each a column or a file of its own; if it is one series, give that column "
            "to --ignore"
        )
