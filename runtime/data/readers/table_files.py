"""A file that holds a table with one sample a row: CSV, Parquet, a workbook or JSON Lines."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from runtime.data.arrays import checked_arrays
from runtime.data.options import Options
from runtime.data.ragged import Ragged
from runtime.data.readers import fields, json_lines, parquet, text_columns, text_tables, workbooks
from runtime.data.readers.cells import TextCells
from runtime.data.readers.columns import choose
from runtime.data.readers.ids import with_ids
from runtime.data.readers.pieces import Table
from runtime.data.readers.records import Records
from runtime.data.readers.table import read_feeds
from runtime.data.request import Request, Samples
from runtime.data.series import windows
from runtime.data.tables import samples as described

SUFFIXES = (*text_tables.SUFFIXES, *json_lines.SUFFIXES, *parquet.SUFFIXES, *workbooks.SUFFIXES)


@contextmanager
def opened(path: Path, request: Request) -> Iterator[Table]:
    suffix = path.suffix.lower()
    if suffix in parquet.SUFFIXES:
        with parquet.opened(path) as table:
            yield table
    elif suffix in workbooks.SUFFIXES:
        with workbooks.saved(path, request.options) as sheet:
            cells = TextCells(sheet.path, replace(request, options=sheet.options))
            cells.part = sheet.part
            yield cells
    elif suffix in json_lines.SUFFIXES:
        yield json_lines.JsonTable(path, request.options)
    else:
        yield TextCells(path, request)


def records(path: Path, options: Options, known: Collection[str] = ()) -> Records:
    """All of it in memory, for texts and lists. `known` are names that it is likely to have."""
    suffix = path.suffix.lower()
    if suffix in parquet.SUFFIXES:
        with parquet.opened(path) as table:
            return table.records()
    if suffix in workbooks.SUFFIXES:
        with workbooks.saved(path, options) as sheet:
            return text_tables.read(sheet.path, sheet.options, known)
    if suffix in json_lines.SUFFIXES:
        return json_lines.records(path, options)
    return text_tables.read(path, options, known)


def read_records(path: Path, request: Request) -> Samples:
    known = text_columns.known_names(request)
    return fields.samples(records(path, request.options, known), request)


def read(path: Path, request: Request) -> Samples:
    is_described = bool(request.signature.data.layout)
    with opened(path, request) as table:
        if request.signature.data.series:
            samples = windows.read(table, request)
        elif is_described:
            samples = described.read(table, request)
        elif fields.are_lists(table.names, sorted(table.nested), request):
            return read_records(path, request)
        else:
            samples = _of_numbers(table, request)
        dataset = with_ids(replace(samples.dataset, gaps=table.gaps), table, request.options)
    reading = samples.reading
    if table.decimal and (request.options.decimal or not reading.decimal):
        reading = replace(reading, separator=table.separator, decimal=table.decimal)
    return samples._replace(
        dataset=dataset, reading=reading, part="; ".join(filter(None, (table.part, samples.part)))
    )


def _of_numbers(table: Table, request: Request) -> Samples:
    """Its columns fill the model's inputs as they are."""
    columns = choose(table.heading, request)
    numeric = [*columns.inputs]
    for slot in request.targets:
        is_named = slot.is_integer and request.about(slot).takes_one_class
        numeric += [] if is_named else columns.targets[slot.name]
    table.names = columns.names
    table.settle_decimal(numeric)
    feeds, reading = read_feeds(table, columns, request)
    dataset = checked_arrays(request.signature, feeds, is_table=True)
    return Samples(replace(dataset, are_lists=Ragged in map(type, feeds.values())), reading)
