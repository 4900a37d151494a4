"""A table of any format as a language model's samples."""

from __future__ import annotations

from dataclasses import replace

from runtime.data.language import samples
from runtime.data.readers.language_forms import Named, choose, examples_of
from runtime.data.readers.records import Records
from runtime.data.request import Request, Samples, listed


def read(table: Records, request: Request) -> Samples:
    stated, reading, names = request.signature.data, request.reading, table.names
    earlier = [
        Named(tuple(stated.columns), stated.label),
        Named(reading.texts, next(iter(reading.labels), None)),
    ]
    # Only a training may change the columns.
    earlier = earlier if request.purpose == "train" else earlier[::-1]
    form = choose(table, request.options, earlier, stated.ignore)
    title, named = form.describe(names), form.named(names)
    if unread := [name for i, name in enumerate(names) if i not in form.used]:
        title += f", without {listed(unread)}"
    with table.naming_rows():
        dataset, reading, *_ = samples.of_examples(
            examples_of(table, form), request, table.row, title
        )
    if request.purpose == "train":
        labels = (named.label,) if named.label else ()
        reading = replace(reading, header=tuple(names), texts=tuple(named.columns))
        reading = reading.with_names(request.target.name, columns=labels)
    elif named not in earlier and not (request.options.columns or len(names) == 1):
        dataset = replace(dataset, notes=[f"read {title}", *dataset.notes])
    return Samples(dataset, reading)
