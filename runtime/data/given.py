"""What a Python caller gives: arrays, data frames, and class names in place of their numbers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runtime.data import classes, positions
from runtime.data.arrays import checked_arrays
from runtime.data.given_frames import ByColumn, holds_columns, is_described, is_frame, texts
from runtime.data.given_texts import are_texts, single_texts, texts_of
from runtime.data.language.examples import is_conversation
from runtime.data.lengths import is_list
from runtime.data.padded import unpadded
from runtime.data.reading import Reading
from runtime.data.request import Request, Samples, listed
from runtime.data.signature import Array, Signature
from runtime.data.slots import by_name
from runtime.data.texts import Texts, TextTable, feeds_of, for_labels, tokenised, warn_of
from runtime.errors import UserError
from runtime.executors.base import TARGET


class Given(NamedTuple):
    x: Any
    y: Any = None

    @staticmethod
    def for_loss(x: Any, y: Any, signature: Signature) -> Given:
        return Given(x, targets_for(x, signature) if y is None else y)


def targets_for(x: Any, signature: Signature) -> Any:
    """What stands for a `y` that was left out: none is needed, or `x` has them too."""
    signature.require_loss()
    if _holds_words(x, signature):
        return ""
    if is_series(x, signature):
        return ""
    if is_frame(x) and (TARGET not in signature.slots or signature.data.label):
        return ""
    if [slot.name for slot in signature.targets] == [signature.partner] and are_texts(x):
        return ""
    if signature.targets:
        names = [slot.name for slot in signature.targets if slot.name != TARGET]
        raise UserError("the targets y are missing" + (f": {listed(names)}" if names else ""))
    return None


def are_two_samples(given: Any, signature: Signature) -> bool:
    """And so no pair (x, y)."""
    if not isinstance(given, list):
        return False
    if signature.language:
        return all(isinstance(one, str | Mapping) or is_conversation(one) for one in given)
    return bool(signature.partner) and are_texts(given)


def is_series(x: Any, signature: Signature) -> bool:
    """Whether this is a table to cut into windows. An array is windows already."""
    return bool(signature.data.series) and is_frame(x)


def read_given(given: Given, request: Request) -> Samples:
    if is_series(given.x, request.signature):
        from runtime.data.readers import frames

        if not isinstance(given.y, str | None):
            raise UserError("a series holds its own targets; leave y out")
        samples = frames.series(given.x, given.y, request)
        summary = f"a data frame ({samples.part})" if samples.part else "a data frame"
        return samples._replace(dataset=replace(samples.dataset, summary=summary))
    if _holds_words(given.x, request.signature):
        from runtime.data import given_language

        return given_language.read(given.x, given.y, request)
    if holds_texts(given.x, request.signature):
        samples = tokenised(_texts(given.x, given.y, request), request)
        summary = "a data frame" if is_frame(given.x) else "texts"
        return samples._replace(dataset=replace(samples.dataset, summary=summary))
    if are_files(given.x, request.signature):
        from runtime.data.readers import folders, images, sounds

        labels, reading = ({}, request.reading) if given.y is None else _targets(given.y, request)
        are_sounds = request.signature.data.sample_rate or folders.is_sound(Path(given.x[0]))
        read_files = sounds.read_files if are_sounds else images.read_files
        return read_files(given.x, labels, replace(request, reading=reading))
    if is_described(given.x, request):
        samples = _described(given.x, given.y, request)
        return samples._replace(dataset=replace(samples.dataset, summary="a data frame"))
    x, y, reading = as_arrays(given.x, given.y, request)
    dataset = checked_arrays(request.signature, request.signature.feeds(x, y))
    summary = "a data frame" if is_frame(given.x) else "arrays"
    return Samples(replace(dataset, summary=summary), reading)


def as_arrays(x: Any, y: Any, request: Request) -> tuple[Any, Any, Reading]:
    """What `Signature.check` takes, and the request's reading with the names that these add."""
    reading = request.reading
    # First, since a tiny model's whole step takes microseconds.
    if type(x) is np.ndarray and not request.signature.tokenizer and _are_plain(x, y, reading):
        return x, y, reading
    if is_series(x, request.signature):
        raise UserError("a step takes windows, as arrays; give a data frame to `fit`")
    if _holds_words(x, request.signature):
        from runtime.data import given_language

        if y is not None:
            request.signature.require_loss()
        return *given_language.feeds(x, y, request), reading
    if is_described(x, request):
        return *_described_arrays(x, y, request), reading
    if reading.columns and isinstance(x, Mapping) and holds_columns(x, request):
        x = ByColumn(x)
    if request.signature.tokenizer and not holds_texts(x, request.signature):
        x, y = unpadded(x, y, request.signature)
    if _are_plain(x, y, reading):
        return x, y, reading
    if y is not None:
        request.signature.require_loss()
    if holds_texts(x, request.signature):
        texts, labels, reading, _ = _texts(x, y, request)
        feeds, cut = feeds_of(texts, replace(request, reading=reading))
        warn_of(cut, request.signature)
        targets = {
            slot.name: feeds.pop(slot.name) for slot in request.targets if slot.name in feeds
        }
        return feeds, {**targets, **labels} or None, reading
    has_frames = isinstance(x, Mapping) and any(map(is_frame, x.values()))
    if has_frames or is_frame(x):
        from runtime.data.readers import frames

        if has_frames:
            x, reading = frames.each_input(x, request)
        elif lists := frames.with_lists(x, _as_label(y), request):
            x, labels, reading = lists
            if labels or y is None or isinstance(y, str):
                return x, labels or None, reading
        elif (label := _as_label(y)) is not None:
            x, y, reading = frames.with_targets(x, label, request)
            return x, y or None, reading
        else:
            x, reading = frames.inputs(x, y, request)
    if y is None:
        return x, None, reading
    return x, *_targets(y, replace(request, reading=reading))


