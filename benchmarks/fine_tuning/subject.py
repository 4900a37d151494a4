"""The published model and the data that all contenders work on."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from benchmarks.contest import Conditions, Entry
from runtime.artifact import Meta
from runtime.data.survey import survey

# What the installed `tvmnet` command runs.
TVMNET = "-c", "import sys; from compiler.cli import main; sys.exit(main())"


@dataclass(frozen=True)
class Subject:
    source: str
    data: Path | None
    label: str | None
    is_bf16: bool
    conditions: Conditions  # whose cache holds our specs and artifacts

    @cached_property
    def texts(self) -> list[list[str]]:
        """The cells of each text column. Images have none."""
        found = survey(self.data, self.label).texts if self.data else {}
        return [list(cells) for cells in found.values()]

    @cached_property
    def folder(self) -> Path:
        """Of the source's files, so that no contender waits for the network."""
        if Path(self.source).is_dir():
            return Path(self.source).resolve()
        return Path(hf_hub_download(self.source, "config.json")).parent

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.source)

    def new(self, task: str) -> Entry:
        """The spec that `tvmnet new` writes. An embedder is not told of the data."""
        spec = self.conditions.cache / f"{task}.tvmnet"
        source = self.folder if Path(self.source).is_dir() else self.source
        options = ["--from", source, "--task", task, "-o", spec]
        if task != "embed" and self.data:
            options += [
                "--data",
                self.data.resolve(),
                *(["--label", self.label] if self.label else []),
            ]
        self.conditions.run("tvmnet new", *TVMNET, "new", *options)
        return Entry(spec, {"precision": "bf16"} if self.is_bf16 else {})


def context_of(meta: Meta) -> int:
    """The most tokens of a text that the model reads."""
    (length,) = meta["inputs"][0]["shape"]
    return int(meta["lengths"][length]["max"])
