"""Opening the text files that users have."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from runtime.errors import UserError


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """A text file without its byte-order mark, and with every kind of line end as a newline."""
    try:
        name = codecs.lookup(encoding).name
        file = path.open(encoding=_marked_encoding(path) if name == "utf-8" else name)
    except LookupError as error:
        raise UserError(f"--encoding {encoding} is not a known text encoding") from error
    try:
        with file:
            yield file
    except UnicodeError as error:
        raise UserError(
            f"the file is not {encoding} text; save it as UTF-8, or name its encoding, "
            "as in --encoding cp1252"
        ) from error


def is_unicode(path: Path) -> bool:
    """Whether it can be read without naming an encoding."""
    try:
        with path.open(encoding=_marked_encoding(path)) as file:
            while file.read(1 << 20):
                pass
    except UnicodeError:
        return False
    return True


def _marked_encoding(path: Path) -> str:
    """Excel's "Unicode Text" and PowerShell write UTF-16, with a mark that UTF-8 cannot hold."""
    with path.open("rb") as file:
        is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return "utf-16" if is_wide else "utf-8-sig"