def _described(x: Any, y: Any, request: Request) -> Samples:
    from runtime.data.readers import frames

    label = _as_label(y)
    targets: dict[str, Any] | None = {} if y is None else None
    if y is not None and label is None:
        targets, reading = _targets(y, request)
        request = replace(request, reading=reading)
    return frames.described(x if is_frame(x) else ByColumn(x), label, targets, request)


def _described_arrays(x: Any, y: Any, request: Request) -> tuple[Any, Any]:
    reading = request.reading
    if y is not None and (not reading.table or any(map(reading.is_open, request.signature.inputs))):
        raise UserError(
            "one batch is too little to learn a table's categories and scales from; "
            "call fit first, with steps=1 if need be"
        )
    dataset = _described(x, y, request).dataset
    warn_of(dataset.notes, request.signature)
    (feeds,) = dataset.source.read(iter([np.arange(len(dataset.source))]))
    return feeds, {s.name: feeds.pop(s.name) for s in request.targets if s.name in feeds} or None


def _holds_words(x: Any, signature: Signature) -> bool:
    """Whether a language model is given texts, conversations or a table of them, and not tokens."""
    if not signature.language:
        return False
    if is_frame(x):
        name = signature.inputs[0].name
        return name not in x.columns or _holds_words(x[name], signature)
    if isinstance(x, Mapping):
        return any(_holds_words(own, signature) for own in x.values())
    first = next(iter(x), None) if is_list(x) else None
    return isinstance(first, Mapping) or is_conversation(first) or are_texts(x)


def holds_texts(x: Any, signature: Signature) -> bool:
    if signature.language:
        return _holds_words(x, signature)
    if is_frame(x) or (isinstance(x, list | tuple) and not x):
        return signature.tokenizer is not None
    if isinstance(x, Mapping) and not signature.tokenizer:
        return False
    return signature.inputs[0].is_integer and are_texts(x)


def are_files(x: Any, signature: Signature) -> bool:
    """Whether these are the paths of image or sound files."""
    if not isinstance(x, list | tuple) or not x or signature.inputs[0].is_integer:
        return False
    return all(isinstance(one, str | PathLike) for one in x)


