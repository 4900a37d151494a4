"""What a training says about its data before the first step."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice, zip_longest
from math import floor, log10, prod

import numpy as np

from runtime.data.arrays import ArraySource
from runtime.data.language.samples import TokenSource
from runtime.data.opening import TrainingData
from runtime.data.pixels import BRIGHTEST
from runtime.data.ragged import Ragged
from runtime.data.reading import Reading
from runtime.data.request import listed
from runtime.data.scaling import Scale
from runtime.data.signature import Array, Signature, Slot
from runtime.data.tables.legend import summary
from runtime.data.tokens import TYPE_IDS
from runtime.executors.base import TARGET

_MOST_WEIGHTS = 12
_MOST_WRITTEN = 32  # means in a help line, beyond which one serves for all columns


def report(data: TrainingData, signature: Signature) -> Iterator[str]:
    reading = data.reading
    for verb, dataset in (("training", data.train), ("validating", data.valid)):
        if dataset:
            yield f"{verb} on {len(dataset):,} samples: {dataset.summary}"
    if reading.columns and not reading.table:
        mark = f"; the decimal mark is {reading.decimal!r}" if reading.decimal == "," else ""
        yield f"columns: {listed(reading.columns)}{mark}"
    if isinstance(source := data.train.source, TokenSource):
        sizes, covered = source.count(data.train.indices)
        yield f"{source.input.title}: {source.title}{_range_of(sizes)}"
        yield f"target: each next token of {source.covers}, {covered:,} of {sizes.sum():,} in all"
    else:
        yield from _slots(data, signature)
    if not signature.targets:
        unread = [name for name in reading.header if name not in reading.columns]
        yield f"the model has no target, so it ignores {listed(unread) if unread else 'any labels'}"
    for name, weights in reading.class_weights.items():
        pairs = zip_longest(range(len(weights)), reading.names_of(name).classes)
        shown = [f"{known or index} = {weights[index]:.3g}" for index, known in pairs]
        more = [f"and {len(shown) - _MOST_WEIGHTS} more"] * (len(shown) > _MOST_WEIGHTS)
        title = signature.slots[name].title
        yield f"class weights of {title}: {', '.join(shown[:_MOST_WEIGHTS] + more)}"

    for slot in signature.targets:
        if 0 < (count := len(reading.names_of(slot.name).classes)) < slot.class_count:
            where = f" for {slot.title}" * (slot.name != TARGET)
            yield (
                f"note: the data has {count} classes{where}, "
                f"but the model has outputs for {slot.class_count}"
            )
    yield from (f"note: {note}" for note in data.notes)
    if not signature.regression:
        for slot in (slot for slot in signature.targets if slot.name in reading.scales):
            yield f"note: the loss, also as it is reported, is computed on {slot.title} as scaled"
    for name, scale in data.far_from_unit.items():
        slot = signature.slots[name]
        yield (
            f"warning: {slot.title} is far from unit scale, which trains poorly, and is not "
            f"scaled, since the spec computes with its values\nhelp: {_remedy(slot, scale)}"
        )


def _slots(data: TrainingData, signature: Signature) -> Iterator[str]:
    reading = data.reading
    remaining = iter(reading.columns if len(signature.inputs) > 1 else ())
    if reading.table:
        yield from summary(reading.table, signature)
    for slot in () if reading.table else signature.inputs:
        own = list(islice(remaining, prod(slot.sized(data.train.source.lengths))))
        kind = _texts(slot, data, signature) or _input(slot, reading, signature)
        yield f"{slot.title}{f' from {listed(own)}' if own else ''}: {kind}{_lengths(slot, data)}"
    for slot in signature.targets:
        kind = _texts(slot, data, signature) or _target(slot, data, signature)
        yield f"{_heading(slot, reading)}: {kind}{_lengths(slot, data)}"


def _remedy(slot: Slot, scale: Scale) -> str:
    """What to write in the spec. A mean needs more digits the narrower its column is."""
    if len(scale.mean) > _MOST_WRITTEN:
        middle = float(np.mean(scale.mean))
        spread = np.hypot(scale.std, np.subtract(scale.mean, middle))
        scale = Scale(0, (middle,), (float(np.sqrt(np.mean(spread**2))),))
    places = [3 - floor(log10(std)) for std in scale.std]
    mean, std = (
        ", ".join(f"{round(number, own):.15g}" for number, own in zip(numbers, places, strict=True))
        for numbers in (scale.mean, scale.std)
    )
    if len(places) > 1:
        mean, std = f"[{mean}]", f"[{std}]"
    is_by_channel = len(places) > 1 and scale.axis < len(slot.shape) - 1
    if slot.name != TARGET and is_by_channel:
        return f"use normalize({slot.name}, mean={mean}, std={std}) in its place"
    if is_by_channel:
        axes = ", None" * (len(slot.shape) - 1)
        mean, std = f"{mean}[:{axes}]", f"{std}[:{axes}]"
    if slot.name == TARGET:
        return f"end the model with `prediction = it * {std} + {mean}`"
    return f"use ({slot.name} - {mean}) / {std} in its place" + (
        f", or give its prediction those units: prediction * {std} + {mean}" * slot.is_target
    )


def _heading(target: Slot, reading: Reading) -> str:
    columns = reading.names_of(target.name).columns
    if target.name == TARGET:
        return f"target {listed(columns)}" if columns else "target"
    is_renamed = columns and columns != (target.name,)
    return f"{target.title} from {listed(columns)}" if is_renamed else target.title


def _texts(slot: Slot, data: TrainingData, signature: Signature) -> str:
    """Empty unless the slot is fed by the tokenizer."""
    if not data.train.are_texts or (slot.is_target and slot.name != signature.partner):
        return ""
    if slot.name == TYPE_IDS:
        return "their type ids"
    columns = data.reading.texts if data.train.summary != "texts" else ()
    if signature.partner:
        columns = columns[1:] if slot.is_target else columns[:1]
    return f"the tokens of {' with '.join(map(repr, columns)) or 'the texts'}"


def _lengths(slot: Slot, data: TrainingData) -> str:
    source = data.train.source
    feed = source.feeds.get(slot.name) if isinstance(source, ArraySource) else None
    if not isinstance(feed, Ragged) or slot.name == TYPE_IDS:
        return ""
    return _range_of(feed.lengths)


def _range_of(lengths: Array) -> str:
    return (
        f", of lengths from {lengths.min():,} to {lengths.max():,}, {lengths.mean():.1f} on average"
    )


def _input(slot: Slot, reading: Reading, signature: Signature) -> str:
    if slot.is_integer:
        return f"{len(reading.vocabulary)} characters" if reading.vocabulary else "tokens"
    kind, unit = "numbers", reading.units.get(slot.name, "")
    if unit in BRIGHTEST:
        kind = f"pixels, with {BRIGHTEST[unit]} as 1"
    if unit == "sound" and signature.data.sample_rate:
        kind = f"sound from -1 to 1, at {signature.data.sample_rate:,} Hz"
    if slot.name in reading.frames:
        kind = f"the columns {listed(reading.frames[slot.name])}"
    return kind + _scale(slot, reading)


def _target(slot: Slot, data: TrainingData, signature: Signature) -> str:
    reading = data.reading
    if data.train.reconstruction:
        return "the image itself"
    if classes := reading.names_of(slot.name).classes:
        # A formula reads the numbers that the names have become.
        is_numbered = all(term.target != slot.name for term in signature.terms)
        return f"the classes {listed(classes)}" + f", as 0 to {len(classes) - 1}" * is_numbered
    if slot.name in data.ranges and not reading.vocabulary:
        return "whole numbers from {} to {}".format(*data.ranges[slot.name])
    if slot.is_integer:
        numbers = f"class numbers from 0 to {slot.limit - 1}" if slot.limit else "whole numbers"
        return "the next character" if reading.vocabulary else numbers
    return "probabilities" if slot.is_probability else "numbers" + _scale(slot, reading)


def _scale(slot: Slot, reading: Reading) -> str:
    scale = reading.scales.get(slot.name)
    if scale is None:
        return ""
    if len(scale.mean) > 1:
        return f", scaled by {len(scale.mean)} means and deviations of the training samples"
    return f", scaled as (value - {scale.mean[0]:.6g}) / {scale.std[0]:.6g}"
