"""Opening a data set of any kind for training, evaluation or prediction. Nothing is changed."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from runtime.data import pixels, scaling
from runtime.data.augment import Augmentation
from runtime.data.balance import balanced_weights
from runtime.data.conversion import Conversion
from runtime.data.dataset import Dataset
from runtime.data.given import Given, read_given
from runtime.data.holdout import Ledger
from runtime.data.options import Options, Stated
from runtime.data.ragged import Ragged
from runtime.data.reading import Reading
from runtime.data.request import Purpose, Request, Samples
from runtime.data.scaling import Scale
from runtime.data.signature import Array, Signature, Slot
from runtime.errors import UserError

Data = str | PathLike[str] | Given

_log = logging.getLogger(__name__)

_FRACTION_FOR_STOPPING = 0.1
_FAR = 20  # deviations


class TrainingData(NamedTuple):
    train: Dataset
    valid: Dataset | None
    reading: Reading  # the one given, with what this data set adds: store it
    notes: Sequence[str] = ()
    # By input and target: the scale that it lacks, since the spec computes with its values.
    far_from_unit: Mapping[str, Scale] = MappingProxyType({})
    ranges: Mapping[str, tuple[int, int]] = MappingProxyType({})  # of targets that have no limit


def open_training(
    data: Data,
    signature: Signature,
    reading: Reading,
    options: Options,
    valid: Data | None = None,
) -> TrainingData:
    """Validation is on `valid`, else `options.valid_fraction`, else the kind's own part, if any."""
    if valid is not None and options.valid_fraction:
        raise UserError("give --valid or --valid-fraction, not both")
    if not isinstance(data, Given):
        reading, options = _as_stated(signature.data, reading, options)
    augmentation = Augmentation.of(signature, options.flip, options.crop)
    samples = _read(data, Request(signature, reading, options, "train", valid is not None))
    fraction, notes = options.valid_fraction or 0.0, _notes(samples.dataset)
    stated = signature.data.holdout
    if augmentation and Ragged in map(type, next(samples.dataset.runs()).values()):
        raise UserError("--flip and --crop need samples that are all of one size")
    if (
        valid is None
        and samples.own_part
        and (options.valid_fraction is None or samples.are_windows)
    ):
        if samples.own_part != "test" or not (options.patience or options.keeps_best):
            valid = data
        elif reading.is_of_first_release:
            valid = data
            notes.append("stopping early on the test set flatters its scores; see --valid")
        elif options.patience:
            fraction = _FRACTION_FOR_STOPPING
        else:
            stated = stated or _FRACTION_FOR_STOPPING

    reading = _with_units(samples, signature)
    train, held_out = _through(samples.dataset, signature, reading), None
    _check_probabilities(train, signature)
    # Windows overlap, so their reader holds out a stretch of the text or series instead.
    if not samples.are_windows:
        ledger = Ledger(train, signature, reading)
        if valid is None and options.valid_fraction is None and stated:
            fraction = _stated_fraction(ledger, stated, notes)
        train, held_out, reading = _split(ledger, fraction, notes)
        _refuse_few_for_stopping(held_out, len(samples.dataset) * fraction, options)
    if samples.learn:
        source, reading = samples.learn(train, reading, notes)
        train, held_out = (
            replace(train, source=source),
            held_out and replace(held_out, source=source),
        )
    reading = _with_scales(train, signature, reading).with_meanings(signature)
    reading = replace(reading, class_weights=balanced_weights(train, signature))
    if not reading.is_of_first_release:
        reading = replace(reading, stage="made", redrawn=())

    conversion = train.conversion.with_scales(signature, reading)
    if held_out:
        held_out = replace(held_out, conversion=conversion)
    if valid is not None:
        held_out = open_evaluation(valid, signature, reading, options)
        notes += _notes(held_out) if valid is not data or not signature.data.series else []
        ledger = Ledger(held_out, signature, reading)
        if not samples.are_windows and (count := np.count_nonzero(ledger.was_trained)):
            notes.append(f"{count:,} of the validation samples are also training samples")
    train = replace(train, conversion=conversion, augmentation=augmentation or train.augmentation)
    far_from_unit = _far_from_unit(train, signature, reading)
    return TrainingData(train, held_out, reading, notes, far_from_unit, _ranges(train, signature))


