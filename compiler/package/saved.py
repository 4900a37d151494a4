"""An artifact that a build starts from or replaces."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from runtime.artifact import Learned, Meta
from runtime.artifact.reader import open_learned, open_stand_ins, reading
from runtime.errors import ArtifactError


@dataclass(frozen=True)
class Saved:
    """An artifact, without its code, and with no tensor read yet."""

    directory: Path
    meta: Meta
    learned: Learned

    @staticmethod
    def read(directory: Path) -> Saved:
        with reading(directory) as meta:
            learned = open_learned(directory, meta)
            with suppress(ArtifactError):  # a build can quantise them again
                open_stand_ins(directory, meta, learned)
            return Saved(directory, meta, learned)
