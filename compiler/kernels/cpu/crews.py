"""How threads share a recurrence. Each *crew* of them takes some samples through all their steps.

A crew of one meets no barrier, but reads all the weights at every step. In a larger one each thread
keeps to its own weights, and every step has a round for the products and another for the cells.
"""

from __future__ import annotations

from dataclasses import dataclass

from compiler.kernels.cpu.team import LINE_BYTES, cheapest
from compiler.kernels.frame import CallSizes
from compiler.kernels.tiling import FLOAT_BYTES
from compiler.sizes import Size
from compiler.targets import Target
from compiler.tir.builder import Index, ceil_divide, choose, divide, equal, let, minimum
from compiler.tir.vector import Vec

# In cycles, as is usual for a server's core.
_PRODUCT = 1 / 2  # of two vectors
_LATENCY = 4  # of a product, which bounds a small tile
_BYTE_FROM_L2 = 1 / 32
_BYTE_FROM_BEYOND = 1 / 24  # what the products do not hide
_LINE_FROM_OTHER_CORE = 10
_BARRIER = 1500  # among many cores
_CELL = 90  # for a vector of an LSTM's units, on a Zen 3


@dataclass(frozen=True)
class Crews:
    target: Target
    batch: Size
    steps: Size
    block: int  # the most samples that a crew has at once
    tile: int  # samples
    vectors: int  # in a tile's row
    units: int
    terms: int  # of each product
    panels: int
    panel_bytes: int

    def size(self, call: CallSizes) -> Index:
        """The one that makes a step quickest."""
        most = minimum(call.threads, self.panels)
        return cheapest(most, lambda size: self._cycles(call, size))

    def count(self, call: CallSizes, size: Index) -> Index:
        return let(minimum(divide(call.threads, size)[0], call.longest(self.batch)), "crews")

    def rounds(self, call: CallSizes) -> Index:
        """The first only prepares."""
        return choose(self.size(call) > 1, 2 * call.longest(self.steps) + 1, 1)

    def _cycles(self, call: CallSizes, size: Index) -> Vec:
        lanes = self.target.lanes
        samples = let(ceil_divide(call.longest(self.batch), divide(call.threads, size)[0]))
        rows = choose(equal(samples, 1), 1, ceil_divide(samples, self.tile) * self.tile)
        weights = (_real(ceil_divide(self.panels, size)) * self.panel_bytes).shared()
        for_vector = (_real(rows) * _PRODUCT).at_least(_LATENCY / self.vectors)
        products = weights * for_vector / (lanes * FLOAT_BYTES)
        fetching = (weights > self.target.l2).select(weights * _BYTE_FROM_BEYOND, 0)
        cells = _real(samples) * (self.units / lanes * _CELL) / _real(size)
        alone = products.at_least(weights * _BYTE_FROM_L2) + fetching + cells
        lines = _real(samples) * (self.terms * FLOAT_BYTES / LINE_BYTES)
        meeting = (Vec.index(samples) > self.block).select(
            float("inf"), lines * _LINE_FROM_OTHER_CORE + 2 * _BARRIER
        )
        return alone + (Vec.index(size) > 1).select(meeting, 0)


def _real(count: Index) -> Vec:
    return Vec.index(count).astype("float32")
