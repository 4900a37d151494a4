"""Times that only a whole column explains: months with no year, and years with no century."""

from __future__ import annotations

import re
from math import isnan, nan

import numpy as np

from runtime.data.series.steps import DAY
from runtime.data.slots import Array
from runtime.data.tables import dates

_SHORT = re.compile(r"([a-z]{3,9})\.?[ /-]'?(\d\d)", re.ASCII | re.IGNORECASE)
_PART_OF_YEAR = re.compile(r"[a-z]{3,9}\.?|[qh]\d|m\d\d?", re.ASCII | re.IGNORECASE)
_LATEST_YEAR = 2049  # that two digits stand for, as in spreadsheets
_EVEN = 0.9  # of the gaps


def month_of(cell: str) -> float:
    """1 for `January`, `Jan`, `M01` or `Q1`, and NaN for what names no part of a year."""
    seconds = dates.seconds_of(f"1970 {cell}", False) if _PART_OF_YEAR.fullmatch(cell) else nan
    return nan if isnan(seconds) else float(_months(np.array(seconds)) + 1)


def short_month(cell: str) -> float:
    """The seconds since 1970 for such as `Jan-19`, in this century; else NaN."""
    found = _SHORT.fullmatch(cell)
    return dates.seconds_of(f"{found[1]} 20{found[2]}", False) if found else nan


def could_be_days(seconds: Array) -> bool:
    """Whether those of `short_month` lie no more evenly as months than as days of one year."""
    months = np.unique(_months(seconds))
    month, day = months % 12, (months // 12 + 1970) % 100
    in_leap_year = month + 12 * (2000 - 1970)
    days = start_of(in_leap_year) + (day - 1) * DAY
    if (_months(days) != in_leap_year).any():
        return False
    return _evenness(months) < _EVEN or _evenness(months) <= _evenness(days)


def run_on(seconds: Array) -> Array | None:
    """Dates whose century is unknown, in the shortest run of years. None if there is no telling."""
    months = _months(seconds)
    years = months // 12 + 1970
    known = np.unique(years % 100)
    if len(known) == 100:
        return None
    last = known[np.diff(known, append=known[0] + 100).argmax()]
    last = _LATEST_YEAR - (_LATEST_YEAR - last) % 100
    moved = months + 12 * (last - (last - years) % 100 - years)
    return np.asarray(seconds + start_of(moved) - start_of(months))


def start_of(months: Array) -> Array:
    """In seconds, for months that are also counted from 1970."""
    return months.astype(np.int64).astype("datetime64[M]").astype("datetime64[s]").astype(np.int64)


def _months(seconds: Array) -> Array:
    return seconds.astype(np.int64).astype("datetime64[s]").astype("datetime64[M]").astype(np.int64)


def _evenness(times: Array) -> float:
    """The share of the gaps that are the commonest."""
    _, counts = np.unique(np.diff(np.sort(times)), return_counts=True)
    return float(counts.max() / counts.sum()) if len(counts) else 0
