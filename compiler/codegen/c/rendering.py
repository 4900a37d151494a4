"""Fills in the templates of the C folder."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from numpy.typing import ArrayLike

FOLDER = "c"
_WORDS_IN_LINE = 8


def prefix(model: str) -> str:
    """A user's names reach C identifiers only behind a prefix, so none is a keyword or a macro."""
    return f"tvmnet_{model}"


def render(name: str, model: str, **context: Any) -> dict[str, bytes]:
    """One file, by its path in the artifact."""
    template = _environment().get_template(f"{name}.jinja")
    text = template.render(model=model, net=prefix(model), NET=prefix(model).upper(), **context)
    return {f"{FOLDER}/{name}": text.encode()}


def string_literal(text: str) -> str:
    """A question mark could start a trigraph."""
    escaped = (
        f"\\{chr(byte)}" if byte in b'"\\?' else chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}"
        for byte in text.encode()
    )
    return f'"{"".join(escaped)}"'


def _float_bits(values: ArrayLike) -> str:
    """Bit patterns are exact, and far quicker to print and to compile than decimals."""
    are_words = np.asarray(values).dtype == np.int32
    data, size = np.asarray(values, ">i4" if are_words else ">f4").tobytes(), 4 * _WORDS_IN_LINE
    lines = (data[start : start + size].hex(",", 4) for start in range(0, len(data), size))
    return "\n".join(f"    0x{line.replace(',', ', 0x')}," for line in lines)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"string_literal": string_literal, "float_bits": _float_bits}
    return environment
