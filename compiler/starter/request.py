"""What `new` was asked for."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TASKS = ("classify", "regress", "embed", "generate", "forecast", "segment")


@dataclass(frozen=True)
class Request:
    out: Path
    name: str  # the model's
    data: Path | None
    task: str | None
    label: str | None
    ignore: str | None
    columns: str | None
    table: Mapping[str, Any]  # the options for reading it, which the spec's `data` section keeps

    @property
    def build_command(self) -> str:
        return f"tvmnet build {_word(self.out, 'SPEC')}"

    @property
    def train_command(self) -> str:
        assert self.data
        return f"tvmnet train {_word(self.out, 'SPEC')} --data {_word(self.data, 'DATA')}"


def _word(text: Path | str, otherwise: str) -> str:
    """On one line, so that it can stand in a comment."""
    return shlex.quote(str(text)) if str(text).isprintable() else otherwise
