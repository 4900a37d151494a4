"""The step in time from one row to the next, and the times that follow the last."""

from __future__ import annotations

from math import isclose
from typing import Literal, NamedTuple

import numpy as np

from runtime.data.slots import Array

# "numbers" are times that are no dates, such as years or a count. Dates are seconds since 1970.
Unit = Literal["numbers", "seconds", "weekdays", "months"]

HOUR, DAY = 3600, 86_400
_WEEK, _YEAR = 7 * DAY, 365.25 * DAY
_SECONDS = {"numbers": 1, "seconds": 1, "weekdays": DAY, "months": _YEAR / 12}
_SHORTEST_MONTH = 25 * DAY  # from one first working day to the next
_LEAST_WEEKDAYS = 11  # which pass over two weekends


class Step(NamedTuple):
    unit: Unit
    size: float

    @staticmethod
    def of(times: Array, are_dates: bool) -> Step:
        """The usual one between two or more different times, which are in order."""
        unit = _unit(times) if are_dates else "numbers"
        gaps = np.diff(Step(unit, 1).counted(times))
        usual = np.quantile(gaps, 0.5, method="lower")
        # Years with a fraction are rounded, and a logger's clock wavers.
        size = float(gaps[np.abs(gaps - usual) <= usual / 4].mean())
        is_whole = unit != "numbers" and usual >= 1 and usual == round(usual)
        return Step(unit, float(usual) if is_whole else size)

    def counted(self, times: Array) -> Array:
        """In steps, from any origin."""
        if self.unit == "months":
            times = _days(times).astype("datetime64[M]").astype(np.int64)
        elif self.unit == "weekdays":
            times = np.busday_count(np.datetime64("1970-01-01"), _days(times))
        return times / self.size

    def following(self, times: Array, count: int) -> Array:
        """The next so many, after the last of these."""
        ahead, days = self.size * np.arange(1, count + 1), _days(times * (self.unit != "numbers"))
        if self.unit == "weekdays":
            coming = np.busday_offset(days[-1], ahead.astype(int), roll="backward")
        elif self.unit == "months":
            months = days.astype("datetime64[M]")
            starts = months[-1] + ahead.astype(int)
            are_ends = np.mean((days + 1).astype("datetime64[M]") > months) > 0.5
            day = 31 if are_ends else np.bincount((days - months).astype(int)).argmax()
            coming = np.minimum(
                starts.astype("datetime64[D]") + day, starts + 1 - np.timedelta64(1, "D")
            )
        else:
            return np.asarray(times[-1] + ahead)
        return np.asarray(coming.astype(np.int64) * DAY + times[-1] % DAY)

    def is_like(self, other: Step) -> bool:
        return isclose(self._seconds, other._seconds, rel_tol=0.05)

    @property
    def season(self) -> int:
        """The steps in the shortest cycle that such series tend to have, or 1."""
        if self == ("weekdays", 1):
            return 5
        cycles = () if self.unit == "numbers" else (DAY, _WEEK, _YEAR)
        return next((round(one / self._seconds) for one in cycles if one >= 2 * self._seconds), 1)

    def __str__(self) -> str:
        count, name = self.size, self.unit[:-1]
        if self.unit == "numbers":
            return f"{count:.6g}"
        longer = {"months": {"year": 12}, "seconds": {"day": DAY, "hour": HOUR, "minute": 60}}
        for title, length in longer.get(self.unit, {}).items():
            if count % length == 0:
                count, name = count / length, title
                break
        return f"{count:.6g} {name}{'s' * (count != 1)}"

    @property
    def _seconds(self) -> float:
        return self.size * _SECONDS[self.unit]


def _unit(times: Array) -> Unit:
    days, gaps = _days(times), np.diff(times)
    if gaps.min() >= _SHORTEST_MONTH:
        months = days.astype("datetime64[M]")
        is_same_day = np.ptp((days - months).astype(int)) == 0
        are_ends = ((days + 1).astype("datetime64[M]") > months).all()
        if is_same_day or are_ends or (gaps % gaps.min()).any():
            return "months"
    is_daily = gaps.min() >= DAY / 2 and np.median(gaps) < 1.5 * DAY
    has_no_weekends = is_daily and len(times) >= _LEAST_WEEKDAYS and np.is_busday(days).all()
    return "weekdays" if has_no_weekends else "seconds"


def _days(seconds: Array) -> Array:
    return (seconds // DAY).astype(np.int64).astype("datetime64[D]")
