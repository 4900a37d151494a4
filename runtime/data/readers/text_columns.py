"""A table's texts and labels as samples, whatever format the table is in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from runtime.data.readers import columns as naming
from runtime.data.readers.codes import are_codes
from runtime.data.readers.finder import Finder
from runtime.data.readers.heading import Heading, are_numbered, names_of, title
from runtime.data.readers.kinds import Kind, kind_of, label_column, text_columns
from runtime.data.readers.labels import left_out
from runtime.data.readers.table import Cells, read_feeds
from runtime.data.request import Request, listed
from runtime.data.texts import Texts, TextTable, for_labels
from runtime.errors import UserError

_REMEDY = "\nhelp: name the columns of texts with --columns"


class ProseCells(Cells, Protocol):
    def some(self, column: int) -> Sequence[object]:
        """Enough of a column's cells to tell what it holds."""


def known_names(request: Request) -> list[str]:
    """Those that a table for this model is likely to have."""
    options, stated, stored = request.options, request.signature.data, request.reading
    listings = (options.columns, options.label, stated.label)
    given = [name for one in listings if one for name in (one, *one.split(","))]
    return [*given, *stated.columns, *stored.texts, *stored.labels]


def read(
    cells: ProseCells, heading: Heading, request: Request, is_file_of_rows: bool = False
) -> TextTable:
    about_labels = for_labels(request)
    names, own = _names_and_texts(cells, heading, request)
    finder = Finder(names)
    unused = left_out(heading.unused, finder, about_labels)
    others = [i for i in range(len(names)) if i not in unused and i not in own]
    targets, lacking = naming.named_targets(finder, others, about_labels)
    others = naming.spare(others, targets)
    kinds = {i: kind_of(names[i], cells.some(i)) for i in others} if lacking or not own else {}
    for slot in lacking:
        if len(lacking) > 1 or request.elements(slot) > 1:
            raise naming.not_found(slot, finder, about_labels)
        if (label := label_column(names, kinds)) is None:
            raise UserError(f"no column of {listed(names)} holds labels; name one with --label")
        targets[slot.name] = [label]
        del kinds[label]
    own = own or _found_texts(cells, finder, kinds, request)
    notes = _guesses(heading, own, request, is_file_of_rows)
    if clash := unused.union(*targets.values()).intersection(own):
        raise UserError(f"{names[min(clash)]!r} is the model's text, and so no label or left out")
    columns = naming.of_targets(names, targets, about_labels)
    labels, reading = read_feeds(cells, columns, about_labels)
    if request.purpose == "train" or not reading.texts:
        reading = replace(reading, header=tuple(names), texts=tuple(names[i] for i in own))
    values = {column: texts.tolist() for column, texts in cells.read([], own).items()}
    for column, texts in values.items():
        if count := texts.count(""):
            first = cells.place(texts.index(""), column)
            notes.append(
                f"{count:,} of the texts {'are' if count > 1 else 'is'} empty, from {first}"
            )
    return TextTable(_texts([values[column] for column in own], request), labels, reading, notes)


def _names_and_texts(
    cells: ProseCells, heading: Heading, request: Request
) -> tuple[Sequence[str], list[int]]:
    """The columns' names, and the columns of texts unless their cells have to show which they are.

    The training table's names go by position only as far as the cells bear that out.
    """
    is_given = bool(request.options.columns)
    try:
        is_bare = heading.width == 1 and not heading.header
        names = heading.names if is_bare else names_of(heading, request)
    except UserError:
        if request.targets:
            raise
        return heading.names, _named_texts(Finder(heading.names), request) if is_given else []
    own = _named_texts(Finder(names), request)
    if is_given or (list(names) == heading.names and not are_numbered(names)):
        return names, own
    kinds = [kind_of("", cells.some(i)) for i in range(heading.width)]
    prose = [i for i, kind in enumerate(kinds) if kind == "text" and not are_codes(cells.some(i))]
    is_elsewhere = prose and not set(prose).intersection(own)
    if is_elsewhere or any(are_codes(cells.some(i)) for i in own):
        return heading.names, []
    return names, own


def _guesses(
    heading: Heading, own: Sequence[int], request: Request, is_file_of_rows: bool
) -> list[str]:
    """A note on what was read, unless the columns were matched by name."""
    known = {name.casefold() for name in known_names(request)}
    if heading.header and all(heading.names[i].casefold() in known for i in own):
        return []
    note = f"the texts were read from {' and '.join(title(heading.names, i) for i in own)}"
    if is_file_of_rows:
        role = "the header" if heading.header else "a sample"
        return [f"{note}, and the first row was taken as {role}"]
    is_evident = request.purpose == "train" or (heading.width == 1 and not heading.header)
    return [] if is_evident else [note]


def _choices(request: Request) -> list[Sequence[str]]:
    """The text columns of the spec and of the last training. Only a training may change them."""
    stated, stored = request.signature.data.columns, request.reading.texts
    choices = (stated, stored) if request.purpose == "train" else (stored, stated)
    is_first_enough = request.signature.partner and not request.targets
    return [one[:1] if is_first_enough else one for one in choices if one]


def _named_texts(finder: Finder, request: Request) -> list[int]:
    if request.options.columns:
        return _counted(finder.option("--columns", request.options.columns), finder, request)
    for names in _choices(request):
        if all(map(finder.optional, names)):
            return _counted(finder.each(names, ""), finder, request)
    return []


def _found_texts(
    cells: ProseCells, finder: Finder, kinds: dict[int, Kind], request: Request
) -> list[int]:
    """By what their cells hold. A lone one stands in for the model's lone one, except to train."""
    could = {i: kind for i, kind in kinds.items() if not are_codes(cells.some(i))}
    found = list(could) if len(kinds) == 1 else text_columns(could)
    for names in _choices(request)[:1] if found else ():
        is_in_order = len(found) == 1 or are_numbered(finder.names)
        if not (len(names) == len(found) and is_in_order and request.purpose != "train"):
            try:
                finder.each(names, "which the model reads its texts from")
            except UserError as error:
                raise UserError(f"{error}{_REMEDY}") from None
    if not found:
        raise UserError(f"no column of {listed(finder.names)} holds texts{_REMEDY}")
    finder.refuse_repeats(found)
    return _counted(found, finder, request)


def _counted(columns: list[int], finder: Finder, request: Request) -> list[int]:
    needs_pairs = request.signature.partner and request.targets
    if len(columns) > 2 or (needs_pairs and len(columns) < 2):
        wanted = "pairs of texts" if needs_pairs else "a text or a pair of them"
        found = listed(finder.names[i] for i in columns)
        raise UserError(f"the model takes {wanted}, and the texts here are {found}{_REMEDY}")
    return columns


def _texts(columns: Sequence[list[str]], request: Request) -> Texts:
    first, *second = columns
    if request.signature.partner:
        return Texts(first, second[0] if request.targets else None)
    return Texts(list(zip(first, *second, strict=True)) if second else first)
