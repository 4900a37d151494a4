"""The cells of a text file's table, read by DuckDB a few megabytes at a time."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, TYPE_CHECKING

import numpy as np

from runtime.data.readers import database
from runtime.data.readers import numbers as spelling
from runtime.data.readers.dialect import BLANKS, Dialect, Row
from runtime.data.readers.heading import Heading
from runtime.data.readers.layout import decimal_mark, detect, doubtful_header
from runtime.data.readers.numbers import is_number
from runtime.data.readers.pieces import Piece, Table
from runtime.data.readers.text_files import open_text
from runtime.data.request import Request
from runtime.data.signature import Array
from runtime.errors import UserError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

Result = dict[str, Array]

_PIECE = 1 << 23  # characters
_BLOCK = 1 << 17  # characters copied at a time, which stay in the cache
_BUFFER = 1 << 21  # bytes, which DuckDB's threads take in turn, and so the longest row
# Beyond so many columns a query is slow to start, so pieces grow and one thread reads them.
_WIDE, _MOST_GROWTH = 64, 32
_QUERY = """
    SELECT {wanted}, CASE WHEN {has_number} THEN true ELSE {filled} END AS filled,
        CASE WHEN {spare} IS NULL THEN false ELSE {overlong} END AS overlong
    FROM read_csv(
        $path, columns = $columns, delim = $separator, quote = '"', escape = '"',
        header = false, auto_detect = false, null_padding = true, parallel = $parallel,
        buffer_size = {buffer}, compression = 'none', hive_partitioning = false
    )
