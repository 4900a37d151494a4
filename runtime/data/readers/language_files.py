"""The files that a language model learns from: plain text, JSON Lines and tables."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from runtime.data.language import samples
from runtime.data.options import Options
from runtime.data.ragged import flat
from runtime.data.readers import (
    fields,
    language_tables,
    table_files,
    text,
    text_columns,
    text_tables,
)
from runtime.data.readers.language_forms import USUAL_NAMES
from runtime.data.readers.records import Records
from runtime.data.readers.text_files import open_text
from runtime.data.request import Request, Samples
from runtime.errors import UserError

SUFFIXES = table_files.SUFFIXES


def read(path: Path, request: Request) -> Samples:
    table, known = None, text_columns.known_names(request)
    if not is_plain_text(path, request.options, known):
        table = records(path, request.options, known)
        if _holds_tokens(table, request):
            return _of_tokens(table, request)
    if request.purpose == "predict":
        raise UserError(
            "a language model would predict a score for every token at every position\n"
            "help: `tvmnet sample ARTIFACT --prompt TEXT` writes text, and `eval` scores a file; "
            "in Python, model.predict([text]) gives those scores"
        )
    return _of_text(path, request) if table is None else language_tables.read(table, request)


def is_plain_text(path: Path, options: Options, known: Sequence[str] = ()) -> bool:
    """A .txt file is a table if an option says so, or a header with one of the `known` names."""
    is_table = options.separator or options.columns or options.label or options.header
    if path.suffix.lower() != ".txt" or is_table:
        return False
    return not (known and text_tables.starts_with_names(path, options, known))


def records(path: Path, options: Options, known: Sequence[str]) -> Records:
    return table_files.records(path, options, [*known, *USUAL_NAMES])


def _of_text(path: Path, request: Request) -> Samples:
    with open_text(path, request.options.encoding) as file:
        whole = file.read()
    own = text.stretch(whole, request)
    dataset = samples.of_text(whole[own.start : own.stop], request.signature, own.title)
    return Samples(dataset, own.reading, own.held_out, own.title, True)


def _holds_tokens(table: Records, request: Request) -> bool:
    name = request.signature.inputs[0].name
    is_named = name in table.names and not request.options.columns
    return is_named and table.is_nested(table.names.index(name))


def _of_tokens(table: Records, request: Request) -> Samples:
    found = fields.samples(table, request)
    inputs, *others = map(flat, next(found.dataset.runs()).values())
    for slot, targets in zip(request.targets, others, strict=True):
        kept = np.flatnonzero(targets != slot.ignored)
        if len(kept) and len(targets) == len(inputs) and (targets[kept] == inputs[kept]).all():
            raise UserError(
                "the targets are the tokens themselves, as Transformers' labels are; here each "
                "must be the token that follows: give tokens[:-1] and labels[1:]"
            )
    return found
