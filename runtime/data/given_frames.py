"""Telling a table among what a Python caller gives: a data frame, or a dict by column."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from runtime.data.request import Request
from runtime.errors import UserError


def is_frame(value: Any) -> bool:
    """As pandas and Polars make them. Neither is imported."""
    return hasattr(value, "columns") and hasattr(value, "dtypes")


def row_as_frame(x: Any, request: Request) -> Any:
    """A pandas Series that goes by the model's columns is one row. All else is left as it is."""
    if not (hasattr(x, "to_frame") and hasattr(x, "index")) or is_frame(x):
        return x
    known = {name.casefold() for name in (*request.known_columns, *request.reading.texts)}
    is_row = any(isinstance(name, str) and name.casefold() in known for name in x.index)
    return x.to_frame().T.infer_objects() if is_row else x


def texts(column: Any) -> list[str]:
    """Each cell as a table would have it, where a missing one is empty."""
    cells = np.asarray(column, object).ravel()
    is_missing = np.asarray(column.isna()) if hasattr(column, "isna") else cells != cells
    pairs = zip(cells.tolist(), is_missing.tolist(), strict=True)
    return ["" if missing or cell is None else str(cell) for cell, missing in pairs]


def is_described(x: Any, request: Request) -> bool:
    """Whether this is a table, for a spec that describes one."""
    if not request.signature.data.layout:
        return False
    return is_frame(x) or (isinstance(x, Mapping) and holds_columns(x, request))


class _Column(list[Any]):
    def head(self, count: int) -> list[Any]:
        return self[:count]


class ByColumn:
    """A dict of one row's cells, or of whole columns, as a frame."""

    dtypes = None

    def __init__(self, given: Mapping[Any, Any]) -> None:
        self.columns = list(given)
        self._cells = {
            name: _Column(np.atleast_1d(np.asarray(own, object))) for name, own in given.items()
        }
        if len(counts := sorted({len(own) for own in self._cells.values()})) > 1:
            raise UserError(f"the dict's columns have from {counts[0]} to {counts[-1]} cells")

    def __getitem__(self, name: Any) -> _Column:
        return self._cells[name]


def holds_columns(x: Mapping[Any, Any], request: Request) -> bool:
    """Whether a dict goes by the stored columns, and not by the model's inputs."""
    if x.keys() == {slot.name for slot in request.signature.inputs}:
        return all(map(np.isscalar, x.values()))
    names = {str(name).casefold() for name in x}
    is_flat = all(np.isscalar(own) or np.ndim(own) < 2 for own in x.values())
    return is_flat and any(column.casefold() in names for column in request.known_columns)
