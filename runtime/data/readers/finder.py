"""Looking up a table's columns, with an error that lists them where a name is not there."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from runtime.data.classes import tidy
from runtime.data.request import listed, suggestion
from runtime.errors import UserError


class Finder:
    """Finds a column by its exact name, or else in any letter case."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._exact: dict[str, list[int]] = {}
        self._folded: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            self._exact.setdefault(name, []).append(index)
            self._folded.setdefault(name.casefold(), []).append(index)

    def stored(self, names: Iterable[str], role: str) -> list[int]:
        return self.each(names, f"which was {role} in training")

    def each(self, names: Iterable[str], reason: str) -> list[int]:
        return [self._one(tidy(name), reason) for name in names]

    def refuse_repeats(self, columns: Iterable[int]) -> None:
        for column in columns:
            self._one(self.names[column], "")

    def option(self, flag: str, value: str | None) -> list[int]:
        """The columns that a flag lists, by name or by number from 1."""
        if value is None:
            return []
        return self.named(flag, [value] if self._matches(tidy(value)) else value.split(","))

    def optional(self, name: str) -> list[int]:
        return [self._one(name, "")] if self._matches(name) else []

    def named(self, flag: str, parts: Iterable[str]) -> list[int]:
        numbers = {str(index + 1): index for index in range(len(self.names))}
        return [
            numbers[name]
            if name in numbers and not self._matches(name)
            else self._one(name, f"which {flag} names")
            for name in map(tidy, parts)
        ]

    def _matches(self, name: str) -> list[int]:
        return self._exact.get(name) or self._folded.get(name.casefold(), [])

    def _one(self, name: str, reason: str) -> int:
        matches = self._matches(name)
        if not matches:
            raise UserError(
                f"there is no column {name!r}, {reason}{suggestion(name, self.names)}; "
                f"the columns are {listed(self.names)}"
            )
        if len(matches) > 1:
            first, second = (index + 1 for index in matches[:2])
            raise UserError(f"columns {first} and {second} are both named {name!r}")
        return matches[0]
