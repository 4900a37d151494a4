"""What a table's columns are called."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from runtime.data.request import Request, listed
from runtime.errors import UserError


class Heading(NamedTuple):
    header: Sequence[str] | None
    width: int
    unused: frozenset[int] = frozenset()

    @property
    def names(self) -> list[str]:
        """The header's, and a number for each column that has none."""
        header = self.header or [""] * self.width
        return [name or numbered(index) for index, name in enumerate(header)]


def numbered(index: int) -> str:
    """The name of a column that has none."""
    return f"column {index + 1}"


def title(names: Sequence[str], index: int) -> str:
    return names[index] if are_numbered([names[index]]) else f"column {names[index]!r}"


def are_numbered(names: Sequence[str]) -> bool:
    return all(name.startswith("column ") and name[7:].isdecimal() for name in names)


def names_of(heading: Heading, request: Request) -> Sequence[str]:
    """The header's names. Where this table or the training table had none, position decides."""
    by_number, stored = _all_numbered(heading.width), request.reading
    was_unnamed = stored.header and are_numbered(stored.header)
    if heading.header and (not was_unnamed or are_numbered(heading.header)):
        return heading.names
    if not stored.header:
        return by_number
    unlabelled = [name for name in stored.header if name not in stored.labels]
    for names in (stored.header, unlabelled, stored.columns or stored.texts):
        if len(names) == heading.width:
            return names
    wanted = sum(map(request.elements, request.signature.targets))
    if wanted and not stored.labels and heading.width - wanted == len(stored.columns):
        return (*stored.columns, *by_number[len(stored.columns) :])
    raise UserError(
        f"the table has {heading.width} columns that cannot be matched by name, and the model was "
        f"trained on {len(stored.header)}: {listed(stored.header)}"
    )


def _all_numbered(count: int) -> tuple[str, ...]:
    return tuple(map(numbered, range(count)))
