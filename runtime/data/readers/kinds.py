"""What a table's columns hold, as far as their names and cells show, and which are the labels."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Literal

from runtime.data.readers.columns import TARGET_NAMES
from runtime.data.readers.numbers import is_number
from runtime.data.request import listed
from runtime.errors import UserError

# named text   of any length, under a usual name for a text
# text         prose under another name
# words        short, and seldom the same twice: names or search terms
# names        the same, where the column's name says that they are names
# repeated     a few texts that come again and again, and may as well be labels
# categories   a few values that come again and again
# numbers
# other        ids, dates, lists, or always the same
Kind = Literal["named text", "text", "words", "names", "repeated", "categories", "numbers", "other"]

_JUDGED_CELLS = 1000
_ID = re.compile(r"(.*[\W_])?(u?u?id|idx|index)\d?|unnamed: \d+", re.IGNORECASE)
# In scripts that have no spaces, a character stands for a word.
UNSPACED = "\u0e00-\u0eff\u2e80-\ua4cf"
WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
_CODE = re.compile(r"[!-~]*[\d/@][!-~]*|[\d\s\W]+")

_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # also of snake_case and camelCase
_FOR_CLASSES = {"class", "category", "intent", "topic"}
_FOR_LABELS = {
    *(*TARGET_NAMES, *_FOR_CLASSES, "labels", "sentiment", "emotion"),
    *("score", "rating", "stars", "similarity", "relevance"),
}
_FOR_TEXTS = {
    *("text", "sentence", "body", "content", "message", "comment", "review", "tweet", "utterance"),
    *("title", "description", "query", "question", "answer", "passage", "document", "prompt"),
    *("response", "anchor", "positive", "premise", "hypothesis", "subject"),
}
_FOR_NAMES = {"name", "username", "user", "customer", "author", "agent", "sender"}


def kind_of(name: str, cells: Sequence[object]) -> Kind:
    some = cells[:: len(cells) // _JUDGED_CELLS + 1]
    if any(isinstance(cell, list | dict) for cell in some):
        return "other"
    filled = [text for cell in some if cell is not None and (text := str(cell).strip())]
    if not filled or (len(set(filled)) == 1 and len(some) > 2):
        return "other"
    distinct = len(set(filled)) / len(filled)
    if distinct > 0.5 and _ID.fullmatch(name):
        return "other"
    if 10 * sum(map(is_number, filled)) >= 9 * len(filled):
        return "other" if _count_rows(filled) and not _mentions_labels(name) else "numbers"
    return _kind_of_words(name, [text[:200] for text in filled], distinct)


def _kind_of_words(name: str, cells: Sequence[str], distinct: float) -> Kind:
    words = sum(len(WORD.findall(text)) for text in cells) / len(cells)
    is_short, is_for_labels = words < 5, _mentions_labels(name)
    is_for_texts = subject(name) in _FOR_TEXTS and not is_for_labels
    if distinct <= 0.5 and (is_for_labels or (is_short and not is_for_texts)):
        return "categories"
    if distinct <= 0.2:
        return "repeated"
    if is_for_texts:
        return "named text"
    if 2 * sum(bool(_CODE.fullmatch(text)) for text in cells) > len(cells):
        return "other"
    if is_short and subject(name) in _FOR_NAMES:
        return "names"
    are_proper = is_short and 2 * sum(map(str.istitle, cells)) > len(cells)
    return "words" if words < 2.5 or are_proper else "text"


def text_columns(kinds: Mapping[int, Kind]) -> list[int]:
    """Among the columns that are not the labels. Unlike kinds may or may not make a pair."""
    named, prose = _of(kinds, "named text"), _of(kinds, "text")
    found = named or prose or _of(kinds, "words") or _of(kinds, "repeated") or _of(kinds, "names")
    rivals = _of(kinds, "text", "repeated") if named else _of(kinds, "words", "repeated")
    if not set(rivals) <= set(found):
        numbers = [str(i + 1) for i in sorted({*found, *rivals})]
        raise UserError(
            f"the texts could be in columns {', '.join(numbers[:-1])} and {numbers[-1]}; "
            "name one with --columns, or two for pairs"
        )
    return found


def label_column(names: Sequence[str], kinds: Mapping[int, Kind]) -> int | None:
    """Among these columns: the only one that could be, or the only one that is called so."""
    has_texts = bool(_of(kinds, "named text", "text"))
    likely = _of(kinds, "categories", "numbers") + _of(kinds, "repeated") * has_texts
    unlikely = _of(kinds, "words") * has_texts
    unlikely += [i for i in _of(kinds, "repeated") if subject(names[i]) not in _FOR_TEXTS]
    could = {*likely, *unlikely, *(i for i in kinds if names[i].casefold() in TARGET_NAMES)}
    called = [i for i in could if names[i].casefold() in _FOR_LABELS]
    best = called or [i for i in could if _mentions_labels(names[i])] or likely or unlikely
    if len(best) > 1:
        choices = listed(names[i] for i in sorted({*best, *likely}))
        raise UserError(f"the target could be among {choices}; name it with --label")
    return best[0] if best else None


def is_for_classes(name: str) -> bool:
    """Whether numbers under this name are codes, and no amounts."""
    return subject(name) in {*_FOR_CLASSES, "id", "code"}


def _of(kinds: Mapping[int, Kind], *wanted: Kind) -> list[int]:
    return [i for i in kinds if kinds[i] in wanted]


def _mentions_labels(name: str) -> bool:
    words = (word.lower() for word in _NAME_WORD.findall(name) if len(word) > 1)
    return name.casefold() in _FOR_LABELS or not _FOR_LABELS.isdisjoint(words)


def subject(name: str) -> str:
    """A name's last word, as in `review_text`, `sentence1` and `text_a`."""
    return next((word.lower() for word in _NAME_WORD.findall(name)[::-1] if len(word) > 1), "")


def _count_rows(cells: Sequence[str]) -> bool:
    """Whether whole numbers go up in even steps, for too long to be classes in order."""
    if len(cells) < 10 or not all(cell.isdecimal() and len(cell) < 19 for cell in cells):
        return False
    steps = {after - before for before, after in pairwise(map(int, cells))}
    return len(steps) == 1
