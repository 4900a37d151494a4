"""A described table's medians, scales, categories and words, from the training rows alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from runtime.data.dataset import Dataset
from runtime.data.reading import Reading
from runtime.data.scaling import Scale
from runtime.data.slots import Array
from runtime.data.tables.encoding import Encoding
from runtime.data.tables.layout import DATE_PARTS, Layout, Role
from runtime.data.tables.source import TableSource
from runtime.errors import UserError

LEAST_COUNT = 2  # of a category or word. What is seen once teaches the model about unknown ones
_MEASURED_NUMBERS, _LEAST_MEASURED_ROWS = 1 << 22, 4096
_TAILS = (0.25, 0.1, 0.05, 0.01, 0.0)  # left out of a spread: the first that leaves one
_FARTHEST = 1e6  # spreads from the median, for a training row
_MOST_OF_A_YEAR = 300  # days. Fewer show no seasons, and the day of the year only repeats the date


def still_known(source: TableSource, layout: Layout, reading: Reading) -> Encoding:
    """The stored encoding, less its parts for inputs whose layers have been drawn afresh."""
    stored, kept = reading.table, _kept(source, reading)
    rows = {
        "categories": len(stored.categories) + sum(map(len, stored.categories)),
        "words": 1 + len(stored.words),
    }
    for role in kept:
        lacks_rows = rows.get(role, 0) > (source.inputs[role].limit or 0)
        if lacks_rows or stored.layout.feeding(role) != layout.feeding(role):
            raise UserError(
                f"the spec has other columns or sizes for {source.inputs[role].title} than its "
                "weights were trained on\nhelp: write them as they were, or start afresh with "
                "--reinit '*'"
            )
    return replace(
        stored,
        fills=stored.fills if "numbers" in kept else (),
        bounds=stored.bounds if "numbers" in kept else (),
        categories=stored.categories if "categories" in kept else (),
        words=stored.words if "words" in kept else (),
    )


def learn(
    source: TableSource, layout: Layout, train: Dataset, reading: Reading
) -> tuple[TableSource, Reading]:
    encoding = replace(reading.table, layout=layout)
    new = {role: one for role, one in source.inputs.items() if role not in _kept(source, reading)}
    if "numbers" in new:
        most = max(_LEAST_MEASURED_ROWS, _MEASURED_NUMBERS // layout.width)
        spaced = np.asarray(train.indices[:: -(-len(train) // most)])
        medians, spreads = zip(*map(_robust, source.rows.arrays["numbers"][spaced].T), strict=True)
        encoding = replace(encoding, fills=medians)
        scales = {new["numbers"].name: Scale(0, medians, spreads), **reading.scales}
        reading = replace(reading, scales=scales)
    if layout.dates:
        encoding = replace(encoding, bounds=_date_bounds(source, encoding, train.indices))
    if "categories" in new:
        room = (new["categories"].limit or 0) - len(layout.categories)
        names = list(chain(*source.rows.categories))
        chosen = _commonest(names, counts(source, "categories", train.indices), room)
        columns = np.searchsorted(source.category_starts, chosen, "right") - 1
        own = (
            sorted(names[i] for i in chosen[columns == c]) for c in range(len(layout.categories))
        )
        encoding = replace(encoding, categories=tuple(map(tuple, own)))
    if "words" in new:
        words, room = source.rows.words, (new["words"].limit or 0) - 1
        chosen = _commonest(words, counts(source, "words", train.indices), room)
        encoding = replace(encoding, words=tuple(words[i] for i in chosen))
    return replace(source, encoding=encoding), replace(reading, table=encoding)


def counts(source: TableSource, role: Role, indices: Array | range) -> Array:
    """How often these rows have each of the table's own categories or words."""
    rows, is_words = source.rows, role == "words"
    found = np.zeros(len(rows.words) if is_words else sum(map(len, rows.categories)), np.int64)
    for run in source.runs(len(indices)):
        codes = rows.arrays[role].take(np.asarray(indices[run]), axis=0)
        np.add.at(found, codes[codes > 0] if is_words else codes + source.category_starts, 1)
    return found


def _date_bounds(
    source: TableSource, encoding: Encoding, indices: Array | range
) -> tuple[tuple[float, float], ...]:
    """What these rows and earlier trainings have shown. Beyond that, a network says anything."""
    entries = encoding.layout.date_entries
    fills = np.array(encoding.fills[entries])
    least, most = np.transpose(encoding.bounds) if encoding.bounds else (fills, fills)
    days, of_year = (slice(i, None, len(DATE_PARTS)) for i in (0, 1))
    was_constant = least[of_year] == most[of_year]
    for run in source.runs(len(indices)):
        block = source.rows.arrays["numbers"][np.asarray(indices[run]), entries]
        least = np.fmin(least, np.fmin.reduce(block))
        most = np.fmax(most, np.fmax.reduce(block))
    is_constant = was_constant if encoding.bounds else most[days] - least[days] < _MOST_OF_A_YEAR
    for ends in (least, most):
        np.copyto(ends[of_year], fills[of_year], where=is_constant)
    return tuple(zip(least.tolist(), most.tolist(), strict=True))


def _kept(source: TableSource, reading: Reading) -> list[Role]:
    trained = reading.table.layout
    inputs = source.inputs.items()
    return [role for role, slot in inputs if trained.feeding(role) and not reading.is_open(slot)]


def _commonest(names: Sequence[str], times: Array, room: int) -> Array:
    """Their indices. Names break ties, so that the order of rows does not matter."""
    common = np.flatnonzero(times >= LEAST_COUNT).tolist()
    return np.array(sorted(common, key=lambda i: (-times[i], names[i]))[:room], np.int64)


def _robust(column: Array) -> tuple[float, float]:
    """Its median, and the range of its middle half, or of more where that is one value."""
    present = column[~np.isnan(column)]
    if not len(present):
        return 0.0, 1.0
    median, *ends = np.quantile(present, [0.5, *_TAILS, *(1 - tail for tail in _TAILS)]).tolist()
    spreads = np.subtract(ends[len(_TAILS) :], ends[: len(_TAILS)]).tolist()
    least = max(spreads[-1] / _FARTHEST, float(np.finfo(np.float32).tiny))
    return median, next((one for one in spreads if one > least), max(abs(median), 1.0))
