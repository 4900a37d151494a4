"""Which of a table's columns are the model's inputs, and which its targets."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from math import prod
from typing import NamedTuple

from runtime.data.readers.finder import Finder
from runtime.data.readers.heading import Heading, are_numbered, names_of
from runtime.data.readers.labels import labelled, left_out, own_columns, remedy
from runtime.data.request import Request, listed, suggestion
from runtime.data.signature import Slot
from runtime.errors import UserError
from runtime.executors.base import TARGET

TARGET_NAMES = ("label", "target", "class", "y", "outcome")

Targets = dict[str, list[int]]  # the columns of each


class Columns(NamedTuple):
    names: Sequence[str]  # of them all
    inputs: list[int]
    targets: Mapping[str, list[int]]
    lengths: Mapping[str, int]
    passed_label: int | None = None  # a column taken for labels that the model has no use for


def choose(heading: Heading, request: Request) -> Columns:
    names = names_of(heading, request)
    finder = Finder(names)
    stored, signature = request.reading, request.signature
    unused = left_out(heading.unused, finder, request)
    targets, passed_label = labelled(finder, request), None
    namesakes: dict[str, int] = {}
    if stored.columns:
        inputs = finder.stored(stored.columns, "an input")
        _add_stored(targets, finder, request)
        others = sorted(set(range(len(names))) - unused - set(inputs))
        for slot in _add_namesakes(targets, finder, others, request.targets, request):
            targets[slot.name] = new_target(slot, finder, spare(others, targets), request)
        if clash := unused.union(*targets.values()).intersection(inputs):
            raise UserError(f"the model was trained with {names[min(clash)]!r} as an input")
    else:
        others = [i for i in range(len(names)) if i not in unused]
        namesakes = _input_namesakes(finder, spare(others, targets), request)
        # They go first, so that none is taken for a target that comes last.
        others.sort(key=lambda column: column not in namesakes.values())
        if lacking := _add_namesakes(targets, finder, others, signature.targets, request):
            targets |= _last_columns(lacking, finder, spare(others, targets), request)
        inputs = spare(others, targets)
        if signature.loss and not signature.targets:
            passed_label = _passed_label(names, inputs, request)
            inputs = [i for i in inputs if i != passed_label]
        finder.refuse_repeats(chain(inputs, *targets.values()))

    count = len(inputs)
    lengths = signature.lengths_for(signature.inputs, count)
    if lengths is None:
        wanted = sum(request.elements(slot) for slot in signature.inputs)
        labels = [names[i] for i in chain(*targets.values())]
        beside = f" beside the target {listed(labels)}" if labels else ""
        advice = "; leave columns out with --ignore" if count > wanted else ""
        advice += "\nhelp: `tvmnet new --data` writes a spec that fits a table" * (
            not stored.columns
        )
        raise UserError(
            f"the model takes {'up to ' * bool(signature.lengths)}{wanted} numbers a sample, and "
            f"the table has {count}{beside}: {listed(names[i] for i in inputs)}{advice}"
        )
    if namesakes:
        inputs = _with_namesakes_placed(inputs, namesakes, lengths, request)
    targets = {slot.name: targets[slot.name] for slot in request.targets}
    lengths = _with_target_lengths(lengths, count, targets, request)
    return Columns(names, inputs, targets, lengths, passed_label)


def choose_targets(heading: Heading, request: Request) -> Columns:
    """For a table that has no inputs."""
    names = heading.names
    finder, everything, targets = Finder(names), list(range(heading.width)), Targets()
    stored = [name for slot in request.targets for name in request.about(slot).stored.columns]
    if heading.header and heading.width > 1 and not are_numbered(stored):
        _add_stored(targets, finder, request)
    for slot in _add_namesakes(targets, finder, everything, request.targets, request):
        if len(request.targets) > 1:
            raise not_found(slot, finder, request)
        targets[slot.name] = everything
    return of_targets(names, targets, request)


def of_targets(names: Sequence[str], targets: Targets, request: Request) -> Columns:
    """Where no column is an input's number."""
    targets = {slot.name: targets[slot.name] for slot in request.targets}
    lengths = _with_target_lengths(request.signature.longest, 0, targets, request)
    return Columns(names, [], targets, lengths)


def named_targets(
    finder: Finder, others: list[int], request: Request
) -> tuple[Targets, list[Slot]]:
    """Those that an option, the reading or their own names give, and the targets that remain."""
    targets = labelled(finder, request)
    _add_stored(targets, finder, request)
    return targets, _add_namesakes(targets, finder, others, request.targets, request)


def _add_stored(targets: Targets, finder: Finder, request: Request) -> None:
    for slot in request.targets:
        stored = request.reading.names_of(slot.name).columns
        if stored and slot.name in targets:
            given = [finder.names[i] for i in targets[slot.name]]
            _refuse_other_target(given, finder.names, request.about(slot))
        elif stored:
            try:
                targets[slot.name] = finder.stored(stored, slot.title)
            except UserError as error:
                advice = "\nhelp: if it has another name there, give --label COLUMN"
                raise UserError(f"{error}{remedy(slot, 'COLUMN') or advice}") from None


def _add_namesakes(
    targets: Targets, finder: Finder, others: list[int], slots: Sequence[Slot], request: Request
) -> list[Slot]:
    """Give declared targets the columns of their names. Return the targets that still have none."""
    declared = [slot for slot in slots if slot.name not in (TARGET, *targets)]
    # Single columns come first, so that `size_class` is not taken for a part of `size`.
    for slot in sorted(declared, key=request.elements):
        count = request.elements(slot)
        found = own_columns(slot, finder.names) if count > 1 else finder.optional(slot.name)
        free = spare(others, targets)
        found = [column for column in found if column in free]
        if request.signature.lengths_for([slot], len(found)) is not None:
            targets[slot.name] = found
    return [slot for slot in slots if slot.name not in targets]


