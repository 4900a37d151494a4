"""Keeps each stored scale with the weights that were trained under it, or refuses the build."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from compiler.layers.normalization import Normalize
from compiler.network import Network, Node, Source
from compiler.package.importing import listing
from compiler.package.units import Units
from runtime.data import Reading, Signature
from runtime.data.scaling import Scale
from runtime.data.slots import Slot
from runtime.data.terms import Meaning, Output
from runtime.errors import UserError
from runtime.executors.base import OUTPUT, TARGET

_log = logging.getLogger(__name__)

_SAME = 0.01  # of a deviation, since a spec's numbers are rounded


class MisfitError(UserError):
    """The kept weights would get or give numbers in other units than they were trained on."""


class Scales:
    """`drawn` holds the layers whose parameters are new."""

    def __init__(self, network: Network, new: Signature, drawn: Collection[Node]) -> None:
        self._network, self._new, self._drawn = network, new, set(drawn)
        self._units = Units(network)

    def has_new_layers(self, name: str) -> bool:
        """Whether no trained weights read this input."""
        (fed,) = (one for one in self._network.inputs if one.name == name)
        readers = self._units.first_with_weights(fed)
        return bool(readers) and readers <= self._drawn

    def of_inputs(self, stored: Mapping[str, Scale]) -> dict[str, Scale]:
        scales = dict(stored)
        for name, scale in stored.items():
            fed = next((one for one in self._network.inputs if one.name == name), None)
            if fed is None:
                fault = f"scaled: input '{name}' is gone, and another may have taken its place"
                raise self._misfit(fault, "keep the input's name and place", ())
            slot, layers = self._new.slots[name], self._units.first_with_weights(fed)
            if slot.is_integer or not scale.fits(slot):
                fault = f"scaled: {slot.title} has another shape or type than its stored scale"
                raise self._misfit(fault, "declare it as it was", layers)
            if normalizer := self._units.normalizer(fed):
                if not _does_the_same(normalizer, scale):
                    fault = f"scaled twice: {slot.title}, by its stored scale and by `normalize`"
                    raise self._misfit(fault, "remove that layer", ())
                _log.warning("%s is no longer scaled: its `normalize` does the same", slot.title)
                del scales[name]
            elif slot.is_raw:
                _log.warning("%s keeps its stored scale, so formulas see it scaled", slot.title)
        return scales

    def of_outputs(
        self, earlier: Reading, renamed: Mapping[str, str]
    ) -> tuple[dict[str, Meaning], dict[str, Scale]]:
        """What each output still means, and the scales by target. `renamed` is by old name."""
        meanings, scales = dict[str, Meaning](), dict[str, Scale]()
        for name, meaning in earlier.meanings.items():
            scale = earlier.scales.get(meaning.target)
            meaning = meaning._replace(target=renamed.get(meaning.target, meaning.target))
            found, title = list(self._successors(meaning)), _title(name)
            if scale and not found and self._reaches_an_output(meaning):
                fault = f"scaled: {title} stands for {_formula(scale)}, and is not an output now"
                layers = self._units.heads(*self._network.outputs.values())
                raise self._misfit(fault, "list it with `output`, with no layer after it", layers)
            if scale and not found:
                _log.warning("no output has the trained layers of %s, so its scale is gone", title)
            for output, own in found:
                if scale:
                    own = own._replace(target=self._scaled_target(output, own.target, scale))
                    scales[own.target] = scale
                meanings[output.name] = own
        return meanings, scales

    def _successors(self, meaning: Meaning) -> Iterator[tuple[Output, Meaning]]:
        """The outputs that give the same value, or the probabilities of the same scores."""
        for output in self._new.outputs:
            value = self._network.outputs[output.name]
            if self._is_new(value):
                continue
            is_lone = not meaning.origin and len(self._new.outputs) == 1  # format 1 has no origins
            if output.origin == meaning.origin or is_lone:
                yield output, meaning._replace(origin=output.origin, heads=output.heads)
            elif (
                isinstance(value, Node)
                and value.layer.name == meaning.squashed_by
                and getattr(value.layer, "axis", meaning.axis) == meaning.axis
                and self._units.origin(value.sources[0]) == meaning.origin
            ):
                yield output, meaning._replace(origin=output.origin, activation=value.layer.name)

    def _scaled_target(self, output: Output, former: str, scale: Scale) -> str:
        """The target that takes an output's scale. A model that has none keeps the former name."""
        new, value = self._new, self._network.outputs[output.name]
        fault = f"scaled: {_title(output.name)} stands for {_formula(scale)}"
        layers = self._units.heads(value)
        for name, other in self._network.outputs.items():
            if other is not value and value in self._units.after_weights(other):
                remedy = f"compute '{name}' outside the model"
                raise self._misfit(f"{fault}, and '{name}' is computed from it", remedy, layers)
        real = {slot.name for slot in new.targets if not slot.is_integer}
        held = {term.target for term in new.terms if term.output == output.name} & real
        free = real - {term.target for term in new.terms if term.output}
        targets = [slot for slot in new.targets if slot.name in (held or free & {former} or free)]
        is_known = len(held) == 1 or (not held and former in free)
        if not is_known and (targets or former in new.slots):
            remedy = "name it and its one target in a loss, as in mse(prediction, target)"
            raise self._misfit(f"{fault}, and its target cannot be told", remedy, layers)
        for slot in (Slot(TARGET, False, output.shape), *targets):
            if slot.is_probability or not scale.fits(slot):
                remedy = "keep its shape and its kind of loss"
                raise self._misfit(f"{fault}, which does not fit the new spec", remedy, layers)
        if targets and targets[0].is_raw:
            _log.warning("%s keeps its stored scale, so formulas see it scaled", targets[0].title)
        return targets[0].name if targets else former

    def _is_new(self, output: Source) -> bool:
        """A new head is for new targets."""
        heads = self._units.heads(output)
        return bool(heads) and heads <= self._drawn

    def _reaches_an_output(self, meaning: Meaning) -> bool:
        """Whether the trained layers that gave a value are still the last ones of an output."""
        kept = self._units.heads(*self._network.outputs.values()) - self._drawn
        return any(node.path in meaning.heads or not meaning.heads for node in kept)

    def _misfit(self, fault: str, remedy: str, layers: Collection[Node]) -> MisfitError:
        names = {one.name for node in layers for one in node.parameters.values()}
        patterns = {f"{name.rpartition('.')[0]}.*" if "." in name else name for name in names}
        options = " ".join(f"--reinit '{pattern}'" for pattern in sorted(patterns) or "*")
        headline = f"the trained weights have a scale that does not fit model {self._network.name}"
        advice = f"{remedy}; or {options} draws them afresh, to be trained again"
        return MisfitError(str(listing(headline, [fault], advice)))


def with_input_renamed(reading: Reading, old: str, new: str) -> Reading:
    def renamed(stored: Mapping[str, Any]) -> dict[str, Any]:
        return {new if name == old else name: one for name, one in stored.items()}

    scales, units, frames = map(renamed, (reading.scales, reading.units, reading.frames))
    return replace(reading, scales=scales, units=units, frames=frames)


def _does_the_same(layer: Normalize, scale: Scale) -> bool:
    if {len(layer.mean), len(layer.std)} - {1, len(scale.mean)} or (scale.axis and scale.mean[1:]):
        return False
    errors = np.subtract(layer.mean, scale.mean), np.subtract(layer.std, scale.std)
    return bool((np.abs(errors) <= _SAME * np.array(scale.std)).all())


def _title(output: str) -> str:
    return "the output" if output == OUTPUT else f"output '{output}'"


def _formula(scale: Scale) -> str:
    if len(scale.mean) > 1:
        return f"a target scaled by {len(scale.mean)} means and deviations"
    return f"(target - {scale.mean[0]:.6g}) / {scale.std[0]:.6g}"
