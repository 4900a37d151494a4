"""What one call into compiled code is given."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from runtime.data.ragged import Feed, Ragged
from runtime.data.slots import Array

if TYPE_CHECKING:
    from runtime.data.scaling import Scale


class Batch(NamedTuple):
    """An executor's arguments. They may be shared with other batches, so change neither."""

    feeds: Mapping[str, Array]  # by the name of each input and target
    sizes: Mapping[str, Any]  # "batch", and every length: an array if the samples differ in it
    target_scale: Scale | None = None  # that the target of `Signature.regression` has been through
    ragged: Mapping[str, Ragged] = MappingProxyType({})  # the feeds that are flat, with shapes

    @staticmethod
    def of(samples: Mapping[str, Feed], sizes: Mapping[str, Any], scale: Scale | None) -> Batch:
        """Ragged feeds give their own lengths."""
        feeds, ragged, sizes = {}, {}, dict(sizes)
        for name, feed in samples.items():
            feeds[name] = feed.values if isinstance(feed, Ragged) else feed
            if isinstance(feed, Ragged):
                ragged[name] = feed
                if isinstance(length := feed.axes[feed.axis], str):
                    sizes[length] = feed.lengths
        return Batch(feeds, sizes, scale, ragged)

    def part(self, place: slice) -> Batch:
        """A view of a run of its samples."""
        sizes = {name: one[place] if np.ndim(one) else one for name, one in self.sizes.items()}
        sizes["batch"] = len(range(self.sizes["batch"])[place])
        feeds = {name: feed[place] for name, feed in self.samples.items()}
        return Batch.of(feeds, sizes, self.target_scale)

    @property
    def samples(self) -> Mapping[str, Feed]:
        """The feeds, each with a first axis that counts samples."""
        return {**self.feeds, **self.ragged}
