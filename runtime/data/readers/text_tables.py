"""A CSV or TSV file whose cells are prose, and so have separators, quotes and line breaks in them.

A table of numbers shows its layout by where its numbers are. This one shows it by the width of its
rows, and by the names that are known. Its cells are kept as they are written, blanks included.
"""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, zip_longest
from pathlib import Path
from statistics import mode

from runtime.data.classes import tidy
from runtime.data.options import Options
from runtime.data.readers.codes import is_code, is_name_above
from runtime.data.readers.dialect import HEAD_ROWS, SEPARATORS, Dialect, Row, given, parsed
from runtime.data.readers.heading import Heading
from runtime.data.readers.layout import doubtful_header
from runtime.data.readers.numbers import is_number
from runtime.data.readers.records import Records
from runtime.data.readers.text_files import open_text
from runtime.errors import UserError

SUFFIXES = (".csv", ".tsv", ".tab", ".data", ".dat", ".test", ".txt")
_NO_SEPARATOR = "\x1f"  # of a lone column, whose commas need no quotes
_TITLE_ROWS = 20
_NAME = re.compile(r"(?=.{1,40}\Z)[^\s,;!?]+( [^\s,;!?]+){0,2}(?<!\.)")
_USUAL_NAME = re.compile(
    r"(text|sentence|question|query|answer|title|body|content|comment|review|message|document"
    r"|anchor|positive|premise|hypothesis|label|category|class|target|score)s?[\W_]?\w?",
    re.IGNORECASE,
)


def read(path: Path, options: Options, known: Collection[str]) -> Records:
    """`known` are names that the header is likely to have."""
    folded = {name.casefold() for name in known}
    with _any_cell_size():
        dialect = _dialect(path, options, folded)
        rows = _rows(dialect)
    filled = [row for row in rows if row.cells]
    if not filled:
        raise UserError("the table is empty")
    header = _header(filled, folded, options.header)
    names = None if header is None else list(map(tidy, header.cells))
    body = [row for row in rows if header is None or row.number > header.number]
    if not any(row.cells for row in body):
        raise UserError("the table has a header and no rows")
    if names and _has_row_names(len(names), body):
        names.insert(0, "")
    width = len(names) if names else _usual_width(filled)
    return _records(body, names, width, dialect, options)


def read_lines(path: Path, options: Options) -> Records:
    """A file with one text on each line."""
    with open_text(path, options.encoding) as file:
        lines = file.read().rstrip("\n").split("\n")
    return Records(Heading(None, 1), [lines], range(1, len(lines) + 1), "line")


def starts_with_names(path: Path, options: Options, known: Collection[str]) -> bool:
    """Whether the first line is a header of several columns."""
    with open_text(path, options.encoding) as file:
        first = file.readline()
    rows = (first.split(separator) for separator in SEPARATORS if separator in first)
    folded = {name.casefold() for name in known}
    return any(_has_any(row, folded) and all(map(_is_name, filter(tidy, row))) for row in rows)


@contextmanager
def _any_cell_size() -> Iterator[None]:
    usual = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(usual)


def _dialect(path: Path, options: Options, known: Collection[str]) -> Dialect:
    with open_text(path, options.encoding) as file:
        head = list(islice(filter(str.strip, file), HEAD_ROWS))
    choices = given(options.separator) or SEPARATORS
    fits = {separator: _fit(head, separator, known) for separator in choices}
    best = max(fits, key=lambda separator: fits[separator][:2])
    is_named, share, width = fits[best]
    if options.separator or (width > 1 and (is_named or share > 0.5)):
        return Dialect(path, options.encoding, best, width - 1)
    return Dialect(path, options.encoding, _NO_SEPARATOR, 0)


def _fit(head: Sequence[str], separator: str, known: Collection[str]) -> tuple[bool, float, int]:
    """Whether it sets a known name apart, the share of rows that have its width, and that width."""
    # A stray quote spoils the count by cells, and cells of several lines the count by lines.
    by_cells, by_lines = parsed(head, separator), [line.split(separator) for line in head]
    named = next((row for row in by_cells[:_TITLE_ROWS] if _has_any(row, known)), None)
    fits = []
    for rows in filter(None, (by_cells, by_lines)):
        widths = Counter(map(len, rows))
        width = len(named) if named else widths.most_common(1)[0][0]
        fits.append((bool(named) and width > 1, widths[width] / len(rows) * (width > 1), width))
    return max(fits, default=(False, 0.0, 1))


