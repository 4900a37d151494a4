"""What `new` was asked for."""

import shlex
from dataclasses import dataclass
from pathlib import Path

TASKS = ("classify", "regress", "embed")


@dataclass(frozen=True)
class Request:
    out: Path
    name: str  # the model's
    data: Path | None
    task: str | None
    label: str | None
    ignore: str | None

    @property
    def next_command(self) -> str:
        """On one line, so that it can stand in a comment."""
        if self.data is None:
            return f"tvmnet build {_word(self.out, 'SPEC')}"
        return f"tvmnet train {_word(self.out, 'SPEC')} --data {_word(self.data, 'DATA')}"


def _word(path: Path, otherwise: str) -> str:
    return shlex.quote(str(path)) if str(path).isprintable() else otherwise
