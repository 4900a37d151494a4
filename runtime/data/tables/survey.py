"""What a table's columns hold, for writing a spec that describes them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runtime.data import classes
from runtime.data.options import Options
from runtime.data.readers import blaming, require_readable, table_files
from runtime.data.readers.columns import TARGET_NAMES
from runtime.data.readers.finder import Finder
from runtime.data.readers.pieces import Table
from runtime.data.reading import Reading
from runtime.data.request import listed
from runtime.data.slots import Array
from runtime.data.survey import Survey, check_classes, to_classify
from runtime.data.tables import learning, values
from runtime.data.tables.collecting import Collected, Wanted, collect
from runtime.data.tables.encoding import Encoding
from runtime.data.tables.kinds import Kind, Verdict, judge
from runtime.data.tables.layout import DATE_PARTS, Layout
from runtime.data.tables.parsing import Parser
from runtime.data.tables.samples import require_labelled, unlabelled_notes
from runtime.data.tables.source import TableSource
from runtime.errors import UserError

_JUDGED_CELLS, _LEAST_JUDGED_ROWS = 1 << 20, 4096
_MOST_CATEGORIES, _MOST_WORDS, _MOST_WORDS_PER_TEXT = 50_000, 20_000, 64
_MOST_NUMBERED_CLASSES = 1000
_LEAST_GAPS = 3  # fewer teach nothing about what a missing cell means


class Column(NamedTuple):
    name: str
    kind: Kind
    distinct: int  # values; of numbers, dates and texts in a large table, among some of its rows
    missing: float  # the share of rows


@dataclass(frozen=True)
class TableSurvey(Survey):
    columns: tuple[Column, ...] = ()  # those that are read, in the table's order
    reasons: Mapping[str, str] = field(default_factory=dict)  # for each that is left out
    layout: Layout = field(default_factory=Layout)
    category_rows: int = 0  # that the embeddings need
    word_rows: int = 0
    words_per_text: int = 0
    notes: tuple[str, ...] = ()


def survey_table(
    path: str | PathLike[str],
    label: str | None = None,
    ignore: str | None = None,
    options: Options | None = None,
) -> TableSurvey:
    """As `survey`. It reads the whole table as `train` will, and refuses what that would."""
    path, options = Path(path), replace(options or Options(), label=label, ignore=ignore)
    with blaming(path):
        require_readable(path)
        if path.suffix.lower() not in table_files.SUFFIXES:
            raise UserError("a table is a .csv, .tsv, .data, .jsonl, .parquet or .xlsx file")
        with table_files.opened(path, to_classify(options)) as table:
            return _survey(table, options)


def _survey(table: Table, options: Options) -> TableSurvey:
    names, finder = table.names, Finder(table.names)
    reasons = dict.fromkeys(table.heading.unused, "it has no name")
    reasons |= dict.fromkeys(table.nested, "it holds lists")
    reasons |= dict.fromkeys(finder.option("--ignore", options.ignore), "as asked")
    free = [i for i in range(len(names)) if i not in reasons]
    label, notes = _label(finder, free, options)
    reasons.pop(label, None)
    some, count = some_rows(table, sorted({*free, label}))
    verdicts = {i: judge(names[i], some[i].tolist(), count) for i in free if i != label}
    _refuse_names_among_rows(table, verdicts, options)
    reasons |= {i: one.reason for i, one in verdicts.items() if not one.kind}
    kinds = {i: one.kind for i, one in verdicts.items() if one.kind}
    if not kinds:
        causes = "".join(f"\n  {names[i]!r}: {reasons[i]}" for i in sorted(reasons)[:12])
        raise UserError(f"no column beside the label {names[label]!r} can be learned from{causes}")
    finder.refuse_repeats([*kinds, label])

    are_numbers, are_classes = _label_kind(some[label])
    wanted = _wanted(names, verdicts, some)
    wanted = replace(wanted, labels=[label]) if are_classes else replace(wanted, amounts=[label])
    table.settle_decimal([*wanted.of(wanted.layout.numbers), *wanted.amounts])
    parser = Parser(table, wanted.layout.missing, Reading(), options)
    parser.strays = {i: set(verdicts[i].strays) for i in kinds}
    rows = collect(table, wanted, parser)
    if strays := tuple(sorted(set().union(*parser.strays.values()))):
        wanted = replace(wanted, layout=replace(wanted.layout, missing=strays))
        own = listed((names[i] for i in kinds if parser.strays[i]), 4)
        notes.append(f"{listed(strays)}, found among the values of {own}, will be read as missing")
    require_labelled(rows, table)
    notes += unlabelled_notes(rows, table) + list(parser.notes.values())
    notes += [f"the table is {table.part}; --sheet names another"] * bool(table.part)
    found = TableSurvey(
        "table",
        len(rows),
        label=names[label],
        are_numbers=are_numbers,
        left_out=tuple(names[i] for i in sorted(reasons)),
        reasons={names[i]: reasons[i] for i in sorted(reasons)},
        words_per_text=wanted.words_per_text,
        notes=tuple(notes),
    )
    if are_classes:
        labels = rows.targets[label].tolist()
        table.check_labels(labels, ())
        found = replace(found, classes=classes.names_among(labels))
        if not are_numbers and not found.labels_seldom_repeat:
            check_classes(labels, options, lambda row: table.place(rows.sample_of(row), label))
    return _with_counts(found, rows, wanted, kinds, some)


def _label(finder: Finder, free: Sequence[int], options: Options) -> tuple[int, list[str]]:
    if given := finder.option("--label", options.label):
        if len(given) > 1:
            raise UserError(f"--label names {len(given)} columns; give one")
        return given[0], []
    called = [i for i in free if finder.names[i].casefold() in TARGET_NAMES]
    if len(called) > 1 or not free:
        choices = listed(finder.names[i] for i in called or range(len(finder.names)))
        raise UserError(f"the target could be among {choices}; name it with --label")
    label, why = (called[0], "the column") if called else (free[-1], "the last column,")
    return label, [f"the label is {why} {finder.names[label]!r}; --label names another"]


def some_rows(table: Table, columns: Sequence[int]) -> tuple[dict[int, Array], int]:
    """Of most tables all, and the count of all. Drawn by lot, since rows may be sorted or cycle."""
    most = max(_LEAST_JUDGED_ROWS, _JUDGED_CELLS // len(columns))
    some, count = {i: np.empty(0, object) for i in columns}, 0
    random, lots = np.random.default_rng(0), np.empty(0)
    for piece in table.pieces([], columns):
        count += (new := len(piece.words[columns[0]]))
        lots = np.concatenate([lots, random.random(new)])
        kept = lots <= (np.partition(lots, most)[most] if len(lots) > most else 1)
        some = {i: np.concatenate([some[i], piece.words[i]])[kept] for i in columns}
        lots = lots[kept]
    return some, count


def _refuse_names_among_rows(
    table: Table, verdicts: Mapping[int, Verdict], options: Options
) -> None:
    """They would pass for missing cells."""
    is_guessed = table.heading.header is None and options.header is None
    for column, verdict in verdicts.items():
        if table.names[column] in verdict.strays:
            raise UserError("the header comes again among the rows; leave only the first")
        if is_guessed and table.first(column) in verdict.strays:
            raise UserError(
                f"{table.row(0)} could be column names or a sample; say which with --header or "
                "--no-header"
            )
    numeric = [column for column, verdict in verdicts.items() if verdict.kind == "numbers"]
    if (
        2 * sum(table.first(i) in verdicts[i].strays for i in numeric if verdicts[i].strays)
        > len(numeric) + 1
    ):
        raise UserError(
            f"{table.row(0)} has words where the other rows have numbers; a table has one row of "
            "column names, and only samples below it"
        )


def _label_kind(cells: Array) -> tuple[bool, bool]:
    """Whether they are numbers, and whether they could be classes."""
    written = [cell.strip() for cell in set(cells.tolist())]
    filled = [cell for cell in written if cell.casefold() not in values.NO_LABEL]
    amounts = list(filter(values.is_amount, filled))
    # Among many numbers a word is a slip, and the reader will say where it is.
    if len(amounts) < len(filled) and len(amounts) <= max(20, 0.9 * len(filled)):
        return False, True
    are_whole = all(classes.name_of(cell).lstrip("+-").isdecimal() for cell in filled)
    return True, are_whole and len(filled) <= _MOST_NUMBERED_CLASSES


def _wanted(
    names: Sequence[str], verdicts: Mapping[int, Verdict], some: Mapping[int, Array]
) -> Wanted:
    read = {i: one for i, one in verdicts.items() if one.kind}
    lists: dict[str, list[str]] = {}
    for column, verdict in read.items():
        lists.setdefault(str(verdict.kind), []).append(names[column])
    lists["missing"] = sorted({word for one in read.values() for word in one.strays})
    texts = [some[i][:: len(some[i]) // 2000 + 1] for i in read if read[i].kind == "texts"]
    sizes = (np.quantile([len(values.words_of(cell)) for cell in own], 0.99) for own in texts)
    words_per_text = min(int(max(sizes, default=-1)) + 1, _MOST_WORDS_PER_TEXT)
    return Wanted(Layout.of(lists), {names[i]: i for i in read}, words_per_text)


def _with_counts(
    found: TableSurvey,
    rows: Collected,
    wanted: Wanted,
    kinds: Mapping[int, Kind],
    some: Mapping[int, Array],
) -> TableSurvey:
    layout, source, everything = wanted.layout, TableSource(rows, {}, {}, Encoding()), len(rows)
    gaps: dict[str, int] = {}
    distinct = {name: len(set(some[i].tolist())) for name, i in wanted.places.items()}
    if layout.width:
        numbers = rows.arrays["numbers"]
        each = np.sum([np.isnan(numbers[run]).sum(axis=0) for run in source.runs(everything)], 0)
        parts = zip(layout.parts, each.tolist(), strict=True)
        gaps = {name: count for (name, part), count in parts if part not in DATE_PARTS[1:]}
        layout = replace(layout, gaps=tuple(name for name in gaps if gaps[name] >= _LEAST_GAPS))
    if layout.categories:
        times = learning.counts(source, "categories", range(everything))
        common = min(int(np.count_nonzero(times >= learning.LEAST_COUNT)), _MOST_CATEGORIES)
        found = replace(found, category_rows=len(layout.categories) + max(common, 1))
        columns = zip(layout.categories, rows.categories, source.category_starts, strict=True)
        for name, own, start in columns:
            distinct[name] = len(own) - ("" in own)
            gaps[name] = int(times[start + own.index("")]) if "" in own else 0
    if layout.texts:
        times = learning.counts(source, "words", range(everything))
        common = min(int(np.count_nonzero(times >= learning.LEAST_COUNT)), _MOST_WORDS)
        found = replace(found, word_rows=1 + max(common, 1))
        empty = np.count_nonzero(rows.arrays["words"][:, :, 0] == 0, axis=0).tolist()
        gaps |= zip(layout.texts, empty, strict=True)
    read = wanted.places.items()
    described = (
        Column(name, kinds[i], distinct[name], gaps[name] / everything) for name, i in read
    )
    return replace(found, columns=tuple(described), layout=layout)
