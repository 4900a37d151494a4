"""Decides how much of a trained artifact's progress, beyond its weights, a new build can use."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

from compiler.network import Network, Node, ancestors
from compiler.package.adapters import is_adapter
from compiler.package.metadata import describe
from compiler.package.scales import Scales, with_input_renamed
from compiler.package.start import INCIDENTAL_SETTINGS
from runtime.artifact import Counters, Learned, Meta
from runtime.artifact.parts import cut, glued
from runtime.artifact.streams import streams_of
from runtime.data import Reading, Signature
from runtime.data.slots import Slot
from runtime.data.vocabulary import without_tokenizer
from runtime.executors.base import TARGET, average_name
from runtime.executors.split import Split, splits_of

_log = logging.getLogger(__name__)


def carry_progress(
    learned: Learned, before: Meta, network: Network, kept: Collection[str]
) -> Learned:
    """`kept` names the parameters that still have their trained values."""
    after, names = describe(network), network.parameters
    learned = _with_fitting_averages(learned, network, kept)
    learned = _with_fitting_reading(learned, before, network, kept)

    if _adapter_size(before) != _adapter_size(after) and any(map(is_adapter, kept)):
        _log.warning("the adapters are converted to the new rank and alpha, and predict as before")
    same_parameters = {one["name"] for one in before["parameters"]} == set(kept) == set(names)
    if same_parameters and _course(before) == _course(after):
        return learned
    if learned.run is not None and network.training:
        _log.warning("the unfinished training run does not fit the new spec; the next starts anew")
    counters = replace(learned.counters, accumulated=0, targets_lacking=0)
    learned = replace(learned, run=None, latest={}, best={}, gradients={}, counters=counters)

    goes_on = {name: part for name, part in _trained(before).items() if name in kept}
    if _optimizer(before) == _optimizer(after) and _trained(after).items() <= goes_on.items():
        return learned
    if learned.counters.updates and network.training:
        _log.warning("the optimizer or what it trains has changed, so it and the schedule restart")
    return replace(learned, optimizer={}, counters=Counters(batches=learned.counters.batches))


def _with_fitting_averages(learned: Learned, network: Network, kept: Collection[str]) -> Learned:
    """What is trained no more becomes its average, so that predictions stay."""
    weights, averages = streams_of(learned.parameters), streams_of(learned.averages)
    for name in kept:
        if (average := averages.get(average_name(name))) is None:
            continue
        if name in network.averaged:
            weights[average_name(name)] = average
        if name not in network.trained:
            weights[name] = average
        elif split := network.parameters[name].split:
            weights[name] = glued(cut(weights[name], split)[0], cut(average, split)[1], split)
    if averages and network.trained and not network.averaged:
        _log.warning("the spec has no `ema` now, so predictions use the trained parameters")
    return learned.with_weights(weights)


def _with_fitting_reading(
    learned: Learned, before: Meta, network: Network, kept: Collection[str]
) -> Learned:
    """Keep only what still says what the model's inputs and outputs mean."""
    old, new = Signature.from_meta(before), Signature.from_meta(describe(network))
    earlier = Reading.from_stored(learned.data, learned.data_files, None, is_trained=True)
    earlier = earlier if earlier.meanings else earlier.with_meanings(old)
    layers = [node for node in network.nodes if _weights_of(node, network)]
    drawn = [
        node for node in layers if any(name not in kept for name in _weights_of(node, network))
    ]
    scales, redrawn = Scales(network, new, drawn), set(earlier.redrawn)
    reading = _with_fitting_inputs(earlier, old, new, scales, redrawn)
    former, renamed = {slot.name: slot for slot in old.targets}, {}
    # A model that only predicts has no targets, and a file of weights has no spec but the new one.
    meant = {one.target for one in earlier.meanings.values()}
    names = list(meant if meant and len(former) <= 1 else former)
    if len(names) == 1 and new.lone_target:  # which is the same one, whatever it is called
        renamed = {names[0]: new.lone_target.name}
        reading = reading.with_target_renamed(names[0], new.lone_target.name)
        former = {new.lone_target.name: old.targets[0]} if former else {}
    meanings, of_targets = scales.of_outputs(earlier, renamed)
    reading = reading.fitted_to(new)

    is_first_new = any(node in drawn for node in layers[:1])
    # A model that only predicts keeps the names of its old targets.
    for name in [slot.name for slot in new.targets] if new.loss else {TARGET, *reading.targets}:
        former_outputs = [output for output, one in meanings.items() if one.target == name]
        outputs = _outputs_for(name, new) if new.loss else former_outputs or _outputs_for(name, new)
        # A new head is for new targets.
        if any(_head(output, layers, network) in drawn for output in outputs):
            redrawn.add(name)
            reading = reading.without_target(name)
        elif _is_other(former.get(name), new.slots.get(name)) or (
            not former_outputs and _has_other_outputs(old, new, name)
        ):
            reading = reading.without_target(name)
    is_last_new = any(node in drawn for node in layers[-1:])
    has_other_tokens = old.inputs[0].limit != new.inputs[0].limit
    if has_other_tokens or (is_first_new and is_last_new):
        reading = reading.without_vocabulary()
    # A learned tokenizer belongs to the embedding that was trained on its tokens.
    if (old.data.tokenizer or new.data.tokenizer) and scales.has_new_layers(new.inputs[0].name):
        reading = without_tokenizer(reading)
        redrawn.add(new.inputs[0].name)

    reading = replace(reading, meanings=meanings, scales={**reading.scales, **of_targets})
    reading = reading.with_meanings(new) if new.loss else reading
    if not reading.is_of_first_release:
        reading = replace(reading, redrawn=tuple(sorted(redrawn - of_targets.keys())))
    if learned.data is None and not redrawn and (new.loss or not meanings):
        return learned
    return replace(learned, data=reading.to_json(), data_files=reading.files)


