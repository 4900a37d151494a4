"""Which of a table's columns feed a model, and as what."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from runtime.data.slots import Slot
from runtime.errors import UserError

Role = Literal["numbers", "categories", "words"]  # of an input

DATE_PARTS = ("days since 1970", "day of the year", "day of the month", "weekday", "hour")


@dataclass(frozen=True)
class Layout:
    """The lists of a spec's `data` section. It is false where the spec has none."""

    numbers: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    dates: tuple[str, ...] = ()
    gaps: tuple[str, ...] = ()  # those of the columns above that also tell when they are missing
    categories: tuple[str, ...] = ()
    texts: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()  # more words for a missing cell

    @staticmethod
    def of(settings: Mapping[str, Any]) -> Layout:
        if settings.get("series"):  # whose own `missing` describes no such table
            settings = {**settings, "missing": ()}
        return Layout(**{f.name: tuple(settings.get(f.name) or ()) for f in fields(Layout)})

    def settings(self) -> dict[str, tuple[str, ...]]:
        return {name: own for name, own in vars(self).items() if own}

    def __bool__(self) -> bool:
        return any(vars(self).values())

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.numbers, *self.flags, *self.dates, *self.categories, *self.texts)

    @property
    def parts(self) -> list[tuple[str, str]]:
        """For each entry of the input of numbers: its column, and what it is of that."""
        return [
            *((name, "number") for name in self.numbers),
            *((name, "1 for true, 0 for false") for name in self.flags),
            *((name, part) for name in self.dates for part in DATE_PARTS),
            *((name, "1 if missing, else 0") for name in self.gaps),
        ]

    @property
    def width(self) -> int:
        return len(self.parts)

    @property
    def date_entries(self) -> slice:
        """Of the input of numbers."""
        first = len(self.numbers) + len(self.flags)
        return slice(first, first + len(DATE_PARTS) * len(self.dates))

    def feeding(self, role: Role) -> Sequence[object]:
        """What lies along an input's first axis."""
        return {"numbers": self.parts, "categories": self.categories, "words": self.texts}[role]

    def roles(self, inputs: Sequence[Slot]) -> dict[Role, Slot]:
        """The input for each kind of column, which its type tells. Refuses any other model."""
        self._check_lists()
        wanted: dict[Role, str] = {
            "numbers": f"f32[{self.width}]",
            "categories": f"i32[{len(self.categories)}]",
            "words": f"i32[{len(self.texts)}, WORDS]",
        }
        wanted = {role: kind for role, kind in wanted.items() if self.feeding(role)}
        found = {role: slot for slot in inputs for role in wanted if self._fits(slot, role)}
        if not len(found) == len(wanted) == len(inputs):
            needed = "; ".join(f"input {role}: {kind}" for role, kind in wanted.items())
            raise UserError(
                "the model's inputs do not fit the columns that the `data` section lists\n"
                f"help: these columns feed `{needed}`"
            )
        for role, slot in found.items():
            least = 1 + len(self.categories) * (role == "categories")
            if slot.is_integer and (slot.limit or 0) < least:
                raise UserError(
                    f"{slot.title} holds a table's {role}, so all of it must go to one "
                    f"`embedding`, of {least} rows or more"
                )
        return found

    def _check_lists(self) -> None:
        if not self.columns:
            raise UserError("`gaps` and `missing` are about the columns that `data` lists")
        name, count = Counter(self.columns).most_common(1)[0]
        if count > 1:
            raise UserError(f"the `data` section lists the column {name!r} twice")
        if others := set(self.gaps).difference(self.numbers, self.flags, self.dates):
            raise UserError(
                f"`gaps` has {min(others)!r}, which is not among `numbers`, `flags` or `dates`"
            )

    def _fits(self, slot: Slot, role: Role) -> bool:
        return (
            slot.is_integer == (role != "numbers")
            and len(slot.shape) == 1 + (role == "words")
            and all(isinstance(axis, int) for axis in slot.shape)
            and slot.shape[0] == len(self.feeding(role))
        )
