"""JSON Lines: an object for each sample, whose fields are a table's columns."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from runtime.data.classes import tidy
from runtime.data.options import Options
from runtime.data.readers.heading import Heading
from runtime.data.readers.records import Records
from runtime.data.readers.text_files import open_text
from runtime.errors import UserError

SUFFIXES = (".jsonl", ".ndjson", ".json")
_MOST_FIELDS = 1_000


def records(path: Path, options: Options) -> Records:
    columns: dict[str, list[Any]] = {}
    numbers: list[int] = []
    with open_text(path, options.encoding) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            fields = _object(line, number)
            for name in fields:
                if name not in columns:
                    columns[name] = [None] * len(numbers)
            if len(columns) > _MOST_FIELDS:
                raise UserError(
                    f"line {number} brings the fields to more than {_MOST_FIELDS:,}; "
                    "give a sample's numbers as a list in one field"
                )
            for name, column in columns.items():
                column.append(fields.get(name))
            numbers.append(number)
    if not columns:
        raise UserError("the file has no samples")
    heading = Heading(list(map(tidy, columns)), len(columns))
    return Records(heading, list(columns.values()), numbers, "line", decimal=options.decimal)


def _object(line: str, number: int) -> dict[str, Any]:
    wanted = 'JSON Lines has one object on each line, such as {"text": "Hello", "label": 1}'
    try:
        fields = json.loads(line)
    except (RecursionError, ValueError) as error:
        cause = getattr(error, "msg", error)
        raise UserError(f"line {number} is not JSON ({cause}); {wanted}") from error
    if not isinstance(fields, dict):
        raise UserError(f"line {number} is not an object; {wanted}")
    return fields