def _rows(dialect: Dialect) -> list[Row]:
    """Every row, the empty ones too."""
    first = next(filter(str.strip, dialect.lines()), "")
    # Blanks that start a cell are its text's own, unless every separator has one after it.
    is_spaced = 0 < first.count(f"{dialect.separator} ") == dialect.usual_separators
    reader = csv.reader(
        dialect.lines(), delimiter=dialect.separator, skipinitialspace=is_spaced, strict=True
    )
    rows: list[Row] = []
    try:
        for cells in reader:
            size = len(cells)
            while cells and not cells[-1].strip():
                cells.pop()
            rows.append(Row(len(rows) + 1, reader.line_num, cells, size))
    except csv.Error as error:
        if dialect.separator == _NO_SEPARATOR and dialect.path.suffix.lower() == ".tsv":
            return _rows(Dialect(dialect.path, dialect.encoding, "\t", 0))
        raise UserError(
            f"row {len(rows) + 1} has a quote that does not enclose its cell; "
            'write such a cell as "a ""quoted"" word"'
        ) from error
    return rows


def _usual_width(rows: Sequence[Row]) -> int:
    return mode(len(row.cells) for row in reversed(rows[:HEAD_ROWS]))


def _header(rows: Sequence[Row], known: Collection[str], is_there: bool | None) -> Row | None:
    """Of the rows that hold anything. A title above it is narrower, or set off by an empty row."""
    if is_there is False:
        return None
    width = _usual_width(rows)
    wide = [i for i, row in enumerate(rows[:_TITLE_ROWS]) if len(row.cells) >= width - 1] or [0]
    for index in wide:
        if _has_any(rows[index].cells, known) and _are_names(rows[index]):
            return rows[index]
    top = next((i for i in wide if len(rows[i].cells) >= width), 0)
    if top + 1 < len(rows) and rows[top + 1].number > rows[top].number + 1:
        top += _has_usual_name(rows[top + 1]) and _are_names(rows[top + 1])
    is_header = is_there or _has_any(rows[top].cells, known) or _is_header(rows[top:])
    return rows[top] if is_header else None


def _is_header(rows: Sequence[Row]) -> bool:
    first, *others = rows
    columns = zip_longest(*(row.cells for row in others), fillvalue="")
    pairs = [
        (tidy(top), list(filter(None, map(str.strip, below))))
        for top, below in zip(first.cells, columns, strict=False)
        if tidy(top)
    ]
    numeric = [top for top, below in pairs if below and all(map(is_number, below[:HEAD_ROWS]))]
    if numeric:
        return not all(map(is_number, numeric))
    if _has_usual_name(first) and _are_names(first):
        return True
    heads = ((top, below[:HEAD_ROWS]) for top, below in pairs if below)
    verdicts = {is_name_above(top, below) for top, below in heads if all(map(is_code, below))}
    if len(verdicts) == 1:
        return verdicts.pop()
    if not others or any(top in below for top, below in pairs):
        return False
    has_labels = any(len(below) > 2 * len(set(below)) for _, below in pairs)
    has_prose = any(2 * sum(map(_is_name, below)) < len(below) for _, below in pairs)
    # A form's question reads like a message, and one short message like a name.
    if len(pairs) > 1 and _are_names(first) and (has_prose or has_labels):
        return True
    raise doubtful_header(first)


def _is_name(cell: str) -> bool:
    return bool(_NAME.fullmatch(tidy(cell))) and not is_number(tidy(cell))


def _are_names(row: Row) -> bool:
    return all(map(_is_name, filter(tidy, row.cells)))


def _has_usual_name(row: Row) -> bool:
    return any(_USUAL_NAME.fullmatch(tidy(cell)) for cell in row.cells)


def _has_any(cells: Sequence[str], known: Collection[str]) -> bool:
    return any(tidy(cell).casefold() in known for cell in cells)


def _has_row_names(names: int, body: Sequence[Row]) -> bool:
    """Whether the rows are numbered in a column that the header has no cell for, as by R."""
    rows = [row for row in body[:HEAD_ROWS] if row.cells]
    return all(row.size == names + 1 and row.cells[0].isdecimal() for row in rows) and any(
        len(row.cells) > names for row in rows
    )


def _records(
    body: Sequence[Row], names: list[str] | None, width: int, dialect: Dialect, options: Options
) -> Records:
    samples: list[Row] = []
    gaps = []
    for row in body:
        if len(row.cells) > width:
            raise UserError(
                f"row {row.number} has {len(row.cells)} cells, and the table {width}; "
                f"put quotes around a text that has {dialect.separator!r} in it"
            )
        if row.cells or row.size == width == 1:
            samples.append(row)
        elif samples and (row.size or width == 1):
            gaps.append(len(samples))
    columns = list(zip_longest(*(row.cells for row in samples), fillvalue=""))
    columns += [("",) * len(samples)] * (width - len(columns))
    unnamed = (i for i, name in enumerate(names or ()) if not name)
    unused = frozenset(i for i in unnamed if i == 0 or not any(columns[i]))
    return Records(
        Heading(names, width, unused),
        columns,
        [row.number for row in samples],
        gaps=[gap for gap in gaps if gap < len(samples)],
        separator=dialect.separator,
        decimal=options.decimal,
    )
