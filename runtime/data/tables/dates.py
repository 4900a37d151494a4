"""Dates as tables write them, and the numbers that a model gets for one."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from math import isnan, nan

import numpy as np

from runtime.data.slots import Array

_DAY = 86_400  # seconds
_YEAR_LAST = re.compile(r"(\d\d?)([./-])(\d\d?)\2(\d\d|\d{4})(?!\d)", re.ASCII)
_TIME = re.compile(
    r"(?:[T\s,]+|\s+at\s+)(\d\d?):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?\s*([ap]m)?"
    r"\s*(?:z|utc|gmt|([+-])(\d\d):?(\d\d)?)?\Z",
    re.ASCII | re.IGNORECASE,
)
_DECORATION = re.compile(
    r"\A(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b|(?<=sep)t\b", re.IGNORECASE
)
_NAMED = [
    form.format(month)
    for form in ("%d {} %Y", "{} %d %Y", "%Y {} %d", "{} %Y", "%Y {}", "%d {} %y", "{} %d %y")
    for month in ("%b", "%B")
]
# Other four digits beside a small number are more likely a code.
_YEAR = r"(?P<year>(?:1[7-9]|2[01])\d\d)"
_PERIODS = [
    re.compile(form, re.ASCII | re.IGNORECASE)
    for form in (
        rf"{_YEAR}[ :/-]?(?P<unit>[hqmw])(?P<count>\d\d?)",
        rf"(?P<unit>[hqmw])(?P<count>\d\d?)[ /-]{_YEAR}",
        rf"(?P<count>\d)(?P<unit>[hq])[ /-]?{_YEAR}",
        rf"(?P<count>\d\d?)(?P<unit>)[/-]{_YEAR}",
    )
]
_MONTHS_IN = {"h": 6, "q": 3, "m": 1, "": 1}
_LONGEST = 50  # characters


def seconds_of(cell: str, day_first: bool) -> float:
    """Since 1970, or NaN for what is no date. A time with a zone is taken in UTC."""
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(cell)
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    if len(cell) > _LONGEST:
        return nan
    if (time := _TIME.search(cell)) is None:
        return _midnight(cell, day_first)
    hours, minutes, seconds, half, side, zone_hours, zone_minutes = time.groups("0")
    if int(hours) > (24 if half == "0" else 12):
        return nan
    hour = int(hours) if half == "0" else int(hours) % 12 + 12 * (half.lower() == "pm")
    zone = (60 * int(zone_hours) + int(zone_minutes)) * (-1 if side == "-" else 1)
    since_midnight = 60 * (60 * hour + int(minutes) - zone) + float(seconds)
    return _midnight(cell[: time.start()], day_first) + since_midnight


def is_date(cell: str) -> bool:
    return not (isnan(seconds_of(cell, True)) and isnan(seconds_of(cell, False)))


def is_either(cell: str) -> bool:
    """Whether its day and month could be taken for each other."""
    found = _YEAR_LAST.match(cell)
    return bool(found and int(found[1]) != int(found[3]))


def evident_order(cells: Iterable[str]) -> bool | None:
    """Whether the day comes first, if some date can be read no other way. Points say that too."""
    found = list(filter(None, map(_YEAR_LAST.match, cells)))
    days_first, months_first = (sum(int(one[i]) > 12 for one in found) for i in (1, 3))
    if days_first or months_first:
        return days_first >= months_first
    return any(one[2] == "." for one in found) or None


def parts_of(seconds: Array) -> list[Array]:
    """As `DATE_PARTS` names them. Days count from 1, and Monday is 0."""
    days = np.floor(seconds / _DAY)
    calendar = np.nan_to_num(days).astype(np.int64).astype("datetime64[D]")
    of_year, of_month = (
        days - calendar.astype(unit).astype("datetime64[D]").astype(np.int64) + 1
        for unit in ("datetime64[Y]", "datetime64[M]")
    )
    return [seconds / _DAY, of_year, of_month, (days + 3) % 7, seconds % _DAY / 3600]


@lru_cache(1 << 16)
def _midnight(day: str, day_first: bool) -> float:
    if period := next(filter(None, (form.fullmatch(day) for form in _PERIODS)), None):
        return _start(int(period["year"]), period["unit"].lower(), int(period["count"]))
    words = re.sub(r"[\s,./-]+", " ", _DECORATION.sub("", day)).strip()
    if _YEAR_LAST.fullmatch(day):
        forms = [f"{'%d %m' if day_first else '%m %d'} {year}" for year in ("%Y", "%y")]
    elif re.fullmatch(r"\d{4}([./-]\d\d?[./-]\d\d?|[/-]\d\d)", day):
        forms = ["%Y %m %d"] if words.count(" ") == 2 else ["%Y %m"]
    else:
        forms = _NAMED if re.fullmatch(r"(\d+ )?[A-Za-z]{3,9}( \d+){0,2}", words) else []
    for form in forms:
        with suppress(ValueError):
            return datetime.strptime(words, form).replace(tzinfo=UTC).timestamp()
    return nan


def _start(year: int, unit: str, count: int) -> float:
    """Of a year's half, quarter, month or ISO week."""
    try:
        if unit == "w":
            return datetime.fromisocalendar(year, count, 1).replace(tzinfo=UTC).timestamp()
        return datetime(year, 1 + _MONTHS_IN[unit] * (count - 1), 1, tzinfo=UTC).timestamp()
    except ValueError:
        return nan
