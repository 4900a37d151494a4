"""From a table's columns to a model's inputs and target, whatever format the table is in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from math import prod
from typing import Protocol

import numpy as np

from runtime.data import classes
from runtime.data.dataset import Feeds
from runtime.data.readers.columns import Columns
from runtime.data.readers.numbers import is_number
from runtime.data.reading import Reading
from runtime.data.request import Request
from runtime.data.signature import Array, Slot
from runtime.errors import UserError
from runtime.executors.base import TARGET

_CACHED_NUMBERS = 1 << 15


class Cells(Protocol):
    """A table's samples. Columns go by their index."""

    def read(self, numbers: Sequence[int], words: Sequence[int]) -> dict[int, Array]:
        """Some columns as float64, with NaN for all that is not a number, and some as strings."""

    def first(self, column: int) -> str:
        """The first sample's cell."""

    def place(self, sample: int, column: int) -> str:
        """Where a cell is, in the user's terms."""

    def mistake(self, sample: int, column: int, wanted: str) -> UserError:
        """The error for a cell that is not the `wanted` kind of number."""

    def check_labels(self, labels: Sequence[str]) -> None:
        """Refuse what the class column shows to be wrong with the table's layout."""


def read_feeds(cells: Cells, columns: Columns, request: Request) -> tuple[Feeds, Reading]:
    """The feeds that have columns, and the request's reading with the names that they add."""
    remaining = iter(columns.inputs)
    numeric = [
        (slot, list(islice(remaining, prod(slot.sized(columns.lengths)))))
        for slot in (request.signature.inputs if columns.inputs else ())
    ]
    target = request.target if columns.labels else None
    is_named = bool(target) and _holds_classes(cells, columns.labels, request)
    numbers, words = ([], columns.labels) if is_named else (columns.labels, [])
    values = cells.read([*columns.inputs, *numbers], words)
    feeds = {
        slot.name: _numbers(slot, its_columns, values, cells, columns, request)
        for slot, its_columns in numeric
    }
    reading = _with_names(columns, request.reading)
    if not target:
        return feeds, reading

    column = columns.labels[0]
    could_name = request.takes_one_class and request.purpose == "train"
    if not is_named and could_name and not request.reading.labels:
        is_named = classes.are_two(values[column])
        values |= cells.read([], [column]) if is_named else {}
    if not is_named:
        feeds[TARGET] = _numbers(target, columns.labels, values, cells, columns, request)
        return feeds, reading
    labels = values[column].tolist()
    cells.check_labels(labels)
    feeds[TARGET], names = classes.encode(labels, request, lambda i: cells.place(i, column))
    return feeds, replace(reading, classes=names)


def _with_names(columns: Columns, reading: Reading) -> Reading:
    inputs = tuple(columns.names[i] for i in columns.inputs)
    labels = tuple(columns.names[i] for i in columns.labels)
    if inputs and not (reading.columns and (reading.labels or not labels)):
        reading = replace(reading, header=tuple(columns.names))
    return replace(reading, columns=reading.columns or inputs, labels=reading.labels or labels)


def _holds_classes(cells: Cells, labels: Sequence[int], request: Request) -> bool:
    """Whether the label column names classes. For `bce` it may hold probabilities instead."""
    if not request.takes_one_class:
        return False
    if request.signature.require_target().is_integer or request.reading.classes:
        return True
    return not is_number(cells.first(labels[0]))


def _numbers(
    slot: Slot,
    own: Sequence[int],
    values: dict[int, Array],
    cells: Cells,
    columns: Columns,
    request: Request,
) -> Array:
    exact = np.float64 if request.reading.may_scale(slot) else np.float32
    count = len(values[own[0]])
    array = np.empty((count, len(own)), np.int32 if slot.is_integer else exact)
    # Writing whole columns with a stride would be several times slower.
    step = max(_CACHED_NUMBERS // len(own), 256)
    for first in range(0, count, step):
        block = np.array([values[column][first : first + step] for column in own]).T
        right, wanted = _allowed(slot, block)
        if not right.all():
            sample, column = np.argwhere(~right)[0]
            raise cells.mistake(first + int(sample), own[column], wanted)
        array[first : first + step] = block
    return array.reshape(count, *slot.sized(columns.lengths))


def _allowed(slot: Slot, numbers: Array) -> tuple[Array, str]:
    if slot.is_integer:
        low, high = slot.bounds
        right = (numbers == np.floor(numbers)) & (numbers >= low) & (numbers < high)
        right |= numbers == (np.nan if slot.ignored is None else slot.ignored)
        return right, f"a whole number from {low} to {high - 1}"
    if slot.is_probability:
        return (numbers >= 0) & (numbers <= 1), "a probability from 0 to 1, as bce needs"
    return np.abs(numbers) <= np.finfo(np.float32).max, "a finite number"
