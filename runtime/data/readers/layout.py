"""How a table is laid out: where its header is, and its decimal mark."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile
from statistics import mode

from runtime.data.readers.dialect import HEAD_ROWS, Dialect, Row
from runtime.data.readers.numbers import evident_mark, is_number, refuse_doubtful_points, unsigned
from runtime.data.readers.text_files import open_text
from runtime.data.request import Request
from runtime.errors import UserError

_MARKED = re.compile(r"[.,]\d")


@dataclass(frozen=True)
class Layout:
    header: list[str] | None
    width: int
    unused: frozenset[int]  # unnamed columns that hold nothing, or a data frame's index
    head: Sequence[Row]  # the first samples
    skipped_lines: int  # before them

    @property
    def first_row(self) -> Row:
        return self.head[0]


def detect(dialect: Dialect, request: Request) -> Layout:
    known_names = request.known_columns
    head = list(islice(dialect.rows(), HEAD_ROWS))
    if not head:
        raise UserError("the table is empty")
    tail = head[len(head) // 2 :]
    width = Counter(len(row.cells) for row in reversed(tail)).most_common(1)[0][0]
    tallies = Counter(i for row in tail for i, cell in enumerate(row.cells) if _is_amount(cell))
    numeric = [i for i, tally in tallies.items() if 2 * tally >= len(tail)]

    def numbers(row: Row) -> list[str]:
        return [row.cells[i] for i in numeric if i < len(row.cells) and _is_amount(row.cells[i])]

    # A title or a note is narrower than the table. A sample with its last cells missing is too,
    # but starts with a number, or has several.
    top = next(
        i
        for i, row in enumerate(head)
        if len(row.cells) >= width
        or len(numbers(row)) > 1
        or (len(row.cells) > 1 and is_number(row.cells[0]))
    )
    # A wide title is set off by an empty row, and group names above the header have gaps.
    for above, below in zip(head[top:], head[top + 1 :], strict=False):
        is_apart = below.number > above.number + 1 or "" in above.cells[1:]
        if not (numeric and is_apart) or numbers(above) or numbers(below):
            break
        top += 1
    # Names from training mark the header, whatever title stands above it.
    above_samples = takewhile(lambda row: len(numbers(row)) < len(numeric), head)
    top = next((i for i, row in enumerate(above_samples) if _has_all(row, known_names)), top)

    last_text = top - 1 if top and numbers(head[top]) else top
    if request.options.header is not False and _lacks_row_names(head[last_text], head, width):
        top = last_text
        head[top] = head[top]._replace(cells=["", *head[top].cells])

    has_header = request.options.header
    if has_header is None:
        has_header = _is_header(head[top:], numbers(head[top]), known_names)
    header = head[top].cells if has_header else None
    start = top + has_header
    body = head[start:]
    if not body:
        raise UserError("the table has a header and no rows")
    filled = {i for row in body for i, cell in enumerate(row.cells) if cell}
    unnamed = [i for i, name in enumerate(header or ()) if not name]
    size = mode(row.size for row in tail)
    return Layout(
        header,
        # The last columns may be empty in most rows.
        len(header) if header else max(width, *(len(r.cells) * (r.size == size) for r in body)),
        frozenset(i for i in unnamed if i == 0 or i not in filled),
        body,
        head[start - 1].line if start else 0,
    )


def decimal_mark(dialect: Dialect, layout: Layout, numeric: Sequence[int], request: Request) -> str:
    """The one given, else the one that the numbers show, else the training table's, if any."""
    reading = request.reading
    if request.options.decimal:
        return request.options.decimal

    def columns(rows: Sequence[Row]) -> list[list[str]]:
        return [[row.cells[i] for row in rows if i < len(row.cells)] for i in numeric]

    cells = columns(layout.head)
    is_as_in_training = reading.separator == dialect.separator
    if not (evident_mark(cells) or is_as_in_training or dialect.separator == ","):
        cells = columns([*layout.head, *_later_marked_rows(dialect, layout)])
    mark = evident_mark(cells) or (reading.decimal if is_as_in_training else "")
    if not mark and not reading.is_of_first_release:
        refuse_doubtful_points(cells, ";" if reading.decimal == "," else dialect.separator)
    return mark


def _later_marked_rows(
    dialect: Dialect,
    layout: Layout,
) -> list[Row]:
    """A table sorted by size has no mark between thousands at its top."""
    last = layout.head[-1]
    with open_text(dialect.path, dialect.encoding) as file:
        for _ in islice(file, last.line):
            pass
        if not any("." in text or "," in text for text in iter(partial(file.read, 1 << 20), "")):
            return []
    lines = filter(_MARKED.search, islice(dialect.lines(), last.line, None))
    rows = ([cell.strip(' "\n') for cell in line.split(dialect.separator)] for line in lines)
    return [last._replace(cells=cells) for cells in islice(rows, HEAD_ROWS)]


def _lacks_row_names(header: Row, head: Sequence[Row], width: int) -> bool:
    """Whether this is a header with no cell above the rows' names, as R writes one."""
    below = [row for row in head if row.number > header.number]
    names = [row.cells[0] for row in below]
    if header.size != width - 1 or not below or below[0].number > header.number + 1:
        return False
    if any(map(is_number, header.cells)) or len(set(names)) < len(names):
        return False
    if width == 2:
        return names == [str(number + 1) for number in range(len(names))]
    return not any(is_number(name) and not name.isdecimal() for name in names)


def _has_all(row: Row, names: Collection[str]) -> bool:
    return bool(names) and set(names) <= set(row.cells)


def _is_amount(cell: str) -> bool:
    return is_number(cell) or is_number(unsigned(cell)[0])


def _is_header(rows: Sequence[Row], numbers: list[str], known_names: Collection[str]) -> bool:
    row, *below = rows
    if _has_all(row, known_names):
        return True
    if not numbers:
        # In a table of categories, a sample's cells come again further down.
        later = {pair for one in below if one.cells != row.cells for pair in enumerate(one.cells)}
        return 2 * sum(pair in later for pair in enumerate(row.cells) if pair[1]) <= len(row.cells)
    if len(numbers) > 2 and numbers == [str(n) for n in range(len(numbers))]:
        raise doubtful_header(row)
    return False


def doubtful_header(row: Row) -> UserError:
    return UserError(
        f"row {row.number} could be column names or a sample; say which with --header or "
        "--no-header"
    )
