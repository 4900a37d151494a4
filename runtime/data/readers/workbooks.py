"""A sheet of a workbook, as the CSV file that it would be saved as.

So titles, headers and empty rows are found as in any table, and rows keep their numbers.
"""

from __future__ import annotations

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from runtime.data.options import Options
from runtime.data.readers.database import path_of
from runtime.data.request import listed, suggestion
from runtime.errors import UserError

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


class Sheet(NamedTuple):
    path: Path
    options: Options  # to read it with
    part: str  # which one it is, if the workbook has others


@contextmanager
def saved(path: Path, options: Options) -> Iterator[Sheet]:
    """The one that the options name, or else the first that can be seen and holds anything."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            names = book.sheet_names
            if options.sheet is not None and options.sheet not in names:
                raise UserError(
                    f"there is no sheet {options.sheet!r}{suggestion(options.sheet, names)}; "
                    f"the sheets are {listed(names)}"
                )
            shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
            chosen = [options.sheet] if options.sheet else shown
            sheets = (book.get_sheet_by_name(name, load_merged_cells=False) for name in chosen)
            if (sheet := next((one for one in sheets if one.height), None)) is None:
                raise UserError("the table is empty")
            rows = sheet.to_python(skip_empty_area=False)
    except CalamineError as error:
        raise UserError(f"cannot be read as a workbook: {error}") from error
    with TemporaryFile("w", encoding="utf-8", newline="") as copy:
        csv.writer(copy, lineterminator="\n").writerows(map(_written, row) for row in rows)
        copy.flush()
        del rows
        part = f"sheet {sheet.name!r} of {len(names)}" if len(names) > 1 else ""
        yield Sheet(Path(path_of(copy)), replace(options, separator=",", encoding="utf-8"), part)


def _written(cell: object) -> object:
    """A workbook has no whole numbers, and the id 7 is not to be 7.0."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e16 else cell
