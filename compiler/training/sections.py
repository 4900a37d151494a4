"""The `pretrained` and `data` sections: where the weights come from, and how files are read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, TypeAlias

from compiler.layers.arguments import (
    Configured,
    Name,
    Refusal,
    Value,
    below_one,
    expected,
    flag,
    list_of,
    one_or_more,
    positive,
    show,
    text,
    whole,
)

RESAMPLING = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # as PIL numbers them


def _read_filled(value: Value) -> str:
    if not text(value):
        raise Refusal("must not be empty")
    return text(value)


def _read_columns(value: Value) -> tuple[str, ...]:
    if len(columns := one_or_more(text)(value)) > 2:
        raise expected("one column or two", value)
    return columns


def _read_strings(value: Value) -> tuple[str, ...]:
    return list_of(text)(value if isinstance(value, tuple) else (value,))


Strings: TypeAlias = Annotated[tuple[str, ...] | None, _read_strings]


def _read_classes(value: Value) -> tuple[str, ...]:
    seen = set()
    for name in (classes := list_of(text)(value)):
        if name in seen:
            raise Refusal(f"has {show(name)} twice")
        seen.add(name)
    return classes


def _read_resize(value: Value) -> int | tuple[int, ...]:
    if not isinstance(value, tuple):
        return whole(1)(value)
    if len(value) != 2:
        raise expected("the shorter side, or [height, width]", value)
    return list_of(whole(1))(value)


def _one_of(choices: tuple[str, ...]) -> Callable[[Value], Value]:
    def read(value: Value) -> Value:
        if value not in choices:
            raise expected(f"one of {', '.join(map(show, choices))}", value)
        return value

    return read


@dataclass(frozen=True, kw_only=True)
class Pretrained(Configured):
    name = "pretrained"
    source: Annotated[str, _read_filled]  # a name on the Hugging Face Hub, or a folder
    revision: Annotated[str | None, _read_filled] = None
    reinit: Annotated[tuple[str, ...], _read_strings] = ()
    init_std: Annotated[float | None, positive] = None


@dataclass(frozen=True, kw_only=True)
class Data(Configured):
    """Defaults for the options of the commands that read data."""

    name = "data"
    label: Name = None
    ignore: Strings = None
    columns: Annotated[tuple[str, ...] | None, _read_columns] = None
    tokenizer: Annotated[str | None, _one_of(("bpe",))] = None  # which the first training learns
    holdout: Annotated[float | None, below_one] = None
    classes: Annotated[tuple[str, ...] | None, _read_classes] = None
    resize: Annotated[int | tuple[int, ...] | None, _read_resize] = None
    resample: Annotated[str | None, _one_of(RESAMPLING)] = None
    flip: Annotated[bool | None, flag] = None
    crop: Annotated[int | None, whole(0)] = None
    sample_rate: Annotated[int | None, whole(1)] = None
    # How the training file is written.
    separator: Annotated[str | None, _read_filled] = None
    decimal: Annotated[str | None, _one_of((".", ","))] = None
    header: Annotated[bool | None, flag] = None
    encoding: Annotated[str | None, _read_filled] = None
    sheet: Annotated[str | None, _read_filled] = None
    day_first: Annotated[bool | None, flag] = None
    series: Strings = None
    time: Strings = None
    # A described table's columns.
    numbers: Strings = None
    flags: Strings = None
    dates: Strings = None
    gaps: Strings = None
    categories: Strings = None
    texts: Strings = None
    missing: Strings = None

    @property
    def describes_columns(self) -> bool:
        lists = self.numbers, self.flags, self.dates, self.gaps, self.categories, self.texts
        return any(lists) or bool(self.missing and not self.series)


SECTIONS: dict[str, type[Configured]] = {kind.name: kind for kind in (Pretrained, Data)}
