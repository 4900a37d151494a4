"""A forecast as a table: a row for each step ahead, after its time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from runtime.data.dataset import Forecast
from runtime.data.prediction_rows import as_text, formatted, joined
from runtime.data.slots import Array


def table_lines(forecast: Forecast, output: Array, separator: str) -> Iterator[bytes]:
    name, times = _times(forecast)
    rows = formatted(output.reshape(forecast.horizon, -1), separator)
    yield f"{joined([as_text(one) for one in (name, *forecast.columns)], separator)}\n".encode()
    yield from (f"{time}{separator}{row}\n".encode() for time, row in zip(times, rows, strict=True))


def json_lines(forecast: Forecast, output: Array) -> Iterator[bytes]:
    name, times = _times(forecast)
    for time, row in zip(times, output.reshape(forecast.horizon, -1), strict=True):
        own = {name: time, **dict(zip(forecast.columns, row, strict=True))}
        yield orjson.dumps(own, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)


def as_frame(forecast: Forecast, output: Array, given: Any) -> Any:
    """Of the library that `given` is from, with the times in the index if it has them there."""
    columns = dict(zip(forecast.columns, output.reshape(forecast.horizon, -1).T, strict=True))
    if (timeline := forecast.timeline) is None:
        return type(given)(columns)
    frame = type(given)({timeline.name: timeline.following(forecast.horizon), **columns})
    return frame.set_index(timeline.name) if has_times_in_index(given, timeline.name) else frame


def has_times_in_index(frame: Any, name: str) -> bool:
    index = getattr(frame, "index", None)
    if index is None or name.casefold() in (str(one).casefold() for one in frame.columns):
        return False
    return bool(index.name == name or index.dtype.kind == "M" or hasattr(index, "to_timestamp"))


def _times(forecast: Forecast) -> tuple[str, list[Any]]:
    if forecast.timeline:
        return forecast.timeline.name, forecast.timeline.written(forecast.horizon)
    return "steps ahead", np.arange(1, forecast.horizon + 1).tolist()
