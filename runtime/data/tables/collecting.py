"""One pass over a table, which leaves its rows as numbers, in memory or on disk."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from runtime.data.readers.pieces import Piece, Table, Words, codes_of, numbering, side_by_side
from runtime.data.slots import Array
from runtime.data.spool import Spool
from runtime.data.tables import dates, values
from runtime.data.tables.layout import Layout, Role
from runtime.data.tables.parsing import Parser, distinct


@dataclass(frozen=True)
class Wanted:
    layout: Layout
    places: Mapping[str, int]  # of its columns in the table
    words_per_text: int = 0
    amounts: Sequence[int] = ()  # the columns of targets that are numbers
    labels: Sequence[int] = ()  # and of those that may be names
    classes: Collection[str] = ()  # that are known, and so no word for a missing label

    def of(self, *lists: Sequence[str]) -> list[int]:
        return [self.places[name] for name in chain(*lists)]


@dataclass(frozen=True, eq=False)
class Collected:
    """Categories and words go by their place in the table's own lists, for now.

    numbers     f64[rows, width], with NaN where one is missing
    categories  i32[rows, columns]
    words       i32[rows, columns, words_per_text]; the first of the list is "", for padding
    """

    arrays: Mapping[Role, Array]
    categories: Sequence[Sequence[str]]  # of each column
    words: Sequence[str]
    targets: Mapping[int, Array]  # by column, as numbers or strings
    unlabelled: Array = field(repr=False)  # the table's samples that are left out

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def sample_of(self, row: int) -> int:
        """The table's."""
        kept_before = self.unlabelled - np.arange(len(self.unlabelled))
        return row + int(np.searchsorted(kept_before, row, "right"))


def collect(table: Table, wanted: Wanted, parser: Parser) -> Collected:
    layout, inputs = wanted.layout, _Inputs(wanted, parser)
    amounts = {column: Spool(np.float64) for column in wanted.amounts}
    labels, unlabelled = {column: Words() for column in wanted.labels}, Spool(np.int64)
    no_label = values.NO_LABEL.difference(map(values.category_of, wanted.classes))
    written = [*wanted.of(layout.columns), *amounts, *labels]
    for piece in table.pieces([*wanted.of(layout.numbers), *amounts], written):
        count = len(piece.words[written[0]])
        targets = {column: parser.amounts(piece, column) for column in amounts}
        lacks_label = np.zeros(count, bool)
        for numbers in targets.values():
            lacks_label |= np.isnan(numbers)
        for column in labels:
            cells, codes = distinct(piece.words[column])
            lacks_label |= np.array([cell.casefold() in no_label for cell in cells], bool)[codes]
        kept = ~lacks_label if lacks_label.any() else slice(None)
        inputs.append(piece, kept)
        for column, spool in amounts.items():
            spool.append(targets[column][kept])
        for column, words in labels.items():
            words.append(piece.words[column][kept])
        unlabelled.append(parser.first_sample + np.flatnonzero(lacks_label))
        parser.first_sample += count
    return Collected(
        {role: spool.finish() for role, spool in inputs.spools.items()},
        list(map(list, inputs.categories)),
        list(inputs.words),
        {i: one.finish() for i, one in amounts.items()}
        | {i: one.finish() for i, one in labels.items()},
        unlabelled.finish(),
    )


class _Inputs:
    def __init__(self, wanted: Wanted, parser: Parser) -> None:
        self._wanted, self._parser, layout = wanted, parser, wanted.layout
        spools: dict[Role, Spool] = {
            "numbers": Spool(np.float64, layout.width),
            "categories": Spool(np.int32, len(layout.categories)),
            "words": Spool(np.int32, len(layout.texts), wanted.words_per_text),
        }
        self.spools = {role: spool for role, spool in spools.items() if layout.feeding(role)}
        self.categories = [numbering() for _ in layout.categories]
        self.words = numbering()
        codes_of([""], self.words)

    def append(self, piece: Piece, kept: Array | slice) -> None:
        readers = {"numbers": self._numbers, "categories": self._categories, "words": self._words}
        for role, spool in self.spools.items():
            spool.append(readers[role](piece)[kept])

    def _numbers(self, piece: Piece) -> Array:
        parser, layout, places = self._parser, self._wanted.layout, self._wanted.places
        plain = {name: parser.amounts(piece, places[name]) for name in layout.numbers}
        plain |= {name: parser.flags(piece, places[name]) for name in layout.flags}
        moments = parser.moments(piece, self._wanted.of(layout.dates))
        by_name = plain | dict(zip(layout.dates, moments, strict=True))
        gaps = (np.isnan(by_name[name]).astype(np.float64) for name in layout.gaps)
        return side_by_side([*plain.values(), *chain(*map(dates.parts_of, moments)), *gaps])

    def _categories(self, piece: Piece) -> Array:
        columns, places = [], self._wanted.of(self._wanted.layout.categories)
        for column, numbers in zip(places, self.categories, strict=True):
            cells, codes = distinct(piece.words[column])
            names = ["" if n in self._parser.missing else n for n in map(values.category_of, cells)]
            columns.append(codes_of(names, numbers).take(codes))
        return side_by_side(columns)

    def _words(self, piece: Piece) -> Array:
        columns, most = [], self._wanted.words_per_text
        for column in self._wanted.of(self._wanted.layout.texts):
            cells, codes = distinct(piece.words[column])
            bags = np.zeros((len(cells), most), np.int32)
            for bag, cell in zip(bags, cells, strict=True):
                if cell.casefold() not in self._parser.missing:
                    own = values.words_of(cell)[:most]
                    bag[: len(own)] = codes_of(own, self.words)
            columns.append(bags[codes])
        return np.stack(columns, axis=1)
