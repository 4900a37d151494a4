"""What one cell says: that it is missing, an amount, true or false, a category, or some words."""

from __future__ import annotations

import re
from collections.abc import Sequence

from runtime.data.classes import name_of, tidy
from runtime.data.readers import numbers as spelling
from runtime.data.readers.kinds import UNSPACED

NO_LABEL = frozenset(("", "na", "n/a", "nan", "null", "?", "#n/a", "<na>", "nat", r"\n"))
# These may well be classes. In an input, "None" is what pandas and Python write for a gap.
_NO_VALUE = NO_LABEL | {"none", "-", "--", "\u2013", "\u2014", ".", "n.a.", "#div/0!", "#value!"}
TRUTHS = {
    **dict.fromkeys(("true", "yes", "t", "y", "1"), 1.0),
    **dict.fromkeys(("false", "no", "f", "n", "0"), 0.0),
}
MOST_STRAYS = 5  # different words among a column's numbers or dates, to be taken for missing cells
_WORD = re.compile(rf"[{UNSPACED}]|[^\W_{UNSPACED}]+")
_CLOCK = re.compile(r"(\d{1,3}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?", re.ASCII)


def category_of(cell: str) -> str:
    """The same in any letter case, and for 3 as for the 3.0 of a data frame that has gaps."""
    return name_of(cell).casefold()


def missing_words(more: Sequence[str] = ()) -> frozenset[str]:
    """In lower case, and as categories."""
    return _NO_VALUE.union(map(str.casefold, more), map(category_of, more))


def words_of(cell: str) -> list[str]:
    """The different ones, in order."""
    return list(dict.fromkeys(_WORD.findall(tidy(cell).casefold())))


def is_amount(cell: str) -> bool:
    """Whether it is meant as one, with either decimal mark."""
    if cell.lstrip("-").replace(".", "", 1).isdecimal():
        return True
    return spelling.is_one_number(spelling.unsigned(cell)[0]) or bool(_CLOCK.fullmatch(cell))


def amount_of(cell: str, decimal: str) -> tuple[float, str]:
    """Its number as written, so 12 for 12%, or else NaN; and its currency or percent sign."""
    if ":" in cell and (clock := _CLOCK.fullmatch(cell)):
        return sum(float(part or 0) / 60**i for i, part in enumerate(clock.groups())), ""
    number, sign = spelling.unsigned(cell)
    # No currency is written with three decimals and a comma, so $1,200 is not in doubt.
    is_grouped = not decimal and sign not in ("", "%") and spelling.is_either(number)
    return spelling.value_of(number, "." if is_grouped else decimal), sign
