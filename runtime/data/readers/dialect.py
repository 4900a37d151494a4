"""How a text file is cut into rows and cells."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, dropwhile, islice, pairwise
from pathlib import Path
from statistics import mode
from typing import NamedTuple

from runtime.data.classes import tidy
from runtime.data.readers.numbers import is_one_number, unsigned
from runtime.data.readers.text_files import open_text
from runtime.data.request import Request
from runtime.errors import UserError

HEAD_ROWS = 200
BLANKS = " "  # as a separator, any run of spaces and tabs
_MOST_COLUMNS = 20_000
_JUDGED_CELLS = 50  # of a row
# The comma comes last, because tables with the others often have commas in their numbers.
SEPARATORS = "\t;|,"


class Row(NamedTuple):
    number: int  # as a spreadsheet shows it
    line: int  # the last line of the file that it takes up
    cells: list[str]  # tidied, up to the last that is filled
    size: int  # with the empty cells at its end


@dataclass(frozen=True)
class Dialect:
    path: Path
    encoding: str
    separator: str
    usual_separators: int  # in a line

    @staticmethod
    def detect(path: Path, request: Request) -> Dialect:
        options = request.options
        with open_text(path, options.encoding) as file:
            head = list(islice(filter(str.strip, file), HEAD_ROWS))
        separator = given(options.separator) or _separator(head, request)
        # A stray quote spoils the count by cells, and cells of several lines the count by lines.
        by_lines = [line.count(separator) for line in _evened(head, separator)]
        by_cells = [len(row) - 1 for row in parsed(head, separator)]
        usual = max(mode(counts or [0]) for counts in (by_lines, by_cells))
        return Dialect(path, options.encoding, separator, usual)

    def lines(self) -> Iterator[str]:
        """The file's lines, such that no stray quote takes the rows after it into its cell."""
        return (line for line, _ in self.lines_with_state())

    def lines_with_state(self) -> Iterator[tuple[str, bool]]:
        """With each, whether it ends inside a quoted cell."""
        separator = re.escape(self.separator)
        closed = rf'(?: *"(?:[^"]|"")*+" *|(?! *")[^{separator}]*+)'
        is_whole = re.compile(rf"(?:{closed}{separator})*+{closed}\n?").fullmatch
        is_open = re.compile(rf'(?:{closed}{separator})*+ *"(?:[^"]|"")*+').fullmatch
        is_inside = False
        with open_text(self.path, self.encoding) as file:
            pairs = pairwise(chain(_evened(file, self.separator), [""]))
            for number, (line, following) in enumerate(pairs, 1):
                if '"' not in line or (not is_inside and is_whole(line)):
                    pass
                elif is_inside:
                    is_inside = bool(is_open(f'"{line}'))
                elif self._is_row(line) and (
                    not is_open(line)
                    or ((not following.strip() or self._is_row(following)) and self._lines_are_rows)
                ):
                    line = self._with_literal_quotes(line, number)
                else:
                    is_inside = bool(is_open(line))
                yield line, is_inside

    def rows(self) -> Iterator[Row]:
        """The rows that hold anything."""
        reader = csv.reader(self.lines(), delimiter=self.separator, skipinitialspace=True)
        try:
            for number, raw in enumerate(reader, 1):
                if len(raw) > _MOST_COLUMNS:
                    raise UserError(
                        f"row {number} has {len(raw):,} cells, and the limit is "
                        f"{_MOST_COLUMNS:,}; use a .npz or .npy file for samples this large"
                    )
                cells = [tidy(cell) for cell in raw]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield Row(number, reader.line_num, cells, len(raw))
        except csv.Error as error:
            raise UserError(f"line {reader.line_num}: {error}; is a quote left open?") from error

    @cached_property
    def _lines_are_rows(self) -> bool:
        """Whether, below any title, no line is only the part of a row."""
        with open_text(self.path, self.encoding) as file:
            lines = _evened(filter(str.strip, file), self.separator)
            are_short = (line.count(self.separator) < self.usual_separators for line in lines)
            return not any(dropwhile(bool, are_short))

    def _is_row(self, line: str) -> bool:
        """Prose in a quoted cell may have as many commas as a row, but seldom a number too."""
        cells = line.split(self.separator)
        has_number = any(is_one_number(cell.strip()) for cell in cells)
        return len(cells) == self.usual_separators + 1 and (self.separator == "\t" or has_number)

    def _with_literal_quotes(self, line: str, number: int) -> str:
        # Many programs that write tabs never quote a cell, so there a quote is only a character.
        if self.separator != "\t":
            raise UserError(
                f"row {number} has a quote that does not enclose its cell; "
                'write such a cell as "a ""quoted"" word"'
            )
        cells = line.rstrip("\n").split("\t")
        quoted = (
            cell if re.fullmatch(r'"([^"]|"")*"', cell) else '"{}"'.format(cell.replace('"', '""'))
            for cell in cells
        )
        return "\t".join(quoted) + "\n"


def given(option: str | None) -> str | None:
    separator = "\t" if option in ("tab", "\\t") else option
    if separator is not None and not re.fullmatch(r'(?!["\r\n\0])[\0-\x7f]', separator):
        raise UserError(f"--separator takes one ASCII character, or 'tab', not {option!r}")
    return separator


def _evened(lines: Iterable[str], separator: str) -> Iterable[str]:
    return (" ".join(line.split()) + "\n" for line in lines) if separator == BLANKS else lines


def _separator(head: Sequence[str], request: Request) -> str:
    """The one that gives rows of numbers of one width. A column of text may hold the others."""
    takes_one_column = sum(map(request.elements, request.signature.inputs)) == 1
    if takes_one_column and not request.targets and "," not in "".join(head[:1]):
        with_commas = [line for line in head if "," in line]
        if all(is_one_number(line.strip()) for line in with_commas) and with_commas:
            return ";"
    fits = {one: fit for one in SEPARATORS if (fit := _fit(head, one))}
    best = max(fits, key=fits.__getitem__, default=",")
    if (best not in fits or not fits[best][0]) and (blanks := _fit(head, BLANKS)) and blanks[0]:
        # A lone column may have spaces between its thousands, and texts may have numbers in them.
        # One odd row may be a title, unless the other separator finds none.
        is_less_even = best in fits and blanks[1] < fits[best][1] - bool(fits[best][1])
        return best if is_less_even or (takes_one_column and not request.targets) else BLANKS
    return best


def parsed(head: Sequence[str], separator: str) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows += csv.reader(_evened(head, separator), delimiter=separator, skipinitialspace=True)
    return rows


def _fit(head: Sequence[str], separator: str) -> tuple[bool, int, float] | None:
    """Whether it finds numbers, how many rows have the usual width, and the share of numbers."""
    rows = parsed(head, separator)
    tail = rows[len(rows) // 2 :]
    if 2 * sum(len(row) > 1 for row in tail) <= len(tail):
        return None
    width = mode(map(len, tail))
    cells = [cell.strip() for row in tail for cell in row[:_JUDGED_CELLS]]
    share = sum(is_one_number(unsigned(cell)[0]) for cell in cells) / len(cells)
    return share > 0, sum(len(row) == width for row in rows) - len(rows), share
