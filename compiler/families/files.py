"""The small files that describe a published model, wherever they lie."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from runtime.errors import UserError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
UNKNOWN = "unknown, and it may change the model"

Json: TypeAlias = dict[str, Any]


class Files(ABC):
    title: str  # the model, as messages name it
    names: Collection[str]

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    def text(self, name: str) -> str:
        try:
            return self.read(name).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise self.damaged(name, error) from error

    def json(self, name: str, kind: type = dict) -> Any:
        """Empty if there is no such file."""
        try:
            content = json.loads(self.text(name)) if name in self.names else kind()
        except (json.JSONDecodeError, RecursionError) as error:
            raise self.damaged(name, error) from error
        if not isinstance(content, kind):
            raise self.damaged(
                name, f"it should hold a JSON {'list' if kind is list else 'object'}"
            )
        return content

    def damaged(self, name: str, cause: object) -> UserError:
        return UserError(f"cannot read {name} of {self.title}: {cause}")

    def refuse(self, name: str, faults: Collection[str], help: str | None = None) -> None:
        """If a file has any settings that would make ours a different model."""
        if faults:
            lines = [f"{name} of {self.title} has settings that tvmnet does not honour"]
            lines += [f"  {fault}" for fault in faults]
            raise UserError("\n".join(lines + [f"help: {help}"] * bool(help)))


class Held(Files):
    """In memory, as an artifact keeps them."""

    def __init__(self, title: str, contents: Mapping[str, bytes]) -> None:
        self.title, self.names, self._contents = title, contents.keys(), contents

    def read(self, name: str) -> bytes:
        return self._contents[name]


def setting(key: str, value: object) -> str:
    """For a message."""
    written = json.dumps(value)
    return f"{json.dumps(key)[1:-1]} = {written[:60]}{'...' * (len(written) > 60)}"


def unhonoured(
    settings: Json, fixed: Json, known: Collection[str], irrelevant: Collection[str]
) -> list[str]:
    """Those that lack their `fixed` value, or that are neither known nor match a pattern."""
    faults = []
    for key, value in settings.items():
        if value is None or key in known:
            continue
        if key in fixed:
            if value != fixed[key]:
                faults.append(f"{setting(key, value)}: only {json.dumps(fixed[key])} is supported")
        elif not any(fnmatchcase(key, pattern) for pattern in irrelevant):
            faults.append(f"{setting(key, value)}: {UNKNOWN}")
    return faults


def encode_json(content: object) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
