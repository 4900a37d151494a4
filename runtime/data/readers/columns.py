"""Which of a table's columns are the model's inputs, and which its target."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import NamedTuple

from runtime.data.classes import tidy
from runtime.data.request import Request, listed, suggestion
from runtime.data.signature import Slot
from runtime.errors import UserError

_TARGET_NAMES = ("label", "target", "class", "y", "outcome")


class Heading(NamedTuple):
    header: Sequence[str] | None
    width: int
    unused: frozenset[int] = frozenset()


class Columns(NamedTuple):
    names: Sequence[str]  # of them all
    inputs: list[int]
    labels: list[int]
    lengths: Mapping[str, int]


def choose(heading: Heading, request: Request) -> Columns:
    names = _names(heading, request)
    finder = _Finder(names)
    stored, options, signature = request.reading, request.options, request.signature
    left_out = heading.unused.union(finder.option("--ignore", options.ignore))
    labels = finder.option("--label", options.label)
    if stored.columns:
        inputs = finder.stored(stored.columns, "an input")
        if request.target and labels:
            _refuse_other_target([names[i] for i in labels], names, request)
        elif request.target:
            others = sorted(set(range(len(names))) - left_out - set(inputs))
            labels = finder.stored(stored.labels, "the target") or _new_target(
                names, others, request
            )
        if clash := left_out.union(labels).intersection(inputs):
            raise UserError(f"the model was trained with {names[min(clash)]!r} as an input")
    else:
        others = [i for i in range(len(names)) if i not in left_out and i not in labels]
        if not labels and signature.target:
            labels = _last_columns(others, signature.target, request)
            _refuse_misplaced_label(names, others, labels)
        inputs = [i for i in others if i not in labels]
        finder.refuse_repeats(inputs + labels)

    count = len(inputs)
    lengths = signature.lengths_for(signature.inputs, count)
    if lengths is None:
        wanted = sum(request.elements(slot) for slot in signature.inputs)
        beside = f" beside the target {listed(names[i] for i in labels)}" if labels else ""
        advice = "; leave columns out with --ignore" if count > wanted else ""
        raise UserError(
            f"the model takes {'up to ' * bool(signature.lengths)}{wanted} numbers a sample, and "
            f"the table has {count}{beside}: {listed(names[i] for i in inputs)}{advice}"
        )
    if request.target is None:
        return Columns(names, inputs, [], lengths)
    if len(labels) != (wanted := prod(request.target.sized(lengths))):
        raise UserError(f"the model's target takes {wanted} columns, not {len(labels)}")
    return Columns(names, inputs, labels, lengths)


def _refuse_other_target(given: Sequence[str], names: Sequence[str], request: Request) -> None:
    """To score a table, --label may name a column that takes the place of the stored one."""
    stored = [name.casefold() for name in request.reading.labels]
    if not stored or stored == [name.casefold() for name in given]:
        return
    if request.purpose == "train" or set(stored) <= {name.casefold() for name in names}:
        raise UserError(
            f"the model's target is {listed(request.reading.labels)}, not {listed(given)}\n"
            "help: if it is the same quantity, rename the column; for a new one, build with "
            "--reinit of the last layer"
        )


def choose_target(heading: Heading, request: Request) -> Columns:
    """For a table that has no inputs."""
    names, signature = heading.header or _numbered(heading.width), request.signature
    stored = request.reading.labels
    labels = list(range(heading.width))
    if heading.header and heading.width > 1 and stored and not _are_numbered(stored):
        labels = _Finder(names).stored(stored, "the target")
    lengths = signature.lengths_for([signature.require_target()], len(labels))
    if lengths is None:
        wanted = request.elements(signature.require_target())
        raise UserError(f"the model's target takes {wanted} columns, not {len(labels)}")
    return Columns(names, [], labels, lengths)


def numbered(index: int) -> str:
    """The name of a column that has none."""
    return f"column {index + 1}"


def title(names: Sequence[str], index: int) -> str:
    return names[index] if _are_numbered([names[index]]) else f"column {names[index]!r}"


def _are_numbered(names: Sequence[str]) -> bool:
    return all(name.startswith("column ") and name[7:].isdecimal() for name in names)


def _names(heading: Heading, request: Request) -> Sequence[str]:
    """The header's names. Where this table or the training table had none, position decides."""
    by_number, stored = _numbered(heading.width), request.reading
    was_unnamed = stored.header and _are_numbered(stored.header)
    if heading.header and (not was_unnamed or _are_numbered(heading.header)):
        return [name or number for name, number in zip(heading.header, by_number, strict=True)]
    if not stored.header:
        return by_number
    unlabelled = [name for name in stored.header if name not in stored.labels]
    for names in (stored.header, unlabelled, stored.columns):
        if len(names) == heading.width:
            return names
    target = request.signature.target
    if (
        target
        and not stored.labels
        and heading.width - request.elements(target) == len(stored.columns)
    ):
        return (*stored.columns, *by_number[len(stored.columns) :])
    raise UserError(
        f"the table has {heading.width} columns that cannot be matched by name, and the model was "
        f"trained on {len(stored.header)}: {listed(stored.header)}"
    )


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(map(numbered, range(count)))


