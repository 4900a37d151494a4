"""A picture of a model's training history, and of its confusion matrices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from runtime.executors.base import OUTPUT
from runtime.scores import VALID, is_score, without_repeat
from runtime.scores.confusion import Confusion

_MOST_MARKED_EPOCHS = 50
_PANELS_IN_ROW = 4
_MOST_PLAIN_CLASSES = 20  # beyond which zeros are left out, and lines lead the eye to the names
_MOST_NUMBERS = 2000  # in a matrix's cells: each takes a millisecond to draw
# In inches.
_PANEL_WIDTH, _PANEL_HEIGHT = 4.5, 3.6
_LEAST_GRID, _LEAST_CELL = 3.5, 0.16
_POINTS = 72  # in an inch
_LETTER = 0.6  # a character's usual width, over its font's size


def draw_history(
    history: Sequence[Mapping[str, Any]],
    title: str,
    confusions: Sequence[Confusion] = (),
    caption: str = "",
) -> Figure:
    """A panel of training and validation curves for each score, and below them each matrix."""
    keys = (key.removeprefix(VALID) for record in history for key in record)
    scores = without_repeat(dict.fromkeys(filter(is_score, keys)))
    rows = -(-len(scores) // _PANELS_IN_ROW)
    columns = -(-len(scores) // rows) if rows else 0
    matrices = list(map(_Matrix, confusions))
    heights = [_PANEL_HEIGHT] * rows + [one.side for one in matrices]
    width = max([_PANEL_WIDTH * columns, *(one.side + 1 for one in matrices)])
    figure = Figure(figsize=(width, sum(heights) + 0.4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    # Each part has its own margins, so that long class names do not squeeze the curves.
    ratios = [sum(heights[:rows])] * bool(rows) + heights[rows:]
    parts = iter(figure.subfigures(len(ratios), height_ratios=ratios, squeeze=False).flat)
    curves = next(parts) if rows else figure
    for number, score in enumerate(scores, 1):
        _draw_curves(curves.add_subplot(rows, columns, number), history, score)
    for matrix, part in zip(matrices, parts, strict=True):
        matrix.draw(part.add_subplot(), caption)
    return figure


def _draw_curves(axes: Axes, history: Sequence[Mapping[str, Any]], score: str) -> None:
    axes.set(xlabel="epoch", ylabel=score)
    marker = "." if len(history) <= _MOST_MARKED_EPOCHS else ""
    for label, key, colour in (("training", score, "C0"), ("validation", VALID + score, "C1")):
        if points := [(one["epoch"], one[key]) for one in history if one.get(key) is not None]:
            axes.plot(*zip(*points, strict=True), label=label, marker=marker, color=colour)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    if axes.lines:
        axes.legend()


class _Matrix:
    """It grows with its classes, so that each name can be read."""

    def __init__(self, confusion: Confusion) -> None:
        self._confusion, self._titles = confusion, confusion.titles
        count = len(self._titles)
        self._cell = max(_LEAST_GRID / count, min(0.5, 8 / count), _LEAST_CELL) * _POINTS
        self._font = min(10.0, 0.65 * self._cell)
        self._name_width = max(map(len, self._titles)) * _LETTER * self._font
        self.side = (count * self._cell + self._name_width) / _POINTS + 1

    def draw(self, axes: Axes, caption: str) -> None:
        counts, output = self._confusion.counts, self._confusion.output
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        # By the root, since the mistakes to look for are small shares.
        image = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 1), interpolation="none")
        bar = axes.inset_axes((1 + 10 / (self._cell * len(counts)), 0, 0.02, 1))
        axes.figure.colorbar(image, bar, label="share of the actual class")
        axes.set(xlabel="predicted", ylabel="actual")
        axes.set_title(caption if output == OUTPUT else f"{output}: {caption}", parse_math=False)
        style: dict[str, Any] = {"fontsize": self._font, "parse_math": False}
        turn = 0 if self._name_width < self._cell else 90
        axes.set_xticks(range(len(counts)), self._titles, rotation=turn, **style)
        axes.set_yticks(range(len(counts)), self._titles, **style)
        if len(counts) > _MOST_PLAIN_CLASSES:
            axes.grid(alpha=0.2)
        is_written = counts > 0 if len(counts) > _MOST_PLAIN_CLASSES else counts >= 0
        if np.count_nonzero(is_written) > _MOST_NUMBERS:
            return
        font = min(self._font, 0.8 * self._cell / (_LETTER * len(f"{counts.max():,}")))
        for row, column in np.argwhere(is_written).tolist():
            colour = "white" if shares[row, column] > 0.35 else "black"
            cell = {"ha": "center", "va": "center", "color": colour, "fontsize": font}
            axes.text(column, row, f"{counts[row, column]:,}", cell, in_layout=False)
