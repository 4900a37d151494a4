"""What a column holds, as far as its name and some of its cells show."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Literal, NamedTuple

from runtime.data.readers.kinds import WORD, subject
from runtime.data.readers.numbers import is_number
from runtime.data.tables import dates, values

Kind = Literal["numbers", "flags", "dates", "categories", "texts"]

_FOR_IDS = {"id", "uid", "uuid", "guid", "idx", "index", "key", "no", "nr", "number", "row"}
_FOR_CODES = {"id", "code", "zip", "zipcode", "postcode"}
_FOR_TIMES = {"year", "age", "day", "week", "month", "time", "step"}
_FEW = 20  # different values, which can always be categories
_PROBES = 200
_AN_ID = "an id"


class Verdict(NamedTuple):
    kind: Kind | None  # None if it is left out
    reason: str = ""  # for that
    strays: tuple[str, ...] = ()  # words that are read as missing


def judge(name: str, cells: Sequence[str], rows: int) -> Verdict:
    """`rows` counts the table's, which may be more than these cells."""
    missing = values.missing_words()
    counts: Counter[str] = Counter()
    for cell, count in Counter(cells).items():
        if (cell := cell.strip()).casefold() not in missing:
            counts[cell] += count
    if not counts:
        return Verdict(None, "always empty")
    if len(counts) <= _FEW:
        names = set(map(values.category_of, counts))
        if len(names) == 1:
            # A box that is ticked or left empty says as much as yes and no.
            is_full = counts.total() == len(cells)
            return Verdict(None, "always the same") if is_full else Verdict("categories")
        if any(map(str.isalpha, names)) and _are_truths(names):
            return Verdict("flags")
    if (strays := _strays(counts, values.is_amount)) is not None:
        return _of_numbers(name, counts, strays, rows)
    if (strays := _strays(counts, dates.is_date)) is not None:
        return Verdict("dates", strays=strays)
    return _of_words(name, counts)


def _are_truths(names: set[str]) -> bool:
    """F is also female, and N north, but not beside T and Y."""
    return names <= values.TRUTHS.keys() and len({values.TRUTHS[name] for name in names}) == 2


def _strays(counts: Counter[str], is_of_kind: Callable[[str], bool]) -> tuple[str, ...] | None:
    """The few words that stand among a column's values, if it is one of this kind."""
    found = []
    for cell in counts:
        if not is_of_kind(cell):
            found.append(cell)
            if len(found) > values.MOST_STRAYS:
                return None
    if found and len(counts) - len(found) <= _FEW:
        return None
    # A misspelled number is no gap, and the reader will say where it is.
    return tuple(cell for cell in found if not is_number(cell))


def _of_numbers(name: str, counts: Counter[str], strays: tuple[str, ...], rows: int) -> Verdict:
    names = (values.category_of(cell) for cell in counts if cell not in strays)
    whole = list(takewhile(str.isdecimal, names))
    if len(whole) + len(strays) < len(counts):
        return Verdict("numbers", strays=strays)
    about, total = _subject(name), counts.total()
    if about == "date" and all(len(cell) == 8 and dates.is_date(cell) for cell in whole):
        return Verdict("dates", strays=strays)
    are_unique = len(counts) >= 0.95 * total and total >= 10
    do_count = len(counts) == total and about not in _FOR_TIMES and _count_rows(whole, rows)
    if are_unique and (about in _FOR_IDS or do_count):
        return Verdict(None, _AN_ID)
    if about in _FOR_CODES or any(len(cell) > 2 and cell.startswith("0") for cell in whole):
        return Verdict("categories") if _do_repeat(counts) else Verdict(None, _AN_ID)
    return Verdict("numbers", strays=strays)


def _count_rows(whole: Sequence[str], rows: int) -> bool:
    """Whether these different numbers are from a run as long as the table."""
    numbers = [int(cell[:18]) for cell in whole]
    return 0.99 * rows <= max(numbers) - min(numbers) + 1 <= rows


def _of_words(name: str, counts: Counter[str]) -> Verdict:
    some = list(counts)[:: len(counts) // _PROBES + 1]
    words = sum(len(WORD.findall(cell[:200])) for cell in some) / len(some)
    if len(counts) > _PROBES:
        for kind, is_of_kind in (("numbers", values.is_amount), ("dates", dates.is_date)):
            if sum(map(is_of_kind, some)) >= 0.9 * len(some) and _subject(name) not in _FOR_CODES:
                example = next(cell for cell in counts if not is_of_kind(cell))
                return Verdict(None, f"mostly {kind}, but also cells such as {example[:40]!r}")
    if _do_repeat(counts) and (words < 5 or len(counts) <= _PROBES):
        return Verdict("categories")
    if words >= 2.2 and _subject(name) not in _FOR_IDS:
        return Verdict("texts")
    return Verdict(None, _AN_ID if _subject(name) in _FOR_IDS else "seldom the same twice, as ids")


def _do_repeat(counts: Counter[str]) -> bool:
    return 2 * len(counts) <= counts.total() or len(counts) < min(_FEW, counts.total())


def _subject(name: str) -> str:
    return "number" if re.fullmatch(r"#|unnamed: \d+", name, re.IGNORECASE) else subject(name)