def _input_namesakes(finder: Finder, free: list[int], request: Request) -> dict[str, int]:
    """The column that has the name of each input of one number, if the model has several inputs."""
    inputs = request.signature.inputs
    if len(inputs) == 1 or request.reading.is_of_first_release:
        return {}
    single = (slot.name for slot in inputs if request.elements(slot) == 1)
    named = {column: name for name in single for column in finder.optional(name) if column in free}
    return {name: column for column, name in named.items()}


def _with_namesakes_placed(
    inputs: list[int], namesakes: Mapping[str, int], lengths: Mapping[str, int], request: Request
) -> list[int]:
    """The other columns fill the other inputs, in order."""
    rest = (column for column in inputs if column not in namesakes.values())
    placed: list[int] = []
    for slot in request.signature.inputs:
        is_named = namesakes.get(slot.name) in inputs
        placed += [namesakes[slot.name]] if is_named else islice(rest, prod(slot.sized(lengths)))
    return placed


def spare(columns: list[int], targets: Targets) -> list[int]:
    taken = set(chain(*targets.values()))
    return [column for column in columns if column not in taken]


def not_found(target: Slot, finder: Finder, request: Request) -> UserError:
    name, count = target.name, request.elements(target)
    wanted = f"there is no column {name!r}{suggestion(name, finder.names)}"
    if count > 1:
        wanted = f"there are not {count} columns named like '{name}_0'"
    return UserError(
        f"{wanted}, for {target.title}; the columns are {listed(finder.names)}"
        + remedy(target, "COLUMN,COLUMN" if count > 1 else "COLUMN")
    )


def _with_target_lengths(
    lengths: dict[str, int], inputs: int, targets: Targets, request: Request
) -> dict[str, int]:
    """The targets' columns give any length that the inputs' columns do not."""
    signature = request.signature
    slots = (*(signature.inputs if inputs else ()), *request.targets)
    lengths = signature.lengths_for(slots, inputs + sum(map(len, targets.values()))) or lengths
    for slot in request.targets:
        if (found := len(targets[slot.name])) != (wanted := prod(slot.sized(lengths))):
            title = "the model's target" if slot.name == TARGET else slot.title
            raise UserError(f"{title} takes {wanted} columns, not {found}")
    return lengths


def _refuse_other_target(given: Sequence[str], names: Sequence[str], request: Request) -> None:
    """--label may name a column that takes the place of the stored one.

    To train, that takes stored classes, which show whether it is the same quantity.
    """
    stored = [name.casefold() for name in request.stored.columns]
    if stored == [name.casefold() for name in given]:
        return
    is_unchecked = request.purpose == "train" and not request.stored.classes
    if is_unchecked or set(stored) <= {name.casefold() for name in names}:
        raise UserError(
            f"the model's target is {listed(request.stored.columns)}, not {listed(given)}\n"
            "help: if it is the same quantity, rename the column; for a new one, build with "
            f"{request.reinit_of_head}"
        )


def new_target(target: Slot, finder: Finder, others: list[int], request: Request) -> list[int]:
    """For a model that knows its inputs, and has a new head."""
    if len(request.targets) > 1:
        raise not_found(target, finder, request)
    if len(others) > request.elements(target):
        raise UserError(
            f"the target could be among {listed(finder.names[i] for i in others)}; "
            "name it with --label"
        )
    return others


def _last_columns(
    lacking: list[Slot], finder: Finder, others: list[int], request: Request
) -> Targets:
    """For a lone target, or for several in their order if the table names no column."""
    signature, targets = request.signature, Targets()
    if not request.targets and signature.lengths_for(signature.inputs, len(others)) is not None:
        return targets
    if len(signature.targets) > 1 and not are_numbered(finder.names):
        raise not_found(lacking[0], finder, request)
    lengths = signature.lengths_for((*signature.inputs, *lacking), len(others)) or signature.longest
    for slot in reversed(lacking):
        targets[slot.name] = spare(others, targets)[-prod(slot.sized(lengths)) :]
    _refuse_misplaced_label(finder.names, others, list(chain(*targets.values())))
    return targets


def _passed_label(names: Sequence[str], others: list[int], request: Request) -> int | None:
    """For a model with no target: the one column too many, if that is the table's label."""
    signature = request.signature
    fits = (signature.lengths_for(signature.inputs, len(others) - n) is not None for n in (0, 1))
    if tuple(fits) != (False, True):
        return None
    if named := [i for i in others if names[i].casefold() in TARGET_NAMES]:
        return named[0] if len(named) == 1 else None
    first, before, last = (re.sub(r"\d+", "", names[others[i]]).casefold() for i in (0, -2, -1))
    is_in_series = before == last and not are_numbered(names)
    return None if is_in_series or re.fullmatch(r"(.*[\W_])?(id|index)", first) else others[-1]


def _refuse_misplaced_label(names: Sequence[str], others: list[int], labels: list[int]) -> None:
    """With the label first, as MNIST's tables have it, the last pixel would pass for a class."""
    named = [i for i in others if names[i].casefold() in TARGET_NAMES]
    if named and labels and not set(named) & set(labels):
        raise UserError(
            f"the target is the last column, {names[labels[-1]]!r}, unless --label names it, "
            f"but another column is called {names[named[0]]!r}; say which with --label"
        )
