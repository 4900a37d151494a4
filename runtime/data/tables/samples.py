"""A described table as a data set."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from runtime.data.arrays import checked_arrays, strata
from runtime.data.dataset import Dataset, Feeds
from runtime.data.readers import columns as naming
from runtime.data.readers.finder import Finder
from runtime.data.readers.heading import names_of
from runtime.data.readers.labels import left_out
from runtime.data.readers.pieces import Table
from runtime.data.readers.table import read_feeds
from runtime.data.reading import Reading
from runtime.data.request import Request, Samples, listed
from runtime.data.slots import Array, axis_size
from runtime.data.tables import learning, values
from runtime.data.tables.collecting import Collected, Wanted, collect
from runtime.data.tables.encoding import Encoding
from runtime.data.tables.parsing import Parser, distinct
from runtime.data.tables.source import Forgetting, TableSource
from runtime.errors import UserError


def read(table: Table, request: Request, given: Feeds | None = None) -> Samples:
    """`given` are the targets, where they are not in the table."""
    signature, layout = request.signature, request.signature.data.layout
    inputs = layout.roles(signature.inputs)
    own = request if given is None else replace(request, signature=signature.without_loss())
    places, targets = _columns(table, own)
    named = [targets[slot.name][0] for slot in own.targets if own.about(slot).takes_one_class]
    wanted = Wanted(
        layout,
        places,
        axis_size(inputs["words"].shape[1], {}) if "words" in inputs else 0,
        [column for column in chain(*targets.values()) if column not in named],
        named,
        [name for one in request.reading.targets.values() for name in one.classes],
    )
    table.settle_decimal([*wanted.of(layout.numbers), *wanted.amounts])
    parser = Parser(table, layout.missing, request.reading, request.options)
    rows = collect(table, wanted, parser)
    require_labelled(rows, table)
    table.decimal = parser.decimal
    labels = _Targets(table, rows)
    feeds, reading = read_feeds(labels, naming.of_targets(table.names, targets, own), own)
    source = TableSource(rows, inputs, _checked(given or feeds, len(rows), request), Encoding())
    reading = _with_findings(reading, source, table, parser, request)
    if request.purpose == "train":
        reading = replace(reading, table=parser.with_units(reading.table, _amounts(rows, wanted)))
    source = replace(source, encoding=reading.table)
    dataset = replace(
        Dataset.of(source),
        strata=strata(signature, source.targets),
        hashes=source.hashes if source.targets else None,
        notes=[*unlabelled_notes(rows, table), *parser.notes.values()],
    )
    if request.purpose == "train":
        hiding = Forgetting(inputs["categories"].name) if "categories" in inputs else None
        dataset = replace(dataset, augmentation=hiding, hashes=source.hashes)
        return Samples(
            dataset,
            reading,
            learn=lambda train, so_far, _: learning.learn(source, layout, train, so_far),
        )
    if reading.stage == "unknown" and not reading.table:
        raise UserError(
            "the model's weights came without the categories and scales of the table that they "
            "were trained on\nhelp: give --params the artifact's directory, or train the model"
        )
    return Samples(replace(dataset, notes=[*dataset.notes, *_unknown_notes(source)]), reading)


def require_labelled(rows: Collected, table: Table) -> None:
    if len(rows.unlabelled) and not len(rows):
        raise UserError(f"no row has a label in {listed(table.names[i] for i in rows.targets)}")


def unlabelled_notes(rows: Collected, table: Table) -> list[str]:
    if not (count := len(rows.unlabelled)):
        return []
    first = table.row(int(rows.unlabelled[0]))
    if count == 1:
        return [f"{first} has no label, and is left out"]
    return [f"{count:,} rows have no label and are left out, the first being {first}"]


def _columns(table: Table, request: Request) -> tuple[dict[str, int], naming.Targets]:
    """Those of the inputs by name, and of each target."""
    wanted, options = request.signature.data.layout.columns, request.options
    table.names = names_of(table.heading, request)
    finder = Finder(table.names)
    places = dict(zip(wanted, finder.each(wanted, "which the spec reads"), strict=True))
    if clash := set(finder.option("--ignore", options.ignore)).intersection(places.values()):
        raise UserError(
            f"the spec reads {table.names[min(clash)]!r}, so it cannot be left out\n"
            "help: write the spec again, with `tvmnet new --ignore`"
        )
    taken = left_out(table.heading.unused, finder, request).union(places.values())
    others = [column for column in range(len(table.names)) if column not in taken]
    targets, lacking = naming.named_targets(finder, others, request)
    for slot in lacking:
        targets[slot.name] = naming.new_target(slot, finder, naming.spare(others, targets), request)
    targets = {slot.name: targets[slot.name] for slot in request.targets}
    if clash := set(chain(*targets.values())).intersection(places.values()):
        raise UserError(f"the spec reads {table.names[min(clash)]!r} as an input, not as a target")
    return places, dict(naming.of_targets(table.names, targets, request).targets)


def _checked(targets: Feeds, count: int, request: Request) -> Mapping[str, Array]:
    slots = request.signature.slots
    arrays = {name: slots[name].accept(one) for name, one in targets.items()}
    for name, array in arrays.items():
        if array.shape[:1] != (count,):
            raise UserError(f"{slots[name].title} has {array.size} samples, and the table {count}")
    if arrays:
        checked_arrays(replace(request.signature, inputs=()), arrays)
    return arrays


def _with_findings(
    reading: Reading, source: TableSource, table: Table, parser: Parser, request: Request
) -> Reading:
    layout = request.signature.data.layout
    known = learning.still_known(source, layout, reading)
    if request.purpose != "train":
        return replace(reading, table=known)
    day_first = known.day_first if parser.day_first is None else parser.day_first
    is_as_before = reading.columns == layout.columns and request.reading.labels == reading.labels
    return replace(
        reading,
        header=reading.header if is_as_before else tuple(table.names),
        columns=layout.columns,
        units={slot.name: "numbers" for slot in source.inputs.values() if not slot.is_integer},
        table=replace(known, day_first=day_first),
    )


def _amounts(rows: Collected, wanted: Wanted) -> dict[int, Array]:
    """By the table's column."""
    columns = {column: rows.targets[column] for column in wanted.amounts}
    for entry, column in enumerate(wanted.of(wanted.layout.numbers)):
        columns[column] = rows.arrays["numbers"][:, entry]
    return columns


