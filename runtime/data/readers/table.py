"""From a table's columns to a model's inputs and targets, whatever format the table is in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from math import prod
from typing import Protocol

import numpy as np

from runtime.data import classes
from runtime.data.dataset import Feeds
from runtime.data.lengths import takes_own_lengths
from runtime.data.ragged import Feed, Ragged, varying_axes
from runtime.data.readers.columns import Columns
from runtime.data.readers.heading import numbered, title
from runtime.data.readers.numbers import is_number
from runtime.data.readers.pieces import Matrix
from runtime.data.reading import Reading
from runtime.data.request import Request
from runtime.data.signature import Array, Slot
from runtime.data.spool import Spool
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

    def check_labels(self, labels: Sequence[str], known: Sequence[str]) -> None:
        """Refuse what a class column shows to be wrong with the layout, unless it is `known`."""


def read_feeds(cells: Cells, columns: Columns, request: Request) -> tuple[Feeds, Reading]:
    """The feeds that have columns, and the request's reading with the names that they add."""
    remaining = iter(columns.inputs)
    numeric = [
        (slot, list(islice(remaining, prod(slot.sized(columns.lengths)))))
        for slot in (request.signature.inputs if columns.inputs else ())
    ]
    targets = [(request.about(slot), columns.targets[slot.name]) for slot in request.targets]
    words = [own[0] for about, own in targets if _holds_classes(cells, own[0], about)]
    numbers = [column for _, own in targets if own[0] not in words for column in own]
    passed = [] if columns.passed_label is None else [columns.passed_label]
    values = cells.read([*columns.inputs, *numbers], [*words, *passed])
    for column in passed:
        _require_labels(values[column].tolist(), title(columns.names, column))
    feeds: Feeds = {
        slot.name: _input(slot, its_columns, values, cells, columns, request)
        for slot, its_columns in numeric
    }
    reading = _with_columns(columns, request)
    for about, own in targets:
        slot, column = about.target, own[0]
        could_name = about.takes_one_class and about.purpose == "train" and not about.stored.columns
        if column not in words and could_name and classes.are_two(values[column]):
            words.append(column)
            values |= cells.read([], [column])
        if column in words:
            labels = values[column].tolist()
            cells.check_labels(labels, about.stored.classes)
            place = partial(cells.place, column=column)
            feeds[slot.name], names = classes.encode(labels, about, place)
            reading = reading.with_names(slot.name, classes=names)
        else:
            feeds[slot.name] = _numbers(slot, own, values, cells, columns, request)
    return feeds, reading


def _with_columns(columns: Columns, request: Request) -> Reading:
    reading, may_rename = request.reading, request.options.label or request.signature.data.label

    def is_new(target: str) -> bool:
        stored = [name.casefold() for name in reading.names_of(target).columns]
        own = [columns.names[i].casefold() for i in columns.targets[target]]
        return not stored or bool(may_rename and request.purpose == "train" and stored != own)

    new = list(filter(is_new, columns.targets))
    if columns.inputs and (new or not reading.columns):
        inputs = reading.columns or tuple(columns.names[i] for i in columns.inputs)
        reading = replace(reading, header=tuple(columns.names), columns=inputs)
    for target in new:
        names = tuple(columns.names[i] for i in columns.targets[target])
        reading = reading.with_names(target, columns=names)
    return reading


def _holds_classes(cells: Cells, column: int, request: Request) -> bool:
    """Whether a target's column names classes. For `bce` it may hold probabilities instead."""
    if not request.takes_one_class:
        return False
    if request.target.is_integer or request.stored.classes:
        return True
    return not is_number(cells.first(column))


def _require_labels(cells: Sequence[str], column: str) -> None:
    if not classes.could_be_labels(cells):
        raise UserError(
            f"the model has no target, and the table has one column more than its inputs take. "
            f"That could be labels, but {column} does not hold any; name it with --ignore"
        )


