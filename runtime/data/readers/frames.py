"""Data frames, whose columns are found by name as a file's are."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from math import nan
from numbers import Integral
from typing import Any

import numpy as np

from runtime.data.classes import tidy
from runtime.data.dataset import Feeds
from runtime.data.given_frames import is_frame, texts
from runtime.data.readers import columns as naming
from runtime.data.readers import fields, text_columns
from runtime.data.readers.finder import Finder
from runtime.data.readers.heading import Heading, numbered
from runtime.data.readers.pieces import Piece, Table
from runtime.data.readers.records import Records
from runtime.data.readers.table import read_feeds
from runtime.data.reading import Reading
from runtime.data.request import Request, Samples
from runtime.data.series import forecasts, windows
from runtime.data.signature import Array
from runtime.data.tables import samples
from runtime.data.texts import TextTable
from runtime.errors import UserError

_DATE_ADVICE = "turn the column into dates first, as with pandas.to_datetime"


def with_targets(frame: Any, label: str, request: Request) -> tuple[Feeds, Feeds, Reading]:
    """The inputs and the targets. `label` is as `--label` takes it, or empty."""
    request = replace(request, options=replace(request.options, label=label or None))
    feeds, reading = _read(frame, request)
    return feeds, {slot.name: feeds.pop(slot.name) for slot in request.targets}, reading


def described(frame: Any, label: str | None, given: Feeds | None, request: Request) -> Samples:
    """For a spec that describes its columns. The targets are `given`, or as in `with_targets`."""
    heading = _heading(frame, request.known_columns, ())
    table = _Frame(frame, heading.names)
    table.heading = heading
    request = replace(request, options=replace(request.options, label=label or None))
    with advising_python():
        return samples.read(table, request, given)


def series(frame: Any, label: str | None, request: Request) -> Samples:
    """For a spec that forecasts. pandas may have the times in its index."""
    time = request.signature.data.time
    if len(time) == 1 and forecasts.has_times_in_index(frame, time[0]):
        frame = frame.to_timestamp() if hasattr(frame.index, "to_timestamp") else frame
        frame = frame.rename_axis(time[0]).reset_index()
    table = _Frame(frame, _heading(frame, request.known_columns, ()).names)
    request = replace(request, options=replace(request.options, label=label or None))
    with advising_python():
        return windows.read(table, request)


def with_lists(
    frame: Any, label: str | None, request: Request
) -> tuple[dict[str, Any], dict[str, Any], Reading] | None:
    """A frame whose cells are whole samples, read as JSON Lines is. Without `label`, its inputs."""
    heading, dtypes = _heading(frame, (), ()), frame.dtypes
    cells = _Frame(frame, heading.names)
    # Most frames are all numbers, and a look at each column would slow a small prediction.
    kinds = () if dtypes is None else (getattr(dtype, "kind", "O") for dtype in dtypes)
    nested = [i for i, kind in enumerate(kinds) if kind == "O" and cells.holds_lists(i)]
    if not fields.are_lists(heading.names, nested, request):
        return None
    columns = [list(frame[name]) for name in frame.columns]
    table = Records(heading, columns, range(len(columns[0])), "sample")
    request = replace(request, options=replace(request.options, label=label or None))
    if label is None:
        request = replace(request, purpose="predict")
    with advising_python():
        return fields.by_name(table, nested, request)


def inputs(frame: Any, y: Any, request: Request) -> tuple[Feeds, Reading]:
    """The frame may also hold the columns that are given as `y`, or named as targets."""
    signature, targets = request.signature, _target_names(y, request)
    has_spare = len(frame.columns) > sum(map(request.elements, signature.inputs))
    request = replace(request, signature=signature.without_loss())
    return _read(frame, request, targets if has_spare and not request.reading.columns else ())


def with_texts(frame: Any, label: str | None, request: Request) -> TextTable:
    """As `with_targets`, for a model that has a tokenizer."""
    return _read_texts(
        frame, replace(request, options=replace(request.options, label=label or None))
    )


def texts_alone(frame: Any, y: Any, request: Request) -> TextTable:
    """As `inputs`, for a model that has a tokenizer."""
    unused = _target_names(y, request)
    return _read_texts(frame, replace(request, signature=request.signature.without_loss()), unused)


def _read_texts(frame: Any, request: Request, unused: Sequence[Any] = ()) -> TextTable:
    heading = _heading(frame, request.reading.texts, unused)
    with advising_python():
        return text_columns.read(_Frame(frame, heading.names), heading, request)


def as_records(frame: Any) -> Records:
    """Of a frame or a dict of columns, with each cell as it is. pandas' missing ones are empty."""
    keys = list(frame.columns if is_frame(frame) else frame)
    heading = Heading([tidy(str(key)) for key in keys], len(keys))
    Finder(heading.names).refuse_repeats(range(len(keys)))
    columns = [_cells(frame[key]) for key in keys]
    if len(counts := sorted({len(cells) for cells in columns})) > 1:
        raise UserError(f"the columns have from {counts[0]} to {counts[-1]} cells")
    return Records(heading, columns, range(max(counts, default=0)), "sample")


def with_column(table: Records, column: Any) -> tuple[Records, str]:
    """The table with these cells under their own name, or else as `y`; and that name."""
    name = tidy(str(getattr(column, "name", None) or "y"))
    return as_records({**dict(zip(table.names, table.columns, strict=True)), name: column}), name


