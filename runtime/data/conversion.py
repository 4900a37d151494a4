"""From the numbers that a user has to those that the model takes, and from its output back."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from runtime.data import pixels
from runtime.data.ragged import Feed, SomeFeed, converted
from runtime.data.reading import Reading
from runtime.data.scaling import Scale
from runtime.data.signature import Array, Batch, Signature


class Conversion(NamedTuple):
    divisors: Mapping[str, int]  # by input, where an executor would not divide by the same
    scales: Mapping[str, Scale]
    target_scale: Scale | None = None  # as in `Batch`

    @staticmethod
    def of(feeds: Mapping[str, Array], signature: Signature, reading: Reading) -> Conversion:
        """For data of which `feeds` are typical."""
        if not (reading.units or reading.scales):
            return NO_CONVERSION
        divisors = {}
        for slot in signature.inputs if reading.units else ():
            if unit := reading.units.get(slot.name):
                divisor = pixels.divisor(feeds[slot.name], unit, slot)
                if divisor != pixels.usual_divisor(feeds[slot.name]):
                    divisors[slot.name] = divisor
        if not (divisors or reading.scales):
            return NO_CONVERSION
        return Conversion(divisors, {}).with_scales(signature, reading)

    def with_scales(self, signature: Signature, reading: Reading) -> Conversion:
        term = signature.regression
        target_scale = reading.scales.get(term.target) if term and term.target else None
        return Conversion(self.divisors, reading.scales, target_scale)

    def unscaled(self, name: str, samples: Array) -> Array:
        """Real numbers as the model would take them if it had no scale."""
        divisor = self.divisors.get(name) or pixels.usual_divisor(samples)
        return samples if divisor == 1 else samples.astype(np.float32) / np.float32(divisor)

    def feeds(self, given: Mapping[str, SomeFeed]) -> Mapping[str, SomeFeed]:
        if not (self.divisors or self.scales):
            return given
        return {
            name: converted(feed, partial(self._converted, name))
            if name in self.scales or name in self.divisors
            else feed
            for name, feed in given.items()
        }

    def _converted(self, name: str, samples: Array) -> Array:
        if name in self.scales:
            return self.scales[name].apply(self.unscaled(name, samples))
        return self.unscaled(name, samples).astype(np.float32, copy=False)

    def batch(self, given: Batch) -> Batch:
        if self is NO_CONVERSION:
            return given
        if given.ragged:
            return Batch.of(self.feeds(given.samples), given.sizes, self.target_scale, given.calls)
        return Batch(self.feeds(given.feeds), given.sizes, self.target_scale, calls=given.calls)


NO_CONVERSION = Conversion({}, {})


def in_target_units(outputs: Mapping[str, Feed], reading: Reading) -> dict[str, Feed]:
    """Copies of the model's outputs."""
    scales = reading.output_scales
    return {
        name: _restored(output, scales[name]) if name in scales else output.copy()
        for name, output in outputs.items()
    }


def _restored(output: Feed, scale: Scale) -> Feed:
    return converted(output, lambda samples: scale.undo(samples).astype(np.float32))