def _new_target(names: Sequence[str], others: list[int], request: Request) -> list[int]:
    """For a model that knows its inputs, and has a new head."""
    if len(others) > request.elements(request.signature.require_target()):
        raise UserError(
            f"the target could be among {listed(names[i] for i in others)}; name it with --label"
        )
    return others


def _last_columns(others: list[int], target: Slot, request: Request) -> list[int]:
    signature = request.signature
    if request.target is None and signature.lengths_for(signature.inputs, len(others)) is not None:
        return []
    lengths = signature.lengths_for((*signature.inputs, target), len(others)) or signature.longest
    return others[-prod(target.sized(lengths)) :]


def _refuse_misplaced_label(names: Sequence[str], others: list[int], labels: list[int]) -> None:
    """With the label first, as MNIST's tables have it, the last pixel would pass for a class."""
    named = [i for i in others if names[i].casefold() in _TARGET_NAMES]
    if named and labels and not set(named) & set(labels):
        raise UserError(
            f"the target is the last column, {names[labels[-1]]!r}, unless --label names it, "
            f"but another column is called {names[named[0]]!r}; say which with --label"
        )


class _Finder:
    """Finds a column by its exact name, or else in any letter case."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._exact: dict[str, list[int]] = {}
        self._folded: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            self._exact.setdefault(name, []).append(index)
            self._folded.setdefault(name.casefold(), []).append(index)

    def stored(self, names: Iterable[str], role: str) -> list[int]:
        return [self._one(name, f"which was {role} in training") for name in names]

    def refuse_repeats(self, columns: Iterable[int]) -> None:
        for column in columns:
            self._one(self._names[column], "")

    def option(self, flag: str, value: str | None) -> list[int]:
        """The columns that a flag lists, by name or by number from 1."""
        if value is None:
            return []
        numbers = {str(index + 1): index for index in range(len(self._names))}
        parts = [value] if self._matches(tidy(value)) else value.split(",")
        return [
            numbers[name]
            if name in numbers and not self._matches(name)
            else self._one(name, f"which {flag} names")
            for name in map(tidy, parts)
        ]

    def _matches(self, name: str) -> list[int]:
        return self._exact.get(name) or self._folded.get(name.casefold(), [])

    def _one(self, name: str, reason: str) -> int:
        matches = self._matches(name)
        if not matches:
            raise UserError(
                f"there is no column {name!r}, {reason}{suggestion(name, self._names)}; "
                f"the columns are {listed(self._names)}"
            )
        if len(matches) > 1:
            first, second = (index + 1 for index in matches[:2])
            raise UserError(f"columns {first} and {second} are both named {name!r}")
        return matches[0]
