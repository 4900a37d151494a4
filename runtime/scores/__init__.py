"""The scores' names, and how they are shown. The compiler reads these without NumPy.

A name is a kind, such as `f1`. Where several outputs have that kind, each also has `f1_<output>`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from math import inf, isfinite
from typing import Any, TypeAlias

# In JSON's terms, where None stands for a number that is not finite.
Scores: TypeAlias = Mapping[str, float | None]

VALID = "valid_"  # in a record of an epoch, before the scores on the validation data
_ERRORS = ("loss", "rmse", "mae")  # of which less is better
KINDS = ("loss", "accuracy", "f1", "auc", "iou", "rmse", "mae")


def kind_of(name: str) -> str:
    return name.partition("_")[0]


def is_score(name: str) -> bool:
    """Of the keys that results and the history have, less any `valid_`."""
    return kind_of(name) in KINDS


def merit(scores: Scores, name: str) -> tuple[float, float]:
    """Greater for better weights: by that score, and then by the loss."""

    def signed(name: str) -> float:
        if (score := scores.get(name)) is None:
            return -inf
        return -score if kind_of(name) in _ERRORS else score

    return -inf if scores["loss"] is None else signed(name), signed("loss")


def without_repeat(names: Collection[str]) -> list[str]:
    """Where each output has its score, the plain one only repeats the first."""
    bare = [name.removeprefix(VALID) for name in names]
    repeats = {kind_of(name) for name in bare if name != kind_of(name)}
    return [name for name in names if name.removeprefix(VALID) not in repeats]


def as_json(scores: Mapping[str, float]) -> dict[str, float | None]:
    return {name: value if isfinite(value) else None for name, value in scores.items()}


def format_scores(scores: Mapping[str, Any]) -> str:
    """Those among the entries of a result or a record, on one line."""
    return "  ".join(
        f"{_title(name)} {four_digits(scores[name])}"
        for name in without_repeat(scores)
        if is_score(name.removeprefix(VALID))
    )


def _title(score: str) -> str:
    """An output's own name stays whole."""
    return score.replace("_", " ", 1 + score.startswith(VALID))


def four_digits(score: float | None) -> str:
    return "nan" if score is None else f"{score:#.4g}".removesuffix(".")
