"""Records as samples: of texts, or of lists of numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from runtime.data import positions
from runtime.data.arrays import checked_arrays
from runtime.data.readers import columns as naming
from runtime.data.readers import text_rows
from runtime.data.readers.finder import Finder
from runtime.data.readers.ids import with_ids
from runtime.data.readers.labels import labelled, left_out, remedy
from runtime.data.readers.records import Records
from runtime.data.readers.table import read_feeds
from runtime.data.reading import Reading
from runtime.data.request import Request, Samples, listed
from runtime.data.signature import Slot
from runtime.errors import UserError


def samples(table: Records, request: Request) -> Samples:
    signature = request.signature
    nested = [column for column in range(table.heading.width) if table.is_nested(column)]
    if not are_lists(table.names, nested, request):
        return text_rows.samples(table, request)
    with table.naming_rows():
        x, y, reading = by_name(table, nested, request)
        dataset = checked_arrays(signature, signature.feeds(x, y or None))
    return Samples(with_ids(replace(dataset, are_lists=True), table, request.options), reading)


def are_lists(names: Sequence[str], nested: list[int], request: Request) -> bool:
    """Whether the samples are in the `nested` columns, and not in a table's plain ones."""
    if not nested:
        return False
    own = Finder(names).optional(request.signature.inputs[0].name)
    is_table = request.signature.tokenizer or request.reading.columns
    return any(column in nested for column in own) or not is_table


def by_name(
    table: Records, nested: list[int], request: Request
) -> tuple[dict[str, Any], dict[str, Any], Reading]:
    """The inputs and the targets, each of which is one field."""
    signature, finder = request.signature, Finder(table.names)
    unused = left_out(table.heading.unused, finder, request)
    free = [column for column in range(table.heading.width) if column not in unused]
    targets = labelled(finder, request)
    for slot in request.targets:
        usual = (*naming.TARGET_NAMES,) if len(request.targets) == 1 else ()
        stored = request.reading.names_of(slot.name).columns
        if own := targets.get(slot.name) or _first(finder, [*stored, slot.name, *usual], free):
            targets[slot.name] = own
    free = naming.spare(free, targets)
    x = {}
    for slot in signature.inputs:
        own = _first(finder, [slot.name], free)
        if not own and len(signature.inputs) == 1:
            own = _first(finder, ["x"], free) or [column for column in nested if column in free]
        x[slot.name] = _field(table, slot, own)
        free = naming.spare(free, {slot.name: own})
    y: dict[str, Any] = {}
    reading = request.reading
    for slot in request.targets:
        own = targets.get(slot.name) or (free if len(request.targets) == 1 else [])
        about = replace(request, reading=reading).about(slot)
        if (len(own) == 1 and own[0] not in nested) or (slot.name in targets and len(own) > 1):
            columns = naming.of_targets(table.names, {slot.name: own}, about)
            feeds, reading = read_feeds(table, columns, about)
            y |= feeds
        else:
            cells = _field(table, slot, own)
            place = partial(table.place, column=own[0])
            y[slot.name], reading = positions.encoded(cells, about, place)
            reading = reading.with_names(slot.name, columns=(table.names[own[0]],))
    return x, y, reading


def _first(finder: Finder, names: Sequence[str], free: Sequence[int]) -> list[int]:
    return [column for name in names for column in finder.optional(name) if column in free][:1]


def _field(table: Records, slot: Slot, own: Sequence[int]) -> Any:
    if len(own) != 1:
        named = "" if slot.name.startswith("<") else f" named {slot.name!r},"
        advice = (remedy(slot, "FIELD") or "; name it with --label") * slot.is_target
        raise UserError(
            f"there is no field{named} for {slot.title}; it has {listed(table.names)}{advice}"
        )
    cells = table.columns[own[0]]
    for sample, cell in enumerate(cells):
        if cell is None:
            raise UserError(f"{table.place(sample, own[0])}: the field is missing")
    return cells
