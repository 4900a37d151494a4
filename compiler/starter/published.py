"""The published model that a spec starts from."""

from __future__ import annotations

import os
from pathlib import Path

from compiler.diagnostics import SpecError
from compiler.families.design import Design
from compiler.families.family import family_of
from compiler.families.repository import open_repository
from compiler.families.tokenizer import Complete, read_tokenizer
from compiler.network import Network
from runtime.errors import UserError


class Published:
    def __init__(self, source: str) -> None:
        self.source, self.repository = source, open_repository(source)
        self.family = family_of(self.repository)
        self.constants = self.family.read_constants(self.repository)
        self.repository.weight_files()  # a source with none is refused now, and not by a build

    def describe(self) -> str:
        revision = self.repository.revision
        return f"{self.source}{f' at {revision[:7]}' if revision else ''}, a {self.family.title}"

    def settings(self, spec: Path) -> dict[str, str]:
        """Those that name it in the `pretrained` section of a spec at that path."""
        if revision := self.repository.revision:
            return {"source": self.source, "revision": revision}
        if (folder := Path(self.source).expanduser()).is_absolute():
            return {"source": str(folder)}
        path = os.path.relpath(folder.resolve(), spec.parent.resolve())
        return {"source": path if path.startswith(".") else f"./{path}"}

    def tokenizer(self, choices: dict[str, str], has_data: bool, embeds: bool) -> Complete | None:
        tokenizer = read_tokenizer(self.repository, self.family, embeds)
        if tokenizer is None:
            if has_data:
                raise UserError(
                    f"{self.source} has no tokenizer, so it cannot read texts\n"
                    "help: `save_pretrained` its tokenizer into the same folder"
                )
            choices["input"] = "token ids, since the source has no tokenizer"
        return tokenizer

    def elaborate(self, design: Design) -> Network:
        try:
            return design.network()
        except SpecError as error:
            causes = "; ".join(one.message for one in error.diagnostics)
            message = f"cannot make a model of the sizes that {self.source} gives: {causes}"
            raise UserError(message) from error