def _cells(column: Any) -> list[Any]:
    if isinstance(column, str) or not np.iterable(column):
        return [column]
    if hasattr(column, "isna"):
        return ["" if gone else cell for cell, gone in zip(column, column.isna(), strict=True)]
    return column.to_list() if hasattr(column, "to_list") else list(column)


def _target_names(y: Any, request: Request) -> list[Any]:
    names: list[Any] = [slot.name for slot in request.signature.targets]
    for one in y.values() if isinstance(y, Mapping) else [y]:
        names += list(one.columns) if is_frame(one) else [getattr(one, "name", None)]
    return names


def each_input(given: Mapping[str, Any], request: Request) -> tuple[dict[str, Any], Reading]:
    reading, arrays, first = request.reading, dict(given), 0
    frames = dict(reading.frames)
    for slot in request.signature.inputs:
        last = first + request.elements(slot)
        names, first = tuple(frames.get(slot.name) or reading.columns[first:last]), last
        if is_frame(given.get(slot.name)):
            signature = replace(request.signature.without_loss(), inputs=(slot,))
            own = replace(reading, header=names, columns=names)
            feeds, own = _read(given[slot.name], Request(signature, own, request.options, "eval"))
            arrays |= feeds
            if not reading.columns:
                frames[slot.name] = list(own.columns)
    return arrays, replace(reading, frames=frames)


def targets(frame: Any, request: Request) -> tuple[Feeds, Reading]:
    stored = [name for slot in request.targets for name in request.about(slot).stored.columns]
    with advising_python():
        columns = naming.choose_targets(_heading(frame, stored, ()), request)
    return read_feeds(_Frame(frame, columns.names), columns, request)


def _read(frame: Any, request: Request, unused: Sequence[Any] = ()) -> tuple[Feeds, Reading]:
    reading = request.reading
    if reading.frames and not reading.columns:
        names = [reading.frames.get(slot.name, ()) for slot in request.signature.inputs]
        joined = tuple(name for own in names for name in own) if all(names) else ()
        request = replace(request, reading=replace(reading, header=joined, columns=joined))
    with advising_python():
        columns = naming.choose(_heading(frame, request.reading.columns, unused), request)
        return read_feeds(_Frame(frame, columns.names), columns, request)


@contextmanager
def advising_python() -> Iterator[None]:
    """Columns are chosen as for a file, whose advice names the command's options."""
    try:
        yield
    except UserError as mistake:
        message = re.sub(r"--label (\w+)=(.+)", r'y={"\1": "\2"}', str(mistake))
        message = re.sub(r"as in --label ([^;]+);", r'as in y="\1";', message)
        message = message.replace("--label", "y").replace("--ignore", "the frame's `drop`")
        message = message.replace("--columns", "frame[[...]], or the spec's `columns`")
        message = message.replace("say which with --day-first or --no-day-first", _DATE_ADVICE)
        raise UserError(message) from None


def _heading(frame: Any, known: Sequence[str], unused: Sequence[Any]) -> Heading:
    keys = list(frame.columns)
    names = [tidy(str(key)) for key in keys]
    header: list[str] | None = names
    if all(isinstance(key, Integral) for key in keys) and not (known and {*known} <= {*names}):
        # pandas numbers the columns that have no names from 0.
        by_number = [numbered(int(key)) for key in keys]
        header = by_number if {*known} <= {*by_number} else None
    return Heading(header, len(keys), frozenset(i for i, k in enumerate(keys) if k in unused))


class _Frame(Table):
    def __init__(self, frame: Any, names: Sequence[str]) -> None:
        super().__init__(Heading(names, len(names)))
        self._frame = frame

    def pieces(self, numbers: Sequence[int], words: Sequence[int]) -> Iterator[Piece]:
        arrays = {index: np.asarray(self._column(index)) for index in numbers}
        plain = {i: _numbers(array) for i, array in arrays.items() if array.dtype.kind in "fiub"}
        yield Piece(
            {i: plain[i] if i in plain else np.full(len(arrays[i]), nan) for i in numbers},
            {
                i: np.broadcast_to(np.array("", object), len(plain[i]))
                if i in plain
                else self._words(i)
                for i in words
            },
        )

    def read(self, numbers: Sequence[int], words: Sequence[int]) -> dict[int, Array]:
        values = {index: _numbers(np.asarray(self._column(index))) for index in numbers}
        return values | {i: np.array(texts(self._column(i)), object) for i in words}

    def first(self, column: int) -> str:
        return "".join(texts(self._column(column).head(1)))

    def holds_lists(self, column: int) -> bool:
        cells = self._column(column).head(1)
        return any(np.iterable(cell) and not isinstance(cell, str | bytes) for cell in cells)

    def some(self, column: int) -> Sequence[object]:
        return texts(self._column(column))

    def row(self, sample: int) -> str:
        return f"sample {sample}"

    def cell(self, sample: int, column: int) -> str:
        return texts(self._column(column))[sample]

    def _words(self, column: int) -> Array:
        cells = _cells(self._column(column))
        return np.array(["" if cell is None else str(cell) for cell in cells], object)

    def _column(self, index: int) -> Any:
        return self._frame[self._frame.columns[index]]


def _numbers(cells: Array) -> Array:
    if cells.dtype.kind in "fiub":
        return cells.astype(np.float64, copy=False)
    numbers = np.full(len(cells), nan)
    for index, cell in enumerate(cells.tolist() if cells.dtype.kind in "OU" else ()):
        with suppress(TypeError, ValueError):
            numbers[index] = float(cell)
    return numbers
