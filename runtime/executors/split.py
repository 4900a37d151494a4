"""A parameter that trains only its first channels is held as two tensors.

Its own name goes to the trained part, whose shape its gradient, average and optimizer state have.
The other part is a frozen parameter like any other.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

Shape: TypeAlias = tuple[int, ...]


def frozen_name(parameter: str) -> str:
    return f"frozen/{parameter}"


class Split(NamedTuple):
    axis: int
    trained: int  # the first entries along that axis

    def shapes(self, whole: Sequence[int]) -> tuple[Shape, Shape]:
        """Of the trained part and the frozen part."""
        before, (size, *after) = whole[: self.axis], whole[self.axis :]
        return (*before, self.trained, *after), (*before, size - self.trained, *after)


def splits_of(meta: Mapping[str, Any]) -> dict[str, Split]:
    return {one["name"]: Split(**one["split"]) for one in meta["parameters"] if "split" in one}


def held_parameters(meta: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those of meta.json, with two in place of each that is split."""
    held = []
    for one in meta["parameters"]:
        if "split" not in one:
            held.append(one)
            continue
        whole = {key: value for key, value in one.items() if key != "split"}
        trained, frozen = Split(**one["split"]).shapes(one["shape"])
        held += [
            {key: value for key, value in whole.items() if key != "storage"} | {"shape": trained},
            whole | {"name": frozen_name(one["name"]), "shape": frozen, "trained": False},
        ]
    return held
