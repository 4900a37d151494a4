"""A text file that holds a table with one sample a row, such as CSV."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile

from runtime.data.arrays import checked_arrays
from runtime.data.ragged import Ragged
from runtime.data.readers.cells import TextCells
from runtime.data.readers.columns import choose
from runtime.data.readers.dialect import Dialect
from runtime.data.readers.heading import Heading
from runtime.data.readers.layout import decimal_mark, detect
from runtime.data.readers.table import read_feeds
from runtime.data.request import Request, Samples

SUFFIXES = (".csv", ".tsv", ".tab", ".data", ".dat", ".test")


def read(path: Path, request: Request) -> Samples:
    dialect = Dialect.detect(path, request)
    layout = detect(dialect, request)
    columns = choose(Heading(layout.header, layout.width, layout.unused), request)
    numeric = [*columns.inputs]
    for slot in request.targets:
        is_named = slot.is_integer and request.about(slot).takes_one_class
        numeric += [] if is_named else columns.targets[slot.name]
    decimal = decimal_mark(dialect, layout, numeric, request)
    with TemporaryFile("w", encoding="utf-8", newline="") as body:
        cells = TextCells(body, dialect, layout, decimal, columns.names, request)
        feeds, reading = read_feeds(cells, columns, request)
    if decimal and (request.options.decimal or not reading.decimal):
        reading = replace(reading, separator=dialect.separator, decimal=decimal)
    dataset = checked_arrays(request.signature, feeds, is_table=True)
    is_ragged = Ragged in map(type, feeds.values())
    return Samples(replace(dataset, gaps=cells.gaps, are_lists=is_ragged), reading)
