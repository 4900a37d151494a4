"""What a table's columns hold, as far as their names and cells show, and which are the labels."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Literal

from runtime.data.readers.columns import TARGET_NAMES
from runtime.data.readers.numbers import is_number
from runtime.data.request import listed
from runtime.errors import UserError

# text         prose
# words        short, and seldom the same twice: names or search terms
# categories   a few values that come again and again
# numbers
# other        ids, dates, lists, or always the same
Kind = Literal["text", "words", "categories", "numbers", "other"]

_JUDGED_CELLS = 1000
_ID = re.compile(r"(.*[\W_])?(u?u?id|idx|index)\d?|unnamed: \d+", re.IGNORECASE)
# In scripts that have no spaces, a character stands for a word.
_UNSPACED = "\u0e00-\u0eff\u2e80-\ua4cf"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_CODE = re.compile(r"[!-~]*[\d/@][!-~]*|[\d\s\W]+")


def kind_of(name: str, cells: Sequence[object]) -> Kind:
    some = cells[:: len(cells) // _JUDGED_CELLS + 1]
    if _ID.fullmatch(name) or any(isinstance(cell, list | dict) for cell in some):
        return "other"
    filled = [text for cell in some if cell is not None and (text := str(cell).strip())]
    if not filled or (len(set(filled)) == 1 and len(some) > 2):
        return "other"
    if 10 * sum(map(is_number, filled)) >= 9 * len(filled):
        return "numbers"
    words = sum(len(_WORD.findall(text[:200])) for text in filled) / len(filled)
    distinct = len(set(filled)) / len(filled)
    if distinct <= 0.5 and (words < 5 or distinct < 0.02):
        return "categories"
    if 2 * sum(bool(_CODE.fullmatch(text[:200])) for text in filled) > len(filled):
        return "other"
    return "text" if words >= 2.5 else "words"


def text_columns(kinds: Mapping[int, Kind]) -> list[int]:
    """Beside prose, a column of names is not what the table is about."""
    by_kind = ([i for i in kinds if kinds[i] == wanted] for wanted in ("text", "words"))
    return next(filter(None, by_kind), [])


def label_column(names: Sequence[str], kinds: Mapping[int, Kind]) -> int | None:
    """Among these columns: the one that is called so, else the only one that could be, or last."""
    named = [i for i in kinds if names[i].casefold() in TARGET_NAMES]
    texts = text_columns(kinds)
    could = named or [i for i in kinds if kinds[i] != "other" and i not in texts]
    if len(could) > 1 and (named or could[-1] != max(kinds)):
        raise UserError(
            f"the target could be among {listed(names[i] for i in could)}; name it with --label"
        )
    return could[-1] if could else None
