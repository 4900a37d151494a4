"""JSON Lines: an object for each sample, whose fields are a table's columns.

A .json file may also hold them in one list.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from math import inf
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from runtime.data.classes import tidy
from runtime.data.options import Options
from runtime.data.readers.heading import Heading
from runtime.data.readers.pieces import Piece, Table
from runtime.data.readers.records import Records
from runtime.data.readers.text_files import open_text
from runtime.errors import UserError

SUFFIXES = (".jsonl", ".ndjson", ".json")
_MOST_FIELDS = 1_000
_PIECE = 1 << 20  # cells
_WANTED = 'JSON Lines has one object on each line, such as {"text": "Hello", "label": 1}'


class JsonTable(Table):
    """Its first piece names the columns."""

    def __init__(self, path: Path, options: Options) -> None:
        self._path, self._options = path, options
        self._first = first = next(_pieces(path, options, _PIECE))
        super().__init__(first.heading)
        self.nested = frozenset(filter(first.is_nested, range(first.heading.width)))

    def pieces(self, numbers: Sequence[int], words: Sequence[int]) -> Iterator[Piece]:
        for own in self._records():
            yield Piece(own.read(numbers, []), {i: np.array(own.words(i), object) for i in words})

    def row(self, sample: int) -> str:
        own, sample = self._find(sample)
        return own.row(sample)

    def cell(self, sample: int, column: int) -> str:
        own, sample = self._find(sample)
        return own.cell(sample, column)

    def mistake(self, sample: int, column: int, wanted: str) -> UserError:
        own, sample = self._find(sample)
        return own.mistake(sample, column, wanted)

    def _records(self) -> Iterator[Records]:
        is_whole = len(self._first) * self.heading.width < _PIECE
        return iter([self._first]) if is_whole else _pieces(self._path, self._options, _PIECE)

    def _find(self, sample: int) -> tuple[Records, int]:
        for own in chain([self._first], islice(self._records(), 1, None)):
            if sample < len(own):
                break
            sample -= len(own)
        return own, sample


def records(path: Path, options: Options) -> Records:
    return next(_pieces(path, options, inf))


def _pieces(path: Path, options: Options, cells: float) -> Iterator[Records]:
    """Each of about so many cells. A later one has the earlier ones' columns first."""
    columns: dict[str, list[Any]] = {}
    numbers: list[int] = []
    with open_text(path, options.encoding) as file:
        is_list = path.suffix.lower() == ".json" and _starts_a_list(file)
        unit = "item" if is_list else "line"

        def piece() -> Records:
            heading = Heading(list(map(tidy, columns)), len(columns))
            return Records(heading, list(columns.values()), numbers, unit, decimal=options.decimal)

        for number, fields in _items(file) if is_list else _lines(file):
            if not isinstance(fields, dict):
                raise UserError(f"{unit} {number} is not an object; {_WANTED}")
            for name in fields:
                if name not in columns:
                    columns[name] = [None] * len(numbers)
            if len(columns) > _MOST_FIELDS:
                raise UserError(
                    f"{unit} {number} brings the fields to more than {_MOST_FIELDS:,}; "
                    "give a sample's numbers as a list in one field"
                )
            for name, column in columns.items():
                column.append(fields.get(name))
            numbers.append(number)
            if len(numbers) * len(columns) >= cells:
                yield piece()
                columns, numbers = {name: [] for name in columns}, []
    if not columns:
        raise UserError("the file has no samples")
    if numbers:
        yield piece()


def _starts_a_list(file: TextIO) -> bool:
    first = file.read(1024).lstrip()[:1]
    file.seek(0)
    return first == "["


def _items(file: TextIO) -> Iterator[tuple[int, Any]]:
    return enumerate(_parsed(file.read(), 1), 1)


def _lines(file: TextIO) -> Iterator[tuple[int, Any]]:
    return ((number, _parsed(line, number)) for number, line in enumerate(file, 1) if line.strip())


def _parsed(text: str, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except (RecursionError, ValueError) as error:
        line, cause = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise UserError(f"line {line} is not JSON ({cause}); {_WANTED}") from error
