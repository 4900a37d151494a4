"""Cells that are numbers, dates or ids, and so neither a text nor a column's name."""

from __future__ import annotations

import re
from collections.abc import Sequence

from runtime.data.readers.kinds import kind_of

_JUDGED_CELLS = 200
_DATE_WORD = re.compile(
    r"\b(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|(nov|dec)(ember)?|(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?|at"
    r"|utc|gmt|[a-z]{1,2}[sde]t(?=\W*\Z))\b|(?<=\d)\s*([ap]m|st|nd|rd|th|t|z)(?![a-z])",
    re.IGNORECASE,
)


def is_code(cell: str) -> bool:
    if kind_of("", [cell]) in ("numbers", "other"):
        return True
    rest = _DATE_WORD.sub("", cell[:200])
    return sum(map(str.isdecimal, rest)) > 3 and not any(map(str.isalpha, rest))


def are_codes(cells: Sequence[object]) -> bool:
    """Whether most of those that hold anything are."""
    some = cells[:: len(cells) // _JUDGED_CELLS + 1]
    filled = [text for cell in some if cell is not None and (text := str(cell).strip())]
    return 2 * sum(map(is_code, filled)) > len(filled)


def is_name_above(top: str, codes: Sequence[str]) -> bool:
    """A name such as Q1 passes for an id only above ids of its own form."""
    numbered = re.fullmatch(r"([^\W\d]+)\d{1,2}", top)
    if numbered and not all(code.isalnum() for code in codes):
        return not any(code.startswith(numbered[1]) for code in codes)
    return not is_code(top)
