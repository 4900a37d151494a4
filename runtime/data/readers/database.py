"""DuckDB, which parses CSV and Parquet."""

from __future__ import annotations

from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


def connect() -> DuckDBPyConnection:
    import duckdb

    database = duckdb.connect(config={"temp_directory": ""})
    database.execute("SET enable_progress_bar = false")
    return database


def path_of(file: IO[Any]) -> str:
    """One that also an unnamed file has, and that does not look like a pattern."""
    return f"/proc/self/fd/{file.fileno()}"


def selection(numbers: dict[int, str], words: dict[int, str]) -> str:
    """From each column's expression, the columns `n3` and `w3` of a `Piece`."""
    wanted = [f"coalesce({number}, 'NaN'::DOUBLE) AS n{i}" for i, number in numbers.items()]
    for i, word in words.items():
        # Making a Python string of every number would take longer than all the rest.
        word = f"CASE WHEN isnan(n{i}) THEN {word} END" if i in numbers else word
        wanted.append(f"coalesce({word}, '') AS w{i}")
    return ", ".join(wanted)
