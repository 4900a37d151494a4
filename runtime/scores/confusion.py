"""Which classes a model takes for which, and that as text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unicodedata import combining, east_asian_width

import numpy as np

from runtime.data.slots import Array
from runtime.executors.base import OUTPUT

_WIDEST_GRID = 100  # characters
_LONGEST_NAME = 48
_MOST_MISTAKES = 3  # that a class's line names


@dataclass(frozen=True, eq=False)
class Confusion:
    """`counts[i, j]` targets of class i were predicted as class j."""

    output: str
    classes: Sequence[str]
    counts: Array

    @staticmethod
    def of(output: str, names: Sequence[str], counts: Array) -> Confusion:
        """A class with no name goes by its index."""
        return Confusion(output, (*names, *map(str, range(len(names), len(counts)))), counts)

    @staticmethod
    def from_stored(stored: Mapping[str, Any]) -> Confusion:
        counts = np.zeros([len(stored["classes"])] * 2, np.int64)
        counts.flat[stored["cells"]] = stored["counts"]
        return Confusion(stored["output"], tuple(stored["classes"]), counts)

    def to_stored(self) -> dict[str, Any]:
        """Of many classes, most pairs are never confused."""
        cells = np.flatnonzero(self.counts)
        filled = {"cells": cells.tolist(), "counts": self.counts.take(cells).tolist()}
        return {"output": self.output, "classes": list(self.classes), **filled}

    def to_json(self) -> dict[str, Any]:
        named = {} if self.output == OUTPUT else {"output": self.output}
        return {**named, "classes": list(self.classes), "counts": self.counts.tolist()}

    @property
    def titles(self) -> list[str]:
        """The classes' names, each on one short line."""
        shown = (name if name.isprintable() else repr(name)[1:-1] for name in self.classes)
        half = _LONGEST_NAME // 2
        return [n if len(n) <= _LONGEST_NAME else f"{n[: half - 3]}...{n[-half:]}" for n in shown]

    def __str__(self) -> str:
        """A grid if it fits, and else a line for each class."""
        grid = _aligned(list(self._grid()))
        fits = _width(grid[0]) <= _WIDEST_GRID
        lines = grid if fits else self._by_class()
        return "\n".join(([] if self.output == OUTPUT else [f"{self.output}:"]) + lines)

    def _grid(self) -> Iterator[list[str]]:
        titles, hits = self.titles, self.counts.diagonal()
        yield ["actual \\ predicted", *titles, "recall"]
        for title, row, right in zip(titles, self.counts.tolist(), hits, strict=True):
            yield [title, *(f"{count:,}" for count in row), _share(right, sum(row))]
        yield ["precision", *map(_share, hits, self.counts.sum(axis=0)), ""]

    def _by_class(self) -> list[str]:
        """From the best class to the worst, which so stays in sight on a terminal."""
        titles, hits = self.titles, self.counts.diagonal()
        actual, chosen = self.counts.sum(axis=1), self.counts.sum(axis=0)
        both = actual + chosen
        rows, mistakes = [["actual", "count", "recall", "precision", "f1"]], ["predicted instead"]
        for own in sorted(np.flatnonzero(both).tolist(), key=lambda own: -hits[own] / both[own]):
            shares = (hits[own], actual[own]), (hits[own], chosen[own]), (2 * hits[own], both[own])
            rows.append([titles[own], f"{actual[own]:,}", *(_share(*one) for one in shares)])
            mistakes.append(self._mistakes(own, titles))
        pairs = zip(_aligned(rows), mistakes, strict=True)
        return [f"{line}  {others}".rstrip() for line, others in pairs]

    def _mistakes(self, own: int, titles: Sequence[str]) -> str:
        row = self.counts[own]
        others = [one for one in np.argsort(-row, kind="stable") if row[one] and one != own]
        named = [f"{titles[one]} ({row[one]:,})" for one in others[:_MOST_MISTAKES]]
        rest = row[others[_MOST_MISTAKES:]].sum()
        return ", ".join(named + [f"others ({rest:,})"] * bool(rest))


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.3f}" if whole else "-"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        blanks = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        others = (blank + cell for blank, cell in zip(blanks[1:], row[1:], strict=True))
        lines.append("  ".join([row[0] + blanks[0], *others]).rstrip())
    return lines


def _width(text: str) -> int:
    """On a terminal."""
    return sum(1 + (east_asian_width(one) in "WF") for one in text if not combining(one))