def _with_fitting_inputs(
    reading: Reading, old: Signature, new: Signature, scales: Scales, redrawn: set[str]
) -> Reading:
    """Less the targets' scales. It adds to `redrawn` the inputs that get a new meaning."""
    passed_over = {TARGET, *(one.target for one in reading.meanings.values())}
    known = {slot.name: slot for slot in old.inputs}
    for before, after in zip(old.inputs, new.inputs, strict=False):
        if before.name not in new.slots and after.name not in known:
            reading = with_input_renamed(reading, before.name, after.name)
            known[after.name] = before
    for slot in new.inputs:
        was, scale = known.get(slot.name), reading.scales.get(slot.name)
        is_same = was and (was.shape, was.limit) == (slot.shape, slot.limit)
        if (not is_same or (scale and not scale.fits(slot))) and scales.has_new_layers(slot.name):
            units = {name: unit for name, unit in reading.units.items() if name != slot.name}
            reading = replace(reading.without_scale(slot.name), units=units)
            redrawn.add(slot.name)
    if all(slot.name in known or slot.name in redrawn for slot in new.inputs):
        passed_over |= known.keys() - new.slots.keys()  # inputs that are simply gone
    stored = {name: scale for name, scale in reading.scales.items() if name not in passed_over}
    return replace(reading, scales=scales.of_inputs(stored))


def _weights_of(node: Node, network: Network) -> list[str]:
    """A new adapter changes no result, so it does not make its layer a new one."""
    parameters = node.parameters.values()
    return [one.name for one in parameters if not (one.is_statistic or one.is_adapter)]


def _outputs_for(target: str, signature: Signature) -> list[str]:
    """Those that the loss holds against a target, or all if it does not say."""
    held = [term.output for term in signature.terms if term.target == target and term.output]
    return held or [output.name for output in signature.outputs]


def _head(output: str, layers: Sequence[Node], network: Network) -> Node | None:
    """The last of `layers` that an output depends on."""
    needed = ancestors([network.outputs[output]], network.nodes)
    return next((node for node in reversed(layers) if node in needed), None)


def _is_other(old: Slot | None, new: Slot | None) -> bool:
    return old is not None and new is not None and old.class_count != new.class_count


def _has_other_outputs(old: Signature, new: Signature, target: str) -> bool:
    """More or fewer pixels or positions are the same outputs, but more columns are not."""
    before, after = (
        [output.shape for output in one.outputs if output.name in _outputs_for(target, one)]
        for one in (old, new)
    )
    return len(before) == len(after) == len(before[0]) == len(after[0]) == 1 and before != after


def _course(meta: Meta) -> object:
    """What an unfinished run depends on, in terms that every format has."""
    signature, training = Signature.from_meta(meta), meta["training"] or {}
    passed_over = (*INCIDENTAL_SETTINGS, "terms", "positions")
    settings = {name: value for name, value in training.items() if name not in passed_over}
    settings["target"] = None  # it is among the slots
    slots = [replace(slot, is_raw=False, is_rescaled=False) for slot in signature.slots.values()]
    return slots, signature.terms, _filled(settings)


def _filled(value: object) -> object:
    """A setting that is left empty means what it did before there was such a setting."""
    if isinstance(value, dict):
        return {name: _filled(one) for name, one in value.items() if one not in (None, 0, [], {})}
    return value


def _optimizer(meta: Meta) -> object:
    return meta["training"] and (meta["training"]["optimizer"]["name"], _adapter_size(meta))


def _adapter_size(meta: Meta) -> tuple[int, float] | None:
    adapter = meta.get("adapter")
    return adapter and (adapter["rank"], adapter["alpha"])


def _trained(meta: Meta) -> dict[str, Split | None]:
    """With the part of each that trains, unless all does."""
    splits = splits_of(meta)
    return {one["name"]: splits.get(one["name"]) for one in meta["parameters"] if one["trained"]}
