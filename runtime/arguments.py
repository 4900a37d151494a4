"""What the command lines' options share."""

from __future__ import annotations

from argparse import Action, ArgumentError, ArgumentParser, Namespace
from typing import Any

_COMMAS = "give it once, with commas between the names"
_REMEDIES = {
    "D": "put all the samples in one file or folder",
    "COLUMN": _COMMAS,
    "COLUMNS": _COMMAS,
}


class Once(Action):
    """For an option that seems to add up when it is repeated, where the last would silently win."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, values: Any, option: str | None = None
    ) -> None:
        if (first := getattr(namespace, self.dest)) not in (None, values):
            remedy = _REMEDIES.get(str(self.metavar), "give it once")
            raise ArgumentError(self, f"given twice, as {first!r} and {values!r}; {remedy}")
        setattr(namespace, self.dest, values)