"""


class _MalformedError(Exception):
    """A piece has a row that is too long, or a quote out of place."""

    def __init__(self, cause: str = "", samples: int = 0) -> None:
        self.cause, self.samples = cause, samples  # DuckDB's, or those up to an open quote


class TextCells(Table):
    """DuckDB gets a copy of each piece, which spares it other encodings and mixed line ends."""

    def __init__(self, path: Path, request: Request) -> None:
        self._request, self._dialect = request, Dialect.detect(path, request)
        self._layout = layout = detect(self._dialect, request)
        super().__init__(Heading(layout.header, layout.width, layout.unused))
        self.separator = self._dialect.separator
        self._piece = _PIECE * min(1 + layout.width // _WIDE, _MOST_GROWTH)

    def settle_decimal(self, numeric: Sequence[int]) -> None:
        self.decimal = decimal_mark(self._dialect, self._layout, numeric, self._request)

    def pieces(self, numbers: Sequence[int], words: Sequence[int]) -> Iterator[Piece]:
        total, gaps = 0, []
        with database.connect() as connection, TemporaryFile("w", encoding="utf-8") as copy:
            parse = partial(self._parse, connection, copy, numbers, words)
            try:
                for result in self._results(copy, parse):
                    filled = result["filled"]
                    count = int(np.count_nonzero(filled))
                    if self._request.purpose == "predict":
                        gaps += (total + np.cumsum(filled)[~filled]).tolist()
                    samples = slice(count) if filled[:count].all() else filled
                    total += count
                    yield Piece(
                        {i: result[f"n{i}"][samples] for i in numbers},
                        {i: result[f"w{i}"][samples] for i in words},
                    )
            except _MalformedError as error:
                raise self._diagnosis(error, total) from error
        self.gaps = [gap for gap in gaps if gap < total]

    def row(self, sample: int) -> str:
        return f"row {self._row(sample).number}"

    def cell(self, sample: int, column: int) -> str:
        return "".join(self._row(sample).cells[column : column + 1])

    def mistake(self, sample: int, column: int, wanted: str) -> UserError:
        row, cell = self._row(sample), self.cell(sample, column)
        problem = f"{cell[:60]!r} is not {wanted}" if cell else "the cell is empty"
        other_marks = rf"[{spelling.other_mark(self.decimal or '.')}\s]"
        others = (one.cells[column : column + 1] for one in self._layout.head)
        is_numeric = any(is_number(one) for cells in others for one in cells)
        if spelling.is_either(cell) and not self.decimal and "," in cell:
            problem = spelling.in_doubt(cell)
        elif is_number(cell) and re.search(other_marks, cell):
            problem += "; give the table's decimal mark with --decimal, and write all numbers so"
        elif is_numeric and cell and not any(map(is_number, row.cells)):
            problem += "; a table has one row of column names, and only samples below it"
        elif is_numeric and sample == 0 and self._layout.header is None and cell.isidentifier():
            problem += "; if this row names the columns, pass --header"
        return UserError(f"{self.place(sample, column)}: {problem}")

    def check_labels(self, labels: Sequence[str], known: Sequence[str]) -> None:
        """In `2019,2020,species`, only a label that never comes again gives the header away."""
        is_guessed = self._layout.header is None and self._request.options.header is None
        if is_guessed and not known and not is_number(labels[0].strip()):
            others = set(labels[1:])
            if labels[0] not in others and len(labels) > 2 * len(others):
                raise doubtful_header(self._layout.first_row)

    def _results(self, copy: IO[str], parse: Callable[[bool], Result]) -> Iterator[Result]:
        """In bulk for as long as each line is a row, and from there on with a look at each."""
        done = self._layout.skipped_lines
        if self.separator != BLANKS and self._layout.width > 1:
            for lines, has_quotes in self._copies_in_bulk(copy):
                try:
                    result = parse(has_quotes)
                except _MalformedError:
                    break
                # With fewer rows than lines, a stray quote may have joined some.
                if has_quotes and len(result["filled"]) < lines:
                    break
                done += lines
                yield result
            else:
                return
        for text in self._texts_by_line(done):
            yield parse(self._copy(copy, [text])[1])

    def _copies_in_bulk(self, copy: IO[str]) -> Iterator[tuple[int, bool]]:
        with open_text(self._dialect.path, self._dialect.encoding) as file:
            deque(islice(file, self._layout.skipped_lines), 0)
            while first := file.readline():
                size = min(self._piece, _BLOCK)
                blocks = islice(iter(partial(file.read, size), ""), self._piece // size)
                yield self._copy(copy, chain([first], blocks, islice(file, 1)))

    def _texts_by_line(self, skipped: int) -> Iterator[str]:
        lines, size = [], 0
        for line, is_open in islice(self._dialect.lines_with_state(), skipped, None):
            # DuckDB passes over an empty line, which in a lone column is a row with an empty cell.
            lines.append(line if self._layout.width > 1 or line.strip() else '""\n')
            size += len(line)
            if size >= self._piece and not is_open:
                yield "".join(lines)
                lines, size = [], 0
        if lines:
            yield "".join(lines)

    def _copy(self, copy: IO[str], blocks: Iterable[str]) -> tuple[int, bool]:
        """Returns how many lines they are, and whether there is a quote among them."""
        lines, has_quotes = 0, False
        copy.seek(0)
        for block in blocks:
            lines, has_quotes = lines + block.count("\n"), has_quotes or '"' in block
            copy.write(block)
        is_unended = not block.endswith("\n")
        # An overlong row marks the end. A quote that is never closed swallows it with the rest.
        copy.write("\n" * is_unended + self.separator * self._layout.width + "end\n")
        copy.truncate()
        return lines + is_unended, has_quotes

    def _parse(
        self,
        connection: DuckDBPyConnection,
        copy: IO[str],
        numbers: Sequence[int],
        words: Sequence[int],
        has_quotes: bool,
    ) -> Result:
        plain = {i: self._plain_number(f"c{i}") for i in numbers}
        # Threads cannot tell where a row starts if a cell may have line breaks.
        query = partial(
            self._query, connection, copy, not has_quotes and self._layout.width < _WIDE
        )
        result = query(plain, {i: f"c{i}" for i in words})
        # Few tables have such spellings, and looking for them in every cell would be slow.
        if odd := [i for i in {*numbers} - {*words} if np.isnan(result[f"n{i}"]).any()]:
            result |= query({i: self._any_number(f"c{i}") for i in odd}, {})
        return result

    def _query(
        self,
        connection: DuckDBPyConnection,
        copy: IO[str],
        in_parallel: bool,
        numbers: dict[int, str],
        words: dict[int, str],
    ) -> Result:
        import duckdb

        cells = [f"c{index}" for index in range(self._layout.width + 1)]
        query = _QUERY.format(
            wanted=database.selection(numbers, words),
            has_number=f"NOT isnan(n{next(iter(numbers))})" if numbers else "false",
            filled=_any_filled(cells),
            buffer=_BUFFER,
            spare=cells[-1],
            overlong=_any_filled(cells[-1:]),
        )
        arguments = {
            "path": database.path_of(copy),
            "columns": dict.fromkeys(cells, "VARCHAR"),
            "separator": self.separator,
            "parallel": in_parallel,
        }
        try:
            result = connection.execute(query, arguments).fetchnumpy()
        except duckdb.Error as error:
            cause = "; ".join(line[:120] for line in str(error).splitlines()[1:3])
            raise _MalformedError(cause or str(error)) from error
        overlong = np.asarray(result["overlong"])
        if not overlong[-1:].any():
            raise _MalformedError(samples=int(np.count_nonzero(result["filled"])))
        if overlong[:-1].any():
            raise _MalformedError("a row has too many cells")
        return {name: np.asarray(column)[:-1] for name, column in result.items()}

    def _diagnosis(self, error: _MalformedError, earlier_samples: int) -> UserError:
        if not error.cause:
            row = self.row(max(0, earlier_samples + error.samples - 1))
            return UserError(f"{row} opens a quote that is never closed")
        width = self._layout.width
        if long := next((row for row in self._rows() if len(row.cells) > width), None):
            return UserError(
                f"row {long.number} has {len(long.cells)} cells, and the table {width}"
            )
        return UserError(f"cannot be read as a table: {error.cause}")

    def _rows(self) -> Iterator[Row]:
        first = self._layout.first_row.number
        return (row for row in self._dialect.rows() if row.number >= first)

    def _row(self, sample: int) -> Row:
        if sample < len(self._layout.head):
            return self._layout.head[sample]
        return next(islice(self._rows(), sample, None), self._layout.first_row)

    def _plain_number(self, cell: str) -> str:
        if self.decimal == ",":
            # This also spoils a number that has a point.
            cell = f"replace(replace({cell}, '.', '?'), ',', '.')"
        return f"TRY_CAST({cell} AS DOUBLE)"

    def _any_number(self, cell: str) -> str:
        # Spreadsheets in Nordic locales write a typographic minus sign.
        cell = f"replace({cell}, '\u2212', '-')"
        decimal = self.decimal or "."
        mark = rf"[{spelling.other_mark(decimal) if self.decimal else ''}\pZ]"
        grouped = rf"\s*[+-]?[1-9]\d{{0,2}}({mark}\d{{3}})+([{decimal}]\d*)?\s*"
        bare = f"regexp_replace({cell}, '{mark}', '', 'g')"
        return self._plain_number(f"if(regexp_full_match({cell}, '{grouped}'), {bare}, {cell})")


def _any_filled(cells: Sequence[str]) -> str:
    return rf"regexp_matches(concat({', '.join(cells)}), '[^\s\pZ\x00]')"
