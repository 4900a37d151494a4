"""A Parquet file's table, read by DuckDB."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from runtime.data.classes import tidy
from runtime.data.readers import database
from runtime.data.readers.heading import Heading
from runtime.data.readers.pieces import Piece, Table
from runtime.data.readers.records import Records
from runtime.errors import UserError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

SUFFIXES = (".parquet", ".pq")
_PIECE = 1 << 22  # cells
_FILE = "read_parquet($path, hive_partitioning = false)"
_NESTED = ("list", "array", "struct", "map")
_NUMERIC = ("int", "integer", "float", "double", "decimal", "boolean")  # how their names end


@contextmanager
def opened(path: Path) -> Iterator[ParquetTable]:
    import duckdb

    with path.open("rb") as file, database.connect() as connection:
        connection.execute("SET TimeZone = 'UTC'")
        try:
            yield ParquetTable(connection, database.path_of(file))
        except duckdb.Error as error:
            cause = str(error).splitlines()[0].replace(database.path_of(file), path.name)
            raise UserError(f"cannot be read as Parquet: {cause}") from error


class ParquetTable(Table):
    """Queries call its columns by their place, as in `#3`, so no name becomes SQL."""

    def __init__(self, connection: DuckDBPyConnection, path: str) -> None:
        self._connection, self._path = connection, path
        described = self._run(f"SELECT * FROM {_FILE} LIMIT 0").description
        names = [tidy(one[0]) for one in described]
        self._types = [str(one[1].id) for one in described]
        ((self._count,),) = self._run(f"SELECT count(*) FROM {_FILE}").fetchall()
        if not self._count:
            raise UserError("the table has no rows")
        indices = (i for i, name in enumerate(names) if name.startswith("__index_level_"))
        super().__init__(Heading(names, len(names), frozenset(indices)))
        self.nested = frozenset(i for i, kind in enumerate(self._types) if kind in _NESTED)

    def pieces(self, numbers: Sequence[int], words: Sequence[int]) -> Iterator[Piece]:
        wanted = database.selection(
            {i: self._number(i, i in words) for i in numbers}, {i: _text(i) for i in words}
        )
        step = max(1, _PIECE // len({*numbers, *words}))
        for first in range(0, self._count, step):
            result = self._rows(wanted, first, step).fetchnumpy()
            yield Piece(
                {i: np.asarray(result[f"n{i}"]) for i in numbers},
                {i: np.asarray(result[f"w{i}"]) for i in words},
            )

    def row(self, sample: int) -> str:
        return f"row {sample + 1}"

    def cell(self, sample: int, column: int) -> str:
        return str(self._rows(_text(column), sample, 1).fetchall()[0][0] or "")

    def records(self) -> Records:
        """All of it in memory, with its lists as they are."""
        cells = (f"#{i + 1}" if i in self.nested else _text(i) for i in range(self.heading.width))
        rows = self._rows(", ".join(cells), 0, self._count).fetchall()
        columns = [[_as_list(cell) for cell in column] for column in zip(*rows, strict=True)]
        return Records(self.heading, columns, range(1, self._count + 1), decimal=".")

    def _number(self, column: int, has_words: bool) -> str:
        if self._types[column].endswith(_NUMERIC):
            return f"#{column + 1}::DOUBLE"
        return "NULL" if has_words else f"TRY_CAST({_text(column)} AS DOUBLE)"

    def _rows(self, wanted: str, first: int, count: int) -> DuckDBPyConnection:
        source = _FILE.replace(")", ", file_row_number = true)")
        rows = f"file_row_number >= {first} AND file_row_number < {first + count}"
        return self._run(f"SELECT {wanted} FROM {source} WHERE {rows}")

    def _run(self, query: str) -> DuckDBPyConnection:
        return self._connection.execute(query, {"path": self._path})


def _text(column: int) -> str:
    return f"#{column + 1}::VARCHAR"


def _as_list(cell: Any) -> Any:
    """DuckDB gives a list of fixed size as a tuple."""
    return list(cell) if isinstance(cell, tuple) else cell