def open_evaluation(
    data: Data, signature: Signature, reading: Reading, options: Options
) -> Dataset:
    dataset = _open(data, signature, reading, options, "eval")
    _check_probabilities(dataset, signature)
    return dataset


def open_prediction(
    data: Data, signature: Signature, reading: Reading, options: Options
) -> Dataset:
    """Samples without targets."""
    try:
        dataset = _open(data, signature, reading, options, "predict")
    except UserError as mistake:
        raise signature.for_prediction(mistake) from None
    if options.id and not dataset.ids:
        raise UserError(f"--id copies a table's columns, and {dataset.path} has none to copy")
    return dataset


def held_out_part(dataset: Dataset, signature: Signature, reading: Reading) -> Dataset | None:
    """The samples that training has held out, if the data set has both those and others."""
    if not reading.valid_fraction or len(dataset) < len(dataset.source):
        return None
    ledger = Ledger(dataset, signature, reading)
    return dataset.part(ledger.was_held_out) if ledger.has_held_out_part else None


def _as_stated(stated: Stated, reading: Reading, options: Options) -> tuple[Reading, Options]:
    """With what the spec says of its training file. A later one may have other marks or bytes."""
    names = ["separator", "header", "sheet", "day_first", *["decimal"] * (not reading.decimal)]
    own = {name: getattr(stated, name) for name in names if getattr(options, name) is None}
    return replace(reading, encoding=stated.encoding or reading.encoding), replace(options, **own)


def _open(
    data: Data, signature: Signature, reading: Reading, options: Options, purpose: Purpose
) -> Dataset:
    dataset = _read(data, Request(signature, reading, options, purpose)).dataset
    return _through(dataset, signature, reading)


def _read(data: Data, request: Request) -> Samples:
    if request.purpose != "predict":
        request.signature.require_loss()
    if isinstance(data, Given):
        return read_given(data, request)
    from runtime.data.readers import read

    return read(Path(data), request)


def _through(dataset: Dataset, signature: Signature, reading: Reading) -> Dataset:
    typical = dataset.typical() if reading.units else {}
    conversion = Conversion.of(typical, signature, reading)
    for slot in signature.inputs:
        if slot.name in typical and slot.name in reading.scales:
            _warn_if_far(slot, conversion.feeds(typical)[slot.name], signature, reading)
    return replace(dataset, conversion=conversion)


def _check_probabilities(dataset: Dataset, signature: Signature) -> None:
    """Only now is it known which numbers are pixels. Image files are always in range."""
    first = 0
    for feeds in dataset.runs() if signature.probability_inputs and not dataset.names else ():
        signature.check_probabilities(dataset.conversion.feeds(feeds), first)
        first += len(feeds[signature.inputs[0].name])


def _far_from_unit(train: Dataset, signature: Signature, reading: Reading) -> dict[str, Scale]:
    groups = [
        [slot]
        for slot in signature.slots.values()
        if not (slot.is_integer or slot.is_probability or slot.is_rescaled)
        and slot.name not in reading.scales
        and reading.units.get(slot.name) != "sound"
        and scaling.is_in_formula(slot, signature)
    ]
    return _needed_scales(groups, train, signature, reading)


def _ranges(train: Dataset, signature: Signature) -> dict[str, tuple[int, int]]:
    names = [slot.name for slot in signature.targets if slot.is_uncounted]
    ends: dict[str, list[int]] = {name: [] for name in names}
    for feeds in train.blocks() if names else ():
        for name in names:
            ends[name] += int(feeds[name].min()), int(feeds[name].max())
    return {name: (min(own), max(own)) for name, own in ends.items()}


def _warn_if_far(slot: Slot, scaled: Array, signature: Signature, reading: Reading) -> None:
    """Columns that have slipped, or are in other units, give confident nonsense."""
    distances = np.median(np.abs(scaled.reshape(len(scaled), -1)), axis=0)
    if distances.max() > _FAR:
        names = [name for name, _ in reading.table.layout.parts]
        names = names or list(reading.columns if len(signature.inputs) == 1 else ())
        is_named = len(names) == len(distances)
        place = f"column {names[distances.argmax()]!r}" if is_named else slot.title
        _log.warning(
            "warning: %s is typically %.3g deviations from its mean in training; "
            "check the order and the units of the columns",
            place,
            distances.max(),
        )


