"""An artifact that a build starts from or replaces."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from runtime.artifact import Learned, Meta
from runtime.artifact.reader import open_learned, reading


@dataclass(frozen=True)
class Saved:
    """An artifact, without its code, and with no tensor read yet."""

    directory: Path
    meta: Meta
    learned: Learned

    @staticmethod
    def read(directory: Path) -> Saved:
        with reading(directory) as meta:
            return Saved(directory, meta, open_learned(directory, meta))
