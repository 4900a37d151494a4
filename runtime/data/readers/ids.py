"""The columns that `predict --id` copies beside its predictions."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from runtime.data.dataset import Dataset
from runtime.data.options import Options
from runtime.data.readers.finder import Finder
from runtime.data.readers.pieces import Table
from runtime.data.readers.records import Records
from runtime.data.spool import Strings


def with_ids(dataset: Dataset, table: Table | Records, options: Options) -> Dataset:
    def cells(column: int) -> Iterable[Iterable[str]]:
        if isinstance(table, Records):
            return [map(str.strip, table.words(column))]
        return (map(str.strip, piece.words[column]) for piece in table.pieces([], [column]))

    columns = Finder(table.names).option("--id", options.id)
    return replace(dataset, ids={table.names[i]: Strings(cells(i)) for i in columns})
