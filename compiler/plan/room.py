"""How much of a batch a plan's buffers have room for.

Kernels take their sizes at run time, and samples lie end to end. So the code for a whole batch
runs any piece of one, and only the buffers need to shrink.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil

from compiler.primitives.base import TensorType, bytes_for
from compiler.sizes import Length, Shape, Size, evaluate, is_ragged, most_elements, ragged_sizes


@dataclass(frozen=True)
class Room:
    """Any samples fit that are few enough, and that together are short enough."""

    batch: Length
    samples: int
    longest: float  # ragged tensors hold as much as this many of the longest samples, or a part

    def capacity(self, product: Shape) -> int:
        """The most that a product of ragged sizes may add up to, over the samples."""
        return int(self.longest * most_elements(product))

    def bytes(self, type: TensorType) -> int:
        if product := ragged_sizes(type.shape):
            even = (size for size in type.shape[1:] if not is_ragged(size))
            elements = self.capacity(product) * most_elements(even)
        else:
            elements = most_elements(self._for(self.samples, size) for size in type.shape)
        return bytes_for(elements, type.dtype)

    def narrowed(self, type: TensorType) -> TensorType:
        """A feed or a result, whose room is a whole number of its largest samples."""
        samples = ceil(self.longest) if is_ragged(*type.shape) else self.samples
        return replace(type, shape=tuple(self._for(samples, size) for size in type.shape))

    def _for(self, samples: int, size: Size) -> Size:
        piece = replace(self.batch, limit=samples)
        narrow: Size = evaluate(size, lambda one: (piece if one == self.batch else one).size)
        return narrow


@lru_cache(maxsize=1024)
def bytes_of(type: TensorType, room: Room | None) -> int:
    """With no room given, for a whole batch."""
    return room.bytes(type) if room else type.bytes
