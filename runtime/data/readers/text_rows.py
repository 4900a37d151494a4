"""A file with a text on each row or line, for a model that has a tokenizer."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from runtime.data.readers import text_columns, text_tables
from runtime.data.readers.ids import with_ids
from runtime.data.readers.records import Records
from runtime.data.request import Request, Samples
from runtime.data.texts import tokenised


def read(path: Path, request: Request) -> Samples:
    known = text_columns.known_names(request)
    if _has_bare_texts(path, request):
        lines = text_tables.read_lines(path, request.options)
        # They are the texts, whatever they hold.
        return samples(lines, replace(request, options=replace(request.options, columns="1")))
    return samples(text_tables.read(path, request.options, known), request)


def samples(table: Records, request: Request) -> Samples:
    texts = text_columns.read(table, table.heading, request, is_file_of_rows=table.unit == "row")
    with table.naming_rows():
        found = tokenised(texts, request)
        dataset = with_ids(found.dataset, table, request.options)
    return found._replace(dataset=replace(dataset, gaps=table.gaps))


def _has_bare_texts(path: Path, request: Request) -> bool:
    """A .txt file is a table where the model needs more than one cell, or an option says so."""
    options, signature = request.options, request.signature
    is_table = options.separator or options.columns or options.header
    takes_pairs = len(request.reading.texts or signature.data.columns) > 1 and not signature.partner
    if path.suffix.lower() != ".txt" or request.targets or is_table or takes_pairs:
        return False
    return not text_tables.starts_with_names(path, options, text_columns.known_names(request))
