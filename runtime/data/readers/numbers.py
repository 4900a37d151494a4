"""Numbers as a table writes them, and which of their marks is the decimal one."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from math import nan

from runtime.errors import UserError

_SIGN = r"[+\u2212-]?"
_NUMBER = re.compile(rf"{_SIGN}[.,]?\d[\d.,\s]*(e[+-]?\d+)?", re.IGNORECASE)
_WHOLE = re.compile(rf"{_SIGN}\d+")
_EITHER = re.compile(rf"{_SIGN}[1-9]\d{{0,2}}[.,]\d{{3}}")
_UNIT = (
    r"%|[A-Z]{0,2}[$\xa2-\xa5\u0e3f\u20a0-\u20c0]|USD|EUR|GBP|JPY|CNY|CHF|CAD|AUD|INR|BRL|SEK|NOK"
    r"|DKK|PLN|CZK|kr\.?|zł|Kč|Rs\.?|円|元"
)
_SIGNED = re.compile(rf"({_SIGN})(?:({_UNIT})\s*)?({_SIGN}[\d.,](?:[\d.,\s]*\d)?)(?:\s*({_UNIT}))?")


def unsigned(cell: str) -> tuple[str, str]:
    """An amount without its currency or percent sign, and that sign. Accountants write ($5)."""
    if cell.replace(".", "").isdecimal() and cell.isascii():  # as most are, and quick to tell
        return cell, ""
    cell = unicodedata.normalize("NFKC", cell)  # East Asian input has wide digits and signs
    is_owed = cell.startswith("(") and cell.endswith(")")
    found = _SIGNED.fullmatch(cell[1:-1].strip() if is_owed else cell)
    if not found or (found[2] and found[4]):
        return cell, ""
    return "-" * is_owed + found[1] + found[3], found[2] or found[4] or ""


def other_mark(decimal: str) -> str:
    return "," if decimal == "." else "."


def _written_with(decimal: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}([{other_mark(decimal)} \xa0\u202f]\d{{3}})+"
    return re.compile(
        rf"{_SIGN}(?=[^e]*\d)(\d*|{grouped})([{decimal}]\d*)?(e[+-]?\d+)?", re.IGNORECASE
    )


_WRITTEN_WITH = {decimal: _written_with(decimal) for decimal in ",."}
_TO_PYTHON = {
    decimal: str.maketrans(f"{decimal}\u2212", ".-", f"{other_mark(decimal)} \xa0\u202f")
    for decimal in ",."
}


def is_number(cell: str) -> bool:
    """Whether it is meant as a number, however it is misspelled."""
    return bool(_NUMBER.fullmatch(cell))


def is_one_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _WRITTEN_WITH.values())


def value_of(cell: str, decimal: str) -> float:
    """NaN for all that is not a number. With no known mark, a comma is neither kind."""
    if not _WRITTEN_WITH[decimal or "."].fullmatch(cell) or (not decimal and "," in cell):
        return nan
    return float(cell.translate(_TO_PYTHON[decimal or "."]))


def evident_mark(columns: Sequence[Sequence[str]]) -> str:
    """The decimal mark, if some number can be read no other way."""
    cells = {unsigned(cell)[0] for cell in set().union(*columns)}
    commas, points = ({*filter(one.fullmatch, cells)} for one in _WRITTEN_WITH.values())
    return "," if len(commas - points) > len(points - commas) else "." if points - commas else ""


def refuse_doubtful_points(columns: Sequence[Sequence[str]], separator: str) -> None:
    """For a table with no evident mark. `1.200` is 1200 where the decimal mark is a comma."""
    for cells in (cells for cells in columns if "." in "".join(cells)):
        column = [unsigned(cell)[0] for cell in cells]
        doubtful = [cell for cell in column if "." in cell and _EITHER.fullmatch(cell)]
        if separator == ",":
            # A program that writes 850 with no decimals would write 1.2, not 1.200.
            doubtful = [cell for cell in doubtful if cell.endswith("0")]
        if doubtful and (separator == ";" or any(map(_WHOLE.fullmatch, column))):
            raise UserError(in_doubt(doubtful[0]))


def is_either(cell: str) -> bool:
    return bool(_EITHER.fullmatch(cell))


def in_doubt(cell: str) -> str:
    whole, fraction = re.sub("[.,]", "", cell), float(cell.replace(",", ".").replace("\u2212", "-"))
    return (
        f"{cell!r} could be {whole} or {fraction}; "
        "give the decimal mark, with --decimal . or --decimal ,"
    )
