"""What a described table's inputs mean, for a person and for a program that has only an export."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from runtime.data.reading import Reading
from runtime.data.request import listed
from runtime.data.signature import Signature
from runtime.data.tables.encoding import Encoding

_HOW = {
    "numbers": "Give each as the training table had it, without its sign, or `if_missing`. "
    "Hold a date's parts between `least` and `most`. The model scales them. "
    "Days count from 1, and Monday is weekday 0.",
    "categories": 'Give the code of each value in lower case, of "" for a missing cell, '
    "or else `unknown`.",
    "words": "For each column, give the codes of its first `per_text` different runs of letters "
    "and digits, in lower case. Unknown words and the rest of the row are 0.",
}


def summary(encoding: Encoding, signature: Signature) -> Iterator[str]:
    """A line for each input."""
    layout = encoding.layout
    for role, slot in layout.roles(signature.inputs).items():
        if role == "numbers":
            kinds = {
                "the numbers": layout.numbers,
                "true or false in": layout.flags,
                "the dates": layout.dates,
                "the gaps in": layout.gaps,
            }
            own = "; ".join(f"{kind} {listed(names)}" for kind, names in kinds.items() if names)
            yield f"{slot.title}: {own}; scaled by the training rows' medians and quartiles"
        elif role == "categories":
            count = sum(map(len, encoding.categories))
            yield f"{slot.title}: {count:,} known values of {listed(layout.categories)}"
        else:
            yield f"{slot.title}: {len(encoding.words):,} known words of {listed(layout.texts)}"


def legend(reading: Reading, signature: Signature) -> dict[str, Any]:
    """As JSON: the columns behind the inputs, and each target's columns and classes."""
    encoding, described = reading.table, dict[str, Any]()
    layout = encoding.layout
    # After a rebuild, an input may have yet to be learned again.
    is_current = replace(signature.data.layout, missing=layout.missing) == layout
    if encoding and is_current and not any(map(reading.is_open, signature.inputs)):
        numbers = zip(layout.parts, encoding.fills, strict=True)
        categories = enumerate(zip(layout.categories, encoding.category_rows, strict=True))
        entries: dict[str, list[dict[str, Any]]] = {
            "numbers": [{"column": c, "is": part, "if_missing": x} for (c, part), x in numbers],
            "categories": [{"column": c, "unknown": i, "codes": own} for i, (c, own) in categories],
            "words": [{"column": column} for column in layout.texts],
        }
        dates = entries["numbers"][layout.date_entries]
        for entry, (least, most) in zip(dates, encoding.bounds, strict=True):
            entry.update(least=least, most=most)
        described["inputs"] = {}
        for role, slot in layout.roles(signature.inputs).items():
            own: dict[str, Any] = {"how": _HOW[role], "entries": entries[role]}
            described["inputs"][slot.name] = own
            if role == "words":
                own |= {"per_text": slot.shape[1], "codes": encoding.word_rows}
    elif reading.columns and not encoding:
        described["columns"] = list(reading.columns)
    if reading.targets:
        described["targets"] = [
            {"columns": list(one.columns), "classes": list(one.classes)}
            for one in reading.targets.values()
        ]
    return described