def _unknown_notes(source: TableSource) -> list[str]:
    names = source.encoding.layout.categories
    found = [(names[column], name) for column, name in source.unknown_categories()]
    if not found:
        return []
    example = repr(found[0][1][:60]) if found[0][1] else "a missing cell"
    return [
        f"categories that training has seldom or never seen, such as {example}, are read as "
        f"unknown in {listed(column for column, _ in found)}"
    ]


@dataclass(frozen=True)
class _Targets:
    """The collected targets as `Cells`, so that classes are found as in any table."""

    table: Table
    rows: Collected

    def read(self, numbers: Sequence[int], words: Sequence[int]) -> dict[int, Array]:
        return {i: self._numbers(i) for i in numbers} | {i: self.rows.targets[i] for i in words}

    def first(self, column: int) -> str:
        return str(self.rows.targets[column][0]).strip()

    def place(self, sample: int, column: int) -> str:
        return self.table.place(self.rows.sample_of(sample), column)

    def mistake(self, sample: int, column: int, wanted: str) -> UserError:
        return self.table.mistake(self.rows.sample_of(sample), column, wanted)

    def check_labels(self, labels: Sequence[str], known: Sequence[str]) -> None:
        self.table.check_labels(labels, known)

    def _numbers(self, column: int) -> Array:
        if (cells := self.rows.targets[column]).dtype.kind == "f":
            return cells
        written, codes = distinct(cells)
        amounts = [values.amount_of(cell, self.table.decimal)[0] for cell in written]
        return np.array(amounts).take(codes)
