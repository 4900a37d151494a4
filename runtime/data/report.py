"""What a training says about its data before the first step."""

from __future__ import annotations

from collections.abc import Iterator

from runtime.data.opening import TrainingData
from runtime.data.pixels import BRIGHTEST
from runtime.data.reading import Reading
from runtime.data.request import listed
from runtime.data.signature import Signature, Slot


def report(data: TrainingData, signature: Signature) -> Iterator[str]:
    reading, target = data.reading, signature.require_target()
    for verb, dataset in (("training", data.train), ("validating", data.valid)):
        if dataset:
            yield f"{verb} on {len(dataset):,} samples: {dataset.summary}"
    if reading.columns:
        mark = f"; the decimal mark is {reading.decimal!r}" if reading.decimal == "," else ""
        yield f"columns: {listed(reading.columns)}{mark}"
    for slot in signature.inputs:
        yield f"{slot.title}: {_input(slot, reading)}"
    named = f" {listed(reading.labels)}" if reading.labels else ""
    kind = "the image itself" if data.train.reconstruction else _target(target, signature, reading)
    yield f"target{named}: {kind}"

    if reading.classes and len(reading.classes) < signature.class_count:
        yield (
            f"note: the data has {len(reading.classes)} classes, "
            f"but the model has outputs for {signature.class_count}"
        )
    yield from (f"note: {note}" for note in data.notes)


def _input(slot: Slot, reading: Reading) -> str:
    if slot.is_integer:
        return f"{len(reading.vocabulary)} characters" if reading.vocabulary else "tokens"
    kind, unit = "numbers", reading.units.get(slot.name, "")
    if unit in BRIGHTEST:
        kind = f"pixels, with {BRIGHTEST[unit]} as 1"
    if slot.name in reading.frames:
        kind = f"the columns {listed(reading.frames[slot.name])}"
    return kind + _scale(slot, reading)


def _target(slot: Slot, signature: Signature, reading: Reading) -> str:
    if reading.classes:
        return f"the classes {listed(reading.classes)}"
    if slot.is_integer:
        numbers = f"class numbers from 0 to {signature.class_count - 1}"
        return "the next character" if reading.vocabulary else numbers
    return "probabilities" if slot.is_probability else "numbers" + _scale(slot, reading)


def _scale(slot: Slot, reading: Reading) -> str:
    scale = reading.scales.get(slot.name)
    if scale is None:
        return ""
    if len(scale.mean) > 1:
        return f", scaled by {len(scale.mean)} means and deviations of the training samples"
    return f", scaled as (value - {scale.mean[0]:.6g}) / {scale.std[0]:.6g}"
