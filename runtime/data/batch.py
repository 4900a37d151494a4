"""What one call into compiled code is given."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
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
    calls: int = 1  # if more, it is that many batches of equally many samples, joined

    @staticmethod
    def of(
        samples: Mapping[str, Feed], sizes: Mapping[str, Any], scale: Scale | None, calls: int = 1
    ) -> Batch:
        """Ragged feeds give their own lengths."""
        feeds, ragged, sizes = {}, {}, dict(sizes)
        for name, feed in samples.items():
            feeds[name] = feed.values if isinstance(feed, Ragged) else feed
            if isinstance(feed, Ragged):
                ragged[name] = feed
                if isinstance(length := feed.axes[feed.axis], str):
                    sizes[length] = feed.lengths
        return Batch(feeds, sizes, scale, ragged, calls)

    def part(self, place: slice, calls: int = 1) -> Batch:
        """A view of a run of its samples."""
        sizes = {n: one[place] if type(one) is np.ndarray else one for n, one in self.sizes.items()}
        sizes["batch"] = len(range(self.sizes["batch"])[place])
        feeds = {name: feed[place] for name, feed in self.samples.items()}
        return Batch.of(feeds, sizes, self.target_scale, calls)

    def some(self, first: int, count: int) -> Batch:
        """A run of the batches that are joined in it."""
        size = self.sizes["batch"] // self.calls
        return self.part(slice(first * size, (first + count) * size), count)

    def apart(self) -> Iterator[Batch]:
        """Each of the batches that are joined in it."""
        if self.calls == 1:
            return iter([self])
        if np.ndarray in map(type, self.sizes.values()):
            return (self.some(number, 1) for number in range(self.calls))
        sizes = {**self.sizes, "batch": self.sizes["batch"] // self.calls}
        parts = (feed.reshape(self.calls, -1, *feed.shape[1:]) for feed in self.feeds.values())
        feeds = (dict(zip(self.feeds, own, strict=True)) for own in zip(*parts, strict=True))
        return (Batch(own, sizes, self.target_scale) for own in feeds)

    @property
    def samples(self) -> Mapping[str, Feed]:
        """The feeds, each with a first axis that counts samples."""
        return {**self.feeds, **self.ragged}
