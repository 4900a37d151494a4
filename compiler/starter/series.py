"""The spec for a series: one linear map from a column's past to its future, about its recent level.

Such maps are hard to beat at long horizons (Zeng et al., 2023), and few rows suffice to learn one.
The constants are empirical: `python -m benchmarks.forecast` measures them.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, sqrt
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from compiler.starter.network import Course, Written, write_network
from compiler.starter.request import Request
from compiler.starter.settings import choose_holdout
from compiler.starter.tables import wrapped
from runtime.data import Options
from runtime.data.request import listed
from runtime.data.slots import Array
from runtime.errors import UserError

if TYPE_CHECKING:
    from runtime.data.series.survey import Likeness, SeriesSurvey

_LEAST_ROWS = 12
_MOST_HORIZON, _MOST_SEASONS_AHEAD = 96, 4
_LEAST_SEASONS = 6  # in a table, for a horizon of a whole one
_ROWS_PER_STEP_AHEAD, _ROWS_PER_STEP_BACK = 12, 16
_LEAST_HORIZONS_BACK, _MOST_HORIZONS_BACK = 2, 5
_BATCH, _LEAST_UPDATES, _AMPLE_UPDATES = 32, 400, 1200
_MOST_LEAD_WEIGHTS = 1 << 22
_JUDGED_ROWS, _JUDGED_LAGS = 10_000, 48
_LEAST_CORRELATION, _CLEAR = 0.15, 4  # the latter in standard errors
_MOST_SEASONAL_CONTEXT = 2880  # two days of minutes


def is_series(request: Request) -> bool:
    return request.task == "forecast" or likeness(request) == "plain"


def likeness(request: Request) -> Likeness:
    """Of a table to a series, where the request leaves that open."""
    if request.task or request.columns:
        return None
    from runtime.data.series.survey import likeness_to_series

    assert request.data
    return likeness_to_series(request.data, _options(request))


def write_series(request: Request) -> Written:
    from runtime.data.series.survey import survey_series

    assert request.data
    if request.columns:
        raise UserError("--columns is for texts\nhelp: give the columns to forecast with --label")
    found = survey_series(request.data, _options(request))
    series, rows = found.series, len(found.series)
    if rows < _LEAST_ROWS:
        raise UserError(f"{request.data} has {rows} rows, and a forecast needs {_LEAST_ROWS}")
    context, horizon = _window(rows, series.timeline.step.season if series.timeline else 1)
    labels = found.labels or series.names
    holdout = choose_holdout(rows)
    others = _leading(
        series.values[: int(rows * (1 - holdout))], series.names, len(labels), context
    )
    others = others[: _MOST_LEAD_WEIGHTS // (context * horizon * len(labels))]
    batches = ceil((rows * (1 - holdout) - context - horizon + 1) / _BATCH)
    epochs = ceil(min(max(10 * batches, _LEAST_UPDATES), _AMPLE_UPDATES) / batches)
    course = Course(
        _BATCH, epochs, 5e-3 if context < 64 else 2e-3 if context < 256 else 1e-3, holdout, 1
    )
    reason = "the dates come at even steps; with --task regress, a column is learned from its row"
    choices = {
        "task": f"forecast: {'as asked' if request.task else reason}",
        "data": f"{rows:,} rows{_order(found)}",
        "forecast": f"{listed(labels)}: the next {horizon} rows, from the last {context}\n"
        "to forecast N rows, train with --set horizon=N",
        **({"also read": listed(others)} if others else {}),
        **_remarks(found, [one for one in series.names if one not in (*labels, *others)]),
        "network": "a linear map from each column's past to its future, about its recent level",
    }
    return write_network(
        "series",
        request,
        choices,
        course,
        "huber",
        found=found,
        columns=wrapped([*labels, *others]),
        labels=labels,
        others=others,
        context=context,
        horizon=horizon,
    )


def _options(request: Request) -> Options:
    return Options(label=request.label, ignore=request.ignore, **request.table)


def _window(rows: int, season: int) -> tuple[int, int]:
    """The context and the horizon. Each is whole seasons, if it can hold one."""

    def in_seasons(count: int) -> int:
        return count // season * season or count

    most = min(_MOST_HORIZON, _MOST_SEASONS_AHEAD * season) if season > 1 else _MOST_HORIZON
    least = season if rows >= _LEAST_SEASONS * season else 1
    horizon = in_seasons(min(max(rows // _ROWS_PER_STEP_AHEAD, least), most))
    context = min(rows // _ROWS_PER_STEP_BACK, _MOST_HORIZONS_BACK * horizon)
    # Only a context that holds the season can repeat it.
    seasons = next((count * season for count in (2, 1) if 4 * count * season <= rows), 0)
    return in_seasons(
        max(context, _LEAST_HORIZONS_BACK * horizon, min(seasons, _MOST_SEASONAL_CONTEXT))
    ), horizon


def _leading(values: Array, names: Sequence[str], labels: int, context: int) -> list[str]:
    """The columns after the labels whose surprises come before theirs, the clearest first.

    Any other would only be noise to overfit. Shared seasons and trends are no surprise.
    """
    if labels == len(names):
        return []
    surprises = np.array([_surprises(column, context) for column in values[-_JUDGED_ROWS:].T])
    count = surprises.shape[1]
    spectra = np.fft.rfft(surprises, 2 * count)
    strengths = {
        name: np.abs(np.fft.irfft(spectra[:labels] * own.conj())[:, 1 : context + 1]).max()
        for name, own in zip(names[labels:], spectra[labels:], strict=True)
    }
    least = max(_LEAST_CORRELATION, _CLEAR / sqrt(count))
    return sorted(
        (one for one in strengths if strengths[one] > least), key=lambda one: -strengths[one]
    )


def _surprises(column: Array, context: int) -> Array:
    """What a linear fit to the rows before each misses, as a vector of length 1."""
    windows = sliding_window_view(column - column.mean(), min(context, _JUDGED_LAGS) + 1)
    before, now = windows[:, :-1], windows[:, -1]
    errors = now - before @ np.linalg.lstsq(before, now)[0]
    return np.asarray(errors / (np.linalg.norm(errors) or 1))


def _order(found: SeriesSurvey) -> str:
    if timeline := found.series.timeline:
        return f", {timeline.step} apart by {listed(found.time)}"
    return " with no column of times, taken to be evenly spaced and oldest first"


def _remarks(found: SeriesSurvey, unread: Sequence[str]) -> dict[str, str]:
    reasons = {**found.reasons, **dict.fromkeys(unread, "its changes foretell none of the label's")}
    left_out = ", ".join(f"{name!r} ({reason})" for name, reason in list(reasons.items())[:12])
    notes = [
        *found.series.notes,
        *[f"{listed(found.missing)} is read as missing"] * bool(found.missing),
    ]
    return {
        title: text for title, text in (("left out", left_out), ("note", "; ".join(notes))) if text
    }
