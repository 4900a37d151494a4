"""A picture of a model's training history."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from runtime.scores import is_score, without_repeat

_MOST_MARKED_EPOCHS = 50


def draw_history(history: Sequence[Mapping[str, Any]], title: str) -> Figure:
    """A panel for the loss and one for each accuracy, with training and validation curves."""
    scores = without_repeat(dict.fromkeys(key for one in history for key in one if is_score(key)))
    figure = Figure(figsize=(5.5 * len(scores), 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    marker = "." if len(history) <= _MOST_MARKED_EPOCHS else ""
    for column, score in enumerate(scores, 1):
        axes = figure.add_subplot(1, len(scores), column, xlabel="epoch", ylabel=score)
        for label, key in (("training", score), ("validation", f"valid_{score}")):
            points = [(one["epoch"], one[key]) for one in history if one.get(key) is not None]
            if points:
                axes.plot(*zip(*points, strict=True), label=label, marker=marker)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    return figure
