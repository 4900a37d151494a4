"""Decides how much of a trained artifact's progress, beyond its weights, a new build can use."""

from __future__ import annotations

import logging
from collections.abc import Collection
from dataclasses import replace

from compiler.package.start import INCIDENTAL_SETTINGS
from runtime.artifact import Counters, Learned, Meta
from runtime.data import Reading, Signature
from runtime.executors.base import TARGET

_log = logging.getLogger(__name__)


def carry_progress(learned: Learned, before: Meta, after: Meta, kept: Collection[str]) -> Learned:
    """`kept` names the parameters that still have their trained values."""
    names = [parameter["name"] for parameter in after["parameters"]]
    learned = _with_fitting_reading(learned, before, after, kept)

    same_parameters = {one["name"] for one in before["parameters"]} == set(kept) == set(names)
    if same_parameters and _course(before) == _course(after):
        return learned
    if learned.run is not None:
        _log.warning("the unfinished training run does not fit the new spec; the next starts anew")
    counters = replace(learned.counters, accumulated=0, targets_lacking=0)
    learned = replace(learned, run=None, latest={}, best={}, gradients={}, counters=counters)

    if _optimizer(before) == _optimizer(after) and _trained(after) <= _trained(before) & set(kept):
        return learned
    if learned.counters.updates:
        _log.warning("the optimizer or what it trains has changed, so it and the schedule restart")
    return replace(learned, optimizer={}, counters=Counters(batches=learned.counters.batches))


def _with_fitting_reading(
    learned: Learned, before: Meta, after: Meta, kept: Collection[str]
) -> Learned:
    """Keep only what still says what the model's inputs and outputs mean."""
    old, new = Signature.from_meta(before), Signature.from_meta(after)
    earlier, reading = (
        Reading.from_stored(learned.data, learned.data_files, one, is_trained=True)
        for one in (old, new)
    )
    drawn = {
        one["name"].rpartition(".")[0] for one in after["parameters"] if one["name"] not in kept
    }
    layers = [layer["path"] for layer in after["layers"] if layer["parameters"]]
    is_first_new, is_last_new = (
        any(path in drawn for path in end) for end in (layers[:1], layers[-1:])
    )

    # A new head is for new targets. A model that only predicts keeps the names of its old ones.
    has_other_target = bool(old.target and new.target) and old.class_count != new.class_count
    if is_last_new or has_other_target or _has_other_outputs(old, new):
        reading = reading.without_target()
    has_other_tokens = old.inputs[0].limit != new.inputs[0].limit
    if has_other_tokens or (is_first_new and is_last_new):
        reading = reading.without_vocabulary()

    redrawn = {*reading.redrawn, *[TARGET] * is_last_new}
    for slot in new.inputs if is_first_new else ():
        if slot not in old.inputs:
            units = {name: unit for name, unit in reading.units.items() if name != slot.name}
            reading = replace(reading.without_scale(slot.name), units=units)
            redrawn.add(slot.name)
    for name in earlier.scales.keys() - reading.scales.keys() - redrawn:
        title = "the target" if name == TARGET else f"input '{name}'"
        _log.warning("%s is no longer scaled: its stored scale does not fit the new spec", title)
    if not reading.is_of_first_release:
        reading = replace(reading, redrawn=tuple(sorted(redrawn)))
    if learned.data is None and not redrawn:
        return learned
    return replace(learned, data=reading.to_json())


def _course(meta: Meta) -> object:
    """What an unfinished run depends on."""
    return meta["inputs"], {**(meta["training"] or {}), **INCIDENTAL_SETTINGS}


def _has_other_outputs(old: Signature, new: Signature) -> bool:
    """More or fewer pixels or positions are the same outputs, but more columns are not."""
    return len(old.output) == len(new.output) == 1 and old.output != new.output


def _optimizer(meta: Meta) -> object:
    return meta["training"] and meta["training"]["optimizer"]["name"]


def _trained(meta: Meta) -> set[str]:
    return {parameter["name"] for parameter in meta["parameters"] if parameter["trained"]}