def _refuse_few_for_stopping(held_out: Dataset | None, asked: float, options: Options) -> None:
    if options.patience and held_out and len(held_out) < asked / 4:
        raise UserError(
            f"only {len(held_out):,} of these samples have not been trained on, which is too few "
            "to stop early by; give other data with --valid, or start afresh with --reinit '*'"
        )


def _with_units(samples: Samples, signature: Signature) -> Reading:
    reading = samples.reading
    slots = [one for one in signature.inputs if not (one.is_integer or one.name in reading.units)]
    if reading.is_of_first_release or not slots:
        return reading
    typical = samples.dataset.typical()
    is_table, has_rate = bool(reading.columns), bool(signature.data.sample_rate)
    found = {one.name: pixels.unit_of(typical[one.name], is_table, has_rate) for one in slots}
    return replace(reading, units={**found, **reading.units})


def _notes(dataset: Dataset) -> list[str]:
    return [f"{dataset.path}: {note}" if dataset.path else note for note in dataset.notes]


def _stated_fraction(ledger: Ledger, fraction: float, notes: list[str]) -> float:
    """The spec's `holdout` is for any data, so it gives way where the option would be refused."""
    with suppress(UserError):
        if ledger.choose(fraction).any():
            return fraction
    reason = "all have been trained on" if ledger.was_trained.any() else "there are too few"
    notes.append(f"no samples are held out to validate on, since {reason}")
    return 0.0


def _split(
    ledger: Ledger, fraction: float, notes: list[str]
) -> tuple[Dataset, Dataset | None, Reading]:
    dataset = ledger.dataset
    holds_out: Array = ledger.choose(fraction) if fraction else np.zeros(len(dataset), bool)
    if count := np.count_nonzero(ledger.was_held_out & ~holds_out):
        notes.append(f"{count:,} samples that were held out before are trained on from now on")
    if not fraction:
        return dataset, None, ledger.recorded(holds_out, fraction)
    share = np.count_nonzero(holds_out) / len(dataset)
    if not share:
        raise UserError(
            "the model has been trained on all of these samples, so none can be held out to "
            "validate on; give other data with --valid, or start afresh with --reinit '*'"
        )
    if ledger.falls_short(holds_out, fraction):
        notes.append("fewer samples are held out than asked for: the rest have been trained on")
    if ledger.has_record and not (ledger.was_trained.any() or ledger.was_held_out.any()):
        notes.append(
            "the model has met none of these samples; if they are its earlier ones, edited, "
            "then it is validated on samples that it was trained on"
        )
    held_out = replace(dataset.part(holds_out), summary=f"{share:.2g} of {dataset.summary}")
    return dataset.part(~holds_out), held_out, ledger.recorded(holds_out, fraction)


def _with_scales(train: Dataset, signature: Signature, reading: Reading) -> Reading:
    """Only numbers that need it are scaled, so that other weights mean what PyTorch's would."""

    def is_free(slot: Slot) -> bool:
        is_scalable = scaling.is_scalable(slot, signature) and slot.name not in reading.scales
        has_range = reading.units.get(slot.name) in ("8-bit", "sound")
        return is_scalable and reading.is_open(slot) and not has_range

    # A siamese network must see a sample alike through either of its inputs.
    twins: dict[str, list[Slot]] = {}
    for slot in signature.slots.values():
        twins.setdefault(slot.twin or slot.name, []).append(slot)
    groups = [group for group in twins.values() if all(map(is_free, group))]
    # The spec of a described table is written for any data, and so for targets of unit scale.
    needed = _needed_scales(groups, train, signature, reading, bool(signature.data.layout))
    return replace(reading, scales={**reading.scales, **needed})


def _needed_scales(
    groups: Sequence[Sequence[Slot]],
    train: Dataset,
    signature: Signature,
    reading: Reading,
    always: bool = False,
) -> dict[str, Scale]:
    """One for all the slots of each group whose numbers train poorly."""
    typical, unscaled = train.typical() if groups else {}, train.conversion.unscaled
    scales: dict[str, Scale] = {}
    for group in groups:
        slot, names = group[0], [one.name for one in group]
        some = np.concatenate([unscaled(name, typical[name]) for name in names])
        are_pixels = reading.units.get(slot.name) == "16-bit"
        if always or scaling.trains_poorly(slot, signature, some, are_pixels):
            blocks = (unscaled(name, feeds[name]) for feeds in train.blocks() for name in names)
            scales |= dict.fromkeys(names, scaling.measure(slot, signature, some, blocks))
    return scales
