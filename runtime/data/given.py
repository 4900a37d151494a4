"""What a Python caller gives: arrays, data frames, and class names in place of their numbers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from runtime.data import classes
from runtime.data.arrays import checked_arrays
from runtime.data.reading import Reading
from runtime.data.request import Request, Samples, listed
from runtime.data.signature import Array
from runtime.errors import UserError


class Given(NamedTuple):
    x: Any
    y: Any = None


def read_given(given: Given, request: Request) -> Samples:
    x, y, reading = as_arrays(given.x, given.y, request)
    dataset = checked_arrays(request.signature, request.signature.feeds(x, y))
    summary = "a data frame" if is_frame(given.x) else "arrays"
    return Samples(replace(dataset, summary=summary), reading)


def as_arrays(x: Any, y: Any, request: Request) -> tuple[Any, Any, Reading]:
    """What `Signature.check` takes, and the request's reading with the names that these add."""
    reading = request.reading
    if type(x) is np.ndarray and (y is None or _is_plain(y, reading)):
        return x, y, reading
    has_frames = isinstance(x, Mapping) and any(map(is_frame, x.values()))
    if has_frames or is_frame(x) or is_frame(y):
        from runtime.data.readers import frames

        if is_frame(x) and isinstance(y, str):
            return frames.with_target(x, y, request)
        if has_frames:
            x, reading = frames.each_input(x, request)
        elif is_frame(x):
            x, reading = frames.inputs(x, y, request)
        if is_frame(y):
            return x, *frames.target(y, replace(request, reading=reading))
    if isinstance(y, str):
        raise UserError(f"y names the column {y!r}, but x is not a data frame")
    if y is None:
        return x, None, reading
    y, reading = _target(y, replace(request, reading=reading))
    return x, y, reading


def is_frame(value: Any) -> bool:
    """As pandas and Polars make them. Neither is imported."""
    return hasattr(value, "columns") and hasattr(value, "dtypes")


def texts(column: Any) -> list[str]:
    """Each cell as a table would have it, where a missing one is empty."""
    cells = np.asarray(column, object).ravel()
    is_missing = np.asarray(column.isna()) if hasattr(column, "isna") else cells != cells
    pairs = zip(cells.tolist(), is_missing.tolist(), strict=True)
    return ["" if missing or cell is None else str(cell) for cell, missing in pairs]


def _is_plain(y: Any, reading: Reading) -> bool:
    return type(y) is np.ndarray and y.dtype.kind in "fiub" and not reading.classes


def _target(y: Any, request: Request) -> tuple[Any, Reading]:
    reading, target = request.reading, request.signature.require_target()
    is_column = hasattr(y, "name") and hasattr(y, "to_numpy")
    try:
        values = np.asarray(y)
    except (RuntimeError, TypeError, ValueError):
        return y, reading  # for the signature to read by DLPack, or to refuse
    name = y.name if is_column else None
    if request.takes_one_class and values.ndim and _are_names(values, is_column, request):
        y, names = classes.encode(texts(y), request, "sample {}".format)
        reading = replace(reading, classes=names)
    elif is_column and request.elements(target) == 1:
        y = values.reshape(len(values), *target.sized(request.signature.longest))
    if isinstance(name, str) and name and reading.columns and not reading.labels:
        header = tuple(dict.fromkeys((*reading.header, name)))
        reading = replace(reading, header=header, labels=(name,))
    return y, reading


def _are_names(labels: Array, is_column: bool, request: Request) -> bool:
    """Numbers are a class's index, unless they can only be its name."""
    reading = request.reading
    if labels.dtype.kind in "OUT":
        return True
    if labels.dtype.kind not in "fiub":
        return False
    if not reading.classes:
        is_integer = request.signature.require_target().is_integer
        return is_column and labels.dtype.kind != "b" and (is_integer or classes.are_two(labels))
    distinct = np.unique(labels).tolist()
    found = [classes.index_of(str(label), reading.classes) for label in distinct]
    if None in found or found == distinct:
        return False
    if is_column and not reading.is_of_first_release:
        return True
    if not set(distinct) <= set(range(request.signature.class_count)):
        return True
    if reading.is_of_first_release:
        return False
    raise UserError(
        f"the labels could be the names of the classes {listed(reading.classes)}, or their "
        "indices; give names as text: y.astype(str), or np.take(model.description.classes, y)"
    )
