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
        return self.named(flag, self._parted(value))

    def _parted(self, listing: str) -> list[str]:
        """At its commas, but for those within a column's name."""
        parts, names = listing.split(","), []
        most = 1 + max((name.count(",") for name in self.names), default=0)
        while parts:
            counts = range(min(most, len(parts)), 1, -1)
            count = next((n for n in counts if self._matches(tidy(",".join(parts[:n])))), 1)
            names.append(",".join(parts[:count]))
            del parts[:count]
        return names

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
