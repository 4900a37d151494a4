"""What the first training has learned about a described table's columns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any

from runtime.data.tables.layout import Layout
from runtime.data.tables.percents import Usual


@dataclass(frozen=True)
class Encoding:
    """It is false until then."""

    layout: Layout = field(default_factory=Layout)
    fills: tuple[float, ...] = ()  # for each entry of the input of numbers, where it is missing
    categories: tuple[tuple[str, ...], ...] = ()  # of each column; "" is a missing cell
    words: tuple[str, ...] = ()  # of all columns of texts
    signs: Mapping[str, str] = field(default_factory=dict)  # such as $ or %, by column
    day_first: bool | None = None  # in dates such as 01/02/2024
    usual: Mapping[str, Usual] = field(default_factory=dict)  # by column of amounts
    bounds: tuple[tuple[float, float], ...] = ()  # that each part of each date is held within

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> Encoding:
        return Encoding(
            Layout.of(stored["layout"]),
            tuple(stored["fills"]),
            tuple(map(tuple, stored["categories"])),
            tuple(stored["words"]),
            stored["signs"],
            stored["day_first"],
            {name: Usual(*own) for name, own in stored["usual"].items()},
            tuple(map(tuple, stored["bounds"])),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "layout": {name: list(own) for name, own in self.layout.settings().items()},
            "fills": list(self.fills),
            "categories": list(map(list, self.categories)),
            "words": list(self.words),
            "signs": dict(self.signs),
            "day_first": self.day_first,
            "usual": {name: list(own) for name, own in self.usual.items()},
            "bounds": list(map(list, self.bounds)),
        }

    def __bool__(self) -> bool:
        return bool(self.layout)

    @cached_property
    def category_rows(self) -> list[dict[str, int]]:
        """In the embedding, for each column. Its first rows are each column's "unknown"."""
        rows = count(len(self.categories))
        return [{name: next(rows) for name in own} for own in self.categories]

    @cached_property
    def word_rows(self) -> dict[str, int]:
        """In the embedding. Row 0 is for padding and unknown words."""
        return {word: row for row, word in enumerate(self.words, 1)}
