"""Which names in a file feed each target: those that `--label` gives, or the target's own."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Mapping, Sequence

from runtime.data.classes import tidy
from runtime.data.readers.finder import Finder
from runtime.data.request import Request, listed, suggestion
from runtime.data.signature import Slot
from runtime.errors import UserError
from runtime.executors.base import TARGET


def labelled(finder: Finder, request: Request) -> dict[str, list[int]]:
    """The columns that `--label` gives each target, or else the spec's `label`."""
    sizes = {slot.name: request.elements(slot) for slot in request.signature.targets}

    def columns(label: str | None, source: str) -> dict[str, list[int]]:
        chosen = assigned(label, sizes, finder.names) if sizes else {}
        return {target: finder.named(source, names) for target, names in chosen.items()}

    is_stored = bool(request.reading.labels)
    if request.options.label or (is_stored and request.purpose != "train"):
        return columns(request.options.label, "--label")
    try:
        return columns(request.signature.data.label, "the spec's `label`")
    except UserError:
        if request.targets and not is_stored:
            raise
        return {}


def left_out(unused: frozenset[int], finder: Finder, request: Request) -> frozenset[int]:
    """A column that the spec leaves out need not be there, and gives way to one that is read."""
    options, stated, stored = request.options, request.signature.data, request.reading
    has_no_target = not request.signature.targets
    given = finder.option("--ignore", options.ignore)
    given += finder.option("--label", options.label if has_no_target else None)
    names = list(stated.ignore if options.ignore is None else ())
    names += [stated.label] if has_no_target and stated.label and not options.label else []
    read = {*stored.columns, *stored.texts, *stored.labels}
    read.update(*(option.split(",") for option in (options.label, options.columns) if option))
    return unused.union(given, *(finder.optional(name) for name in names if name not in read))


def assigned(
    option: str | None, sizes: Mapping[str, int], names: Collection[str]
) -> dict[str, list[str]]:
    """The names that `--label` gives each target that it mentions.

    `sizes` says how many names each target takes, and `names` are those that the file has.
    """
    if not option:
        return {}
    folded = {name.casefold() for name in names}
    parts = [option] if tidy(option).casefold() in folded else option.split(",")
    chosen: dict[str, list[str]] = {}
    loose: list[str] = []
    current = loose
    for part in map(tidy, parts):
        target, equals, name = map(tidy, part.partition("="))
        if not equals or part.casefold() in folded or TARGET in sizes:
            current.append(part)
        elif target in sizes:
            current = chosen.setdefault(target, [])
            current.append(name)
        else:
            raise UserError(
                f"--label names the target {target!r}{suggestion(target, sizes)}, "
                f"and the model has {listed(sizes)}"
            )
    others = {target: size for target, size in sizes.items() if target not in chosen}
    return chosen | _shared_out(loose, others, folded) if loose else chosen


def _shared_out(
    loose: list[str], sizes: dict[str, int], folded: Collection[str]
) -> dict[str, list[str]]:
    """A name with no target before it goes to its namesake, or to the only target that has none."""
    if len(sizes) == 1:
        return dict.fromkeys(sizes, loose)
    single = {target.casefold(): target for target, size in sizes.items() if size == 1}
    chosen = {single[name.casefold()]: [name] for name in loose if name.casefold() in single}
    left = [name for name in loose if [name] not in chosen.values()]
    lacking = [target for target in sizes if target.casefold() not in folded]
    if left and len(lacking) != 1:
        example = f"{next(iter(lacking or sizes), 'TARGET')}={left[0]}"
        raise UserError(
            f"--label does not say which target {left[0]!r} is for; "
            f"write it like --label {shlex.quote(example)}"
        )
    return chosen | {lacking[0]: left} if left else chosen


def own_columns(target: Slot, names: Sequence[str]) -> list[int]:
    """The columns of a vector `box`: box_0 and on in that order, or box_x and the like."""
    own = re.compile(rf"{re.escape(target.name)}(?:[\W_]?(\d+)\W?|[\W_].+)", re.IGNORECASE)
    found = {index: match for index, name in enumerate(names) if (match := own.fullmatch(name))}
    numbers = {index: int(match[1]) for index, match in found.items() if match[1]}
    return sorted(numbers, key=numbers.__getitem__) if len(numbers) == len(found) else list(found)


def remedy(target: Slot, kind: str) -> str:
    """For a declared target that was not found."""
    if target.name == TARGET:
        return ""
    return f"\nhelp: if it has another name there, give --label {target.name}={kind}"