def _input(
    slot: Slot,
    own: Sequence[int],
    values: dict[int, Array],
    cells: Cells,
    columns: Columns,
    request: Request,
) -> Feed:
    """Empty cells end a sample early where it can only be that: at whole positions of the lone
    feed that varies, with nothing after them."""
    signature = request.signature
    varying = [one for one in (*signature.inputs, *request.targets) if varying_axes(one.shape)]
    could_end = varying == [slot] and varying_axes(slot.shape) == [0] and len(signature.inputs) == 1
    if not (could_end and takes_own_lengths(slot, signature) and np.isnan(values[own[-1]]).any()):
        return _numbers(slot, own, values, cells, columns, request)
    gapped = [column for column in own if np.isnan(values[column]).any()]
    written, is_past = cells.read([], gapped), np.ones(len(values[own[0]]), bool)
    sizes = np.full(len(is_past), len(own))
    for column in takewhile(written.__contains__, reversed(own)):
        is_past &= np.array([not cell.strip() for cell in written[column].tolist()])
        sizes -= is_past
    length, *position = slot.sized(columns.lengths)
    lengths = np.maximum(-(-sizes // prod(position)), 1)
    is_real = np.arange(length) < lengths[:, None]
    real = {c: np.where(is_real[:, i // prod(position)], values[c], 0) for i, c in enumerate(own)}
    whole = _numbers(slot, own, real, cells, columns, request)
    return Ragged.of(whole[is_real], slot.shape, {"batch": len(whole), str(slot.shape[0]): lengths})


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
    dtype = np.int32 if slot.is_integer else exact
    ready = values.view(own) if isinstance(values, Matrix) else None
    copy = None if ready is not None and ready.dtype == dtype else Spool(dtype, len(own))
    greatest = np.resize(slot.greatest, len(own))
    step = max(_CACHED_NUMBERS // len(own), 256)
    for first in range(0, count, step):
        here = slice(first, first + step)
        block = np.array([values[c][here] for c in own]).T if ready is None else ready[here]
        right, wanted = _allowed(slot, block, greatest)
        if not right.all():
            sample, column = np.argwhere(~right)[0]
            if first + sample == 0 and np.isnan(block[0, column]):
                _refuse_names(slot, own[column], cells, columns, request)
            mistake = cells.mistake(
                first + int(sample), own[column], wanted.format(greatest[column])
            )
            is_other = np.isnan(block[sample, column]) and not slot.is_target
            raise _with_remedy(mistake, cells.first(own[column]), request) if is_other else mistake
        if copy:
            copy.append(block)
    rows = copy.finish() if copy else np.asarray(ready)
    return rows.reshape(count, *slot.sized(columns.lengths))


def _with_remedy(mistake: UserError, first_cell: str, request: Request) -> UserError:
    """For an input's cell that is no number, unless the error already says what to do."""
    if request.reading.columns or "; " in str(mistake):
        return mistake
    others = "; or name this column with --label, or leave it out with --ignore"
    return UserError(
        f"{mistake}\nhelp: this spec takes plain numbers. `tvmnet new --data` writes one that also "
        f"reads words, dates, amounts and missing cells{others * classes.is_word(first_cell)}"
    )


def _refuse_names(
    slot: Slot, column: int, cells: Cells, columns: Columns, request: Request
) -> None:
    """The column of a declared target is the right one, so it is the spec that does not fit."""
    cell, has_header = cells.first(column), columns.names[column] != numbered(column)
    if not (slot.is_target and slot.name != TARGET and has_header and classes.is_word(cell)):
        return
    if any(term.target == slot.name for term in request.signature.terms):
        if columns.names[column].casefold() != slot.name.casefold():
            return
        help = "names can feed one class a sample, for `cross_entropy`, `nll` or `bce`"
    else:
        loss = "cross_entropy" if slot.is_integer else "bce"
        help = (
            "only a loss for classes gives names their numbers; for a formula of each sample's "
            f'loss, write {loss}(prediction, {slot.name}, reduction="none")'
        )
    raise UserError(
        f"{cells.place(0, column)}: {cell[:60]!r} is a name, but the spec reads {slot.title} as "
        f"numbers\nhelp: {help}"
    )


def _allowed(slot: Slot, numbers: Array, greatest: Array) -> tuple[Array, str]:
    """Which numbers are, and what is wanted, with a gap for the column's greatest."""
    if slot.is_integer:
        low, _ = slot.bounds
        right = (numbers == np.floor(numbers)) & (numbers >= low) & (numbers <= greatest)
        right |= numbers == (np.nan if slot.ignored is None else slot.ignored)
        return right, f"a whole number from {low} to {{}}"
    if slot.is_bounded:
        loss = "bce" if slot.name == TARGET else "the loss"
        return (numbers >= 0) & (numbers <= 1), f"a probability from 0 to 1, as {loss} needs"
    return np.abs(numbers) <= np.finfo(np.float32).max, "a finite number"
