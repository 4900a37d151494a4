"""The cells of a text file's table, read in bulk by DuckDB."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import IO

import numpy as np

from runtime.data.readers import numbers as spelling
from runtime.data.readers.dialect import BLANKS, Dialect, Row
from runtime.data.readers.heading import title
from runtime.data.readers.layout import Layout, doubtful_header
from runtime.data.readers.numbers import is_number
from runtime.data.readers.text_files import open_text
from runtime.data.request import Request
from runtime.data.signature import Array
from runtime.errors import UserError

_CHUNK = 1 << 20  # characters
_QUERY = """
    SELECT {wanted}, CASE WHEN {has_number} THEN true ELSE {filled} END AS filled,
        CASE WHEN {spare} IS NULL THEN false ELSE {overlong} END AS overlong
    FROM read_csv(
        $path, columns = $columns, delim = $separator, quote = '"', escape = '"',
        header = false, auto_detect = false, null_padding = true, parallel = false,
        compression = 'none', hive_partitioning = false
    )
"""


class TextCells:
    """`body` is a file with no name, so that nothing is left of it however the process ends.

    The copy there spares DuckDB other encodings, mixed line ends, and names that look like globs.
    """

    gaps: Sequence[int] = ()  # the sample that follows each empty row

    def __init__(
        self,
        body: IO[str],
        dialect: Dialect,
        layout: Layout,
        decimal: str,
        names: Sequence[str],
        request: Request,
    ) -> None:
        self._body, self._dialect, self._layout = body, dialect, layout
        self._decimal, self._names, self._request = decimal, names, request
        self._lines_if_quoted = 0
        if dialect.separator == BLANKS or layout.width == 1:
            self._copy_by_line()
        else:
            self._copy_in_bulk()

    def read(self, numbers: Sequence[int], words: Sequence[int]) -> dict[int, Array]:
        wanted = {i: self._plain_number(f"c{i}") for i in numbers}
        wanted |= {i: f"coalesce(c{i}, '')" for i in words}
        values = self._select(wanted, numbers)
        # Few tables have such spellings, and looking for them in every cell would be slow.
        if odd := [i for i in numbers if np.isnan(values[i]).any()]:
            values |= self._select({i: self._any_number(f"c{i}") for i in odd}, odd)
        return values

    def first(self, column: int) -> str:
        return "".join(self._layout.first_row.cells[column : column + 1])

    def place(self, sample: int, column: int) -> str:
        return f"row {self._row(sample).number}, {title(self._names, column)}"

    def mistake(self, sample: int, column: int, wanted: str) -> UserError:
        row = self._row(sample)
        cell = row.cells[column] if column < len(row.cells) else ""
        problem = f"{cell[:60]!r} is not {wanted}" if cell else "the cell is empty"
        other_marks = rf"[{spelling.other_mark(self._decimal or '.')}\s]"
        if spelling.is_either(cell) and not self._decimal and "," in cell:
            problem = spelling.in_doubt(cell)
        elif is_number(cell) and re.search(other_marks, cell):
            problem += "; give the table's decimal mark with --decimal, and write all numbers so"
        elif not any(map(is_number, row.cells)):
            problem += "; a table has one row of column names, and only samples below it"
        elif sample == 0 and self._layout.header is None:
            problem += "; if this row names the columns, pass --header"
        elif sample == 0 and cell.isalpha() and cell.lower() not in ("nan", "inf", "infinity"):
            problem += "; name a column of text with --label, or leave it out with --ignore"
        return UserError(f"{self.place(sample, column)}: {problem}")

    def check_labels(self, labels: Sequence[str], known: Sequence[str]) -> None:
        """In `2019,2020,species`, only a label that never comes again gives the header away."""
        is_guessed = self._layout.header is None and self._request.options.header is None
        if is_guessed and not known and not is_number(labels[0].strip()):
            others = set(labels[1:])
            if labels[0] not in others and len(labels) > 2 * len(others):
                raise doubtful_header(self._layout.first_row)

    def _copy_in_bulk(self) -> None:
        lines, has_quotes = 0, False
        with open_text(self._dialect.path, self._dialect.encoding) as file:
            deque(islice(file, self._layout.skipped_lines), 0)
            for chunk in iter(partial(file.read, _CHUNK), ""):
                lines, has_quotes = lines + chunk.count("\n"), has_quotes or '"' in chunk
                self._body.write(chunk)
                is_unended = not chunk.endswith("\n")
        self._lines_if_quoted = has_quotes * (lines + is_unended)
        self._end_body()

    def _copy_by_line(self) -> None:
        self._lines_if_quoted = 0
        self._body.seek(0)
        self._body.truncate()
        lines: Iterator[str] = islice(self._dialect.lines(), self._layout.skipped_lines, None)
        if self._layout.width == 1:
            # DuckDB passes over an empty line, which here is a row with an empty cell.
            lines = (line if line.strip() else '""\n' for line in lines)
        self._body.writelines(lines)
        self._end_body()

    def _end_body(self) -> None:
        """With an overlong row. A quote that is never closed swallows this mark with the rest."""
        self._body.write(f"\n{self._dialect.separator * self._layout.width}end\n")
        self._body.flush()

    def _select(self, wanted: dict[int, str], numbers: Sequence[int]) -> dict[int, Array]:
        result = None
        if self._lines_if_quoted:
            with suppress(UserError):
                result = self._query(wanted, numbers)
            # With fewer rows than lines, a stray quote may have joined some.
            if result is None or len(result["filled"]) < self._lines_if_quoted:
                self._copy_by_line()
                result = None
        result = result or self._query(wanted, numbers)
        filled = result["filled"]
        count = int(np.count_nonzero(filled))
        samples = slice(count) if filled[:count].all() else filled
        if self._request.purpose == "predict" and samples is filled:
            following = np.cumsum(filled)[~filled]
            self.gaps = following[following < count].tolist()
        return {index: result[f"v{index}"][samples] for index in wanted}

    def _query(self, wanted: dict[int, str], numbers: Sequence[int]) -> dict[str, Array]:
        import duckdb

        cells = [f"c{index}" for index in range(self._layout.width + 1)]
        query = _QUERY.format(
            wanted=", ".join(f"{expression} AS v{i}" for i, expression in wanted.items()),
            has_number=f"NOT isnan(v{numbers[0]})" if numbers else "false",
            filled=_any_filled(cells),
            spare=cells[-1],
            overlong=_any_filled(cells[-1:]),
        )
        arguments = {
            "path": f"/proc/self/fd/{self._body.fileno()}",
            "columns": dict.fromkeys(cells, "VARCHAR"),
            "separator": self._dialect.separator,
        }
        try:
            with duckdb.connect(config={"temp_directory": ""}) as database:
                database.execute("SET enable_progress_bar = false")
                result = database.execute(query, arguments).fetchnumpy()
        except duckdb.Error as error:
            self._refuse_overlong_rows()
            cause = "; ".join(line[:120] for line in str(error).splitlines()[1:3]) or error
            raise UserError(f"cannot be read as a table: {cause}") from error
        overlong = np.asarray(result["overlong"])
        if overlong[:-1].any():
            self._refuse_overlong_rows()
        if not overlong[-1:].any():
            row = self._row(max(0, int(np.count_nonzero(result["filled"])) - 1))
            raise UserError(f"row {row.number} opens a quote that is never closed")
        return {name: np.asarray(column)[:-1] for name, column in result.items()}

    def _rows(self) -> Iterator[Row]:
        first = self._layout.first_row.number
        return (row for row in self._dialect.rows() if row.number >= first)

    def _row(self, sample: int) -> Row:
        return next(islice(self._rows(), sample, None), self._layout.first_row)

    def _refuse_overlong_rows(self) -> None:
        for row in self._rows():
            if len(row.cells) > self._layout.width:
                raise UserError(
                    f"row {row.number} has {len(row.cells)} cells, "
                    f"and the table {self._layout.width}"
                )

    def _plain_number(self, cell: str) -> str:
        if self._decimal == ",":
            # This also spoils a number that has a point.
            cell = f"replace(replace({cell}, '.', '?'), ',', '.')"
        return f"coalesce(TRY_CAST({cell} AS DOUBLE), 'NaN'::DOUBLE)"

    def _any_number(self, cell: str) -> str:
        # Spreadsheets in Nordic locales write a typographic minus sign.
        cell = f"replace({cell}, '\u2212', '-')"
        decimal = self._decimal or "."
        mark = rf"[{spelling.other_mark(decimal) if self._decimal else ''}\pZ]"
        grouped = rf"\s*[+-]?[1-9]\d{{0,2}}({mark}\d{{3}})+([{decimal}]\d*)?\s*"
        bare = f"regexp_replace({cell}, '{mark}', '', 'g')"
        return self._plain_number(f"if(regexp_full_match({cell}, '{grouped}'), {bare}, {cell})")


def _any_filled(cells: Sequence[str]) -> str:
    return rf"regexp_matches(concat({', '.join(cells)}), '[^\s\pZ\x00]')"
