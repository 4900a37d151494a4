"""Fills in the templates of the C folder."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from numpy.typing import ArrayLike

FOLDER = "c"
# At up to four characters each, within the 4,095 that C99 promises for a line.
LINE_BYTES = 1000


def prefix(model: str) -> str:
    """A user's names reach C identifiers only behind a prefix, so none is a keyword or a macro."""
    return f"tvmnet_{model}"


def render(name: str, model: str, path: str | None = None, /, **context: Any) -> dict[str, bytes]:
    """One file, by its path in the artifact."""
    template = _environment().get_template(f"{name}.jinja")
    text = template.render(model=model, net=prefix(model), NET=prefix(model).upper(), **context)
    return {f"{FOLDER}/{path or name}": text.encode()}


def string_literal(text: str) -> str:
    return f'"{"".join(map(_escaped, text.encode()))}"'


def _escaped(byte: int) -> str:
    """A question mark could start a trigraph."""
    if byte in b'"\\?':
        return f"\\{chr(byte)}"
    return chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}"


def _byte_lines(words: ArrayLike) -> list[str]:
    """As the contents of string literals, which compile many times faster than numbers."""
    spellings = np.array([_escaped(byte) for byte in range(256)], "S4")
    data = np.asarray(words, "<u4").view(np.uint8)
    lines = (spellings[data[at : at + LINE_BYTES]] for at in range(0, len(data), LINE_BYTES))
    return [line.tobytes().translate(None, b"\0").decode() for line in lines]


def _float_bits(values: ArrayLike) -> str:
    """Initialisers of words. Bit patterns are exact."""
    return ", ".join(f"{{{bits:#010x}}}" for bits in np.asarray(values, np.float32).view(np.uint32))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "string_literal": string_literal,
        "float_bits": _float_bits,
        "byte_lines": _byte_lines,
    }
    environment.globals["LINE_BYTES"] = LINE_BYTES
    return environment