def _texts(x: Any, y: Any, request: Request) -> TextTable:
    signature, label = request.signature, _as_label(y)
    if isinstance(x, Mapping):
        name = signature.inputs[0].name
        x = x[name] if x.keys() == {name} else ByColumn(x)
    is_in_x = label is not None and (is_frame(x) or not label)
    partners, about_labels = None, for_labels(request)
    if signature.partner and y is not None and not is_in_x:
        y = dict(by_name(signature.targets, y))
        partners = y.pop(signature.partner)
    if not is_frame(x):
        texts = texts_of(x, partners, request, needs_partners=y is not None)
        table = TextTable(texts, {}, request.reading, ())
    else:
        from runtime.data.readers import frames

        if is_in_x:
            return frames.with_texts(x, label, request)
        table = frames.texts_alone(x, y, request)
        if partners is not None:
            table = table._replace(texts=Texts(table.texts.inputs, single_texts(partners)))
    if y is None or not about_labels.targets:
        return table
    labels, reading = _targets(y, replace(about_labels, reading=table.reading))
    slots = signature.slots
    feeds = {name: signature.accept(slots[name], own) for name, own in labels.items()}
    return table._replace(labels=feeds, reading=reading)


def _are_plain(x: Any, y: Any, reading: Reading) -> bool:
    return _is_plain(x) and (y is None or (_is_plain(y) and not reading.classes))


def _is_plain(given: Any) -> bool:
    if type(given) is dict:
        return all(map(_is_plain, given.values()))
    return type(given) is np.ndarray and given.dtype.kind in "fiub"


def _as_label(y: Any) -> str | None:
    """As `--label` would have it, if `y` names columns."""
    if isinstance(y, Mapping) and all(isinstance(columns, str) for columns in y.values()):
        return ",".join(f"{target}={columns}" for target, columns in y.items())
    return y if isinstance(y, str) else None


def _targets(y: Any, request: Request) -> tuple[Any, Reading]:
    if isinstance(y, str):
        raise UserError(f"y names the column {y!r}, but x is not a data frame")
    if is_frame(y) and request.targets:
        from runtime.data.readers import frames

        return frames.targets(y, request)
    given = by_name(request.targets, y)
    arrays: dict[str, Any] = {}
    for slot in request.targets:
        own = given[slot.name]
        if isinstance(own, str):
            raise UserError(
                f"y names the column {own!r}, which needs x to be a data frame and every "
                "target in y to be a column's name"
            )
        if is_frame(own):
            feeds, reading = _targets(own, request.about(slot))
            arrays |= feeds
        else:
            arrays[slot.name], reading = _target(own, request.about(slot))
        request = replace(request, reading=reading)
    return arrays, request.reading


def _target(y: Any, request: Request) -> tuple[Any, Reading]:
    y, reading = positions.encoded(y, request, "sample {}".format)
    target = request.target
    is_column = hasattr(y, "name") and hasattr(y, "to_numpy")
    try:
        values = np.asarray(y)
    except (RuntimeError, TypeError, ValueError):
        return y, reading  # for the signature to read by DLPack, or to refuse
    name = y.name if is_column else None
    if request.takes_one_class and values.ndim and _are_names(values, is_column, request):
        y, names = classes.encode(texts(y), request, "sample {}".format)
        reading = reading.with_names(target.name, classes=names)
    elif is_column and request.elements(target) == 1:
        y = values.reshape(len(values), *target.sized(request.signature.longest))
    if isinstance(name, str) and name and reading.header and not request.stored.columns:
        header = tuple(dict.fromkeys((*reading.header, name)))
        reading = replace(reading, header=header).with_names(target.name, columns=(name,))
    return y, reading


def _are_names(labels: Array, is_column: bool, request: Request) -> bool:
    """Numbers are a class's index, unless they can only be its name."""
    reading, known = request.reading, request.stored.classes
    if labels.dtype.kind in "OUT":
        return True
    if labels.dtype.kind not in "fiub":
        return False
    if not known:
        is_integer = request.target.is_integer
        return is_column and labels.dtype.kind != "b" and (is_integer or classes.are_two(labels))
    distinct = np.unique(labels).tolist()
    found = [classes.index_of(str(label), known) for label in distinct]
    if None in found or found == distinct:
        return False
    if is_column and not reading.is_of_first_release:
        return True
    if not set(distinct) <= set(range(request.target.class_count)):
        return True
    if reading.is_of_first_release:
        return False
    raise UserError(
        f"the labels could be the names of the classes {listed(known)}, or their "
        "indices; give names as text: y.astype(str), or np.take(model.description.classes, y)"
    )
