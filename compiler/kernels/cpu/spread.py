"""Lets a vector span several narrow groups of a convolution, by making each a depthwise product.

A group's k-th source channel is copied into the lanes of all its results. So every lane meets its
own number, as in a depthwise convolution, and each shuffle serves all the taps.
"""

from __future__ import annotations

from math import gcd

from compiler.kernels.cpu.stage import Reading, Stage
from compiler.kernels.cpu.team import Worker
from compiler.kernels.geometry import Direction, Images
from compiler.targets import Target
from compiler.tir.builder import Index, between, divide, equal, when
from compiler.tir.memory import Lanes, Pointer, cover
from compiler.tir.vector import shuffle


def spread_lines(target: Target, step_bytes: int, overlap: int) -> int:
    """The most steps in a band. Stores bound the spreading, so it should stay in L1."""
    return max(target.l1 // step_bytes - overlap, 2 * overlap, 1)


class Spread(Stage):
    """A pixel is [source channel of a group, result in one vector]. `fill` counts in results."""

    def __init__(
        self,
        worker: Worker,
        name: str,
        source: Images,
        reading: Reading,
        channels: Direction,
        groups: int,
    ) -> None:
        self.terms, self.in_group = channels.inputs, channels.outputs // groups
        self.width = reading.channels // self.terms
        super().__init__(worker, name, source, reading)

    def _converts(self, reading: Reading) -> bool:
        return True

    def _fill_line(
        self, out: Pointer, image: Index, line: Index, channel: Index, channels: int
    ) -> None:
        row = self.current.row(line)
        group, within = divide(channel, self.in_group)
        # Shuffles are fixed, so each place in a group at which a vector can start has its own.
        starts = range(0, self.in_group, gcd(self.width, self.in_group))
        for start in starts:
            groups = [(start + min(n, channels - 1)) // self.in_group for n in range(self.width)]
            sources = cover((groups[-1] + 1) * self.terms, self.worker.lanes, group * self.terms)
            sources = [lanes.widened(max(sources[0].width, 2)) for lanes in sources]
            for _ in when(len(starts) == 1 or equal(within, start)):
                for pixel in between(*self._pixel_range(), "pixel"):
                    loaded = [
                        self.operand.row(row + pixel * self.skips[1], lanes) for lanes in sources
                    ]
                    for term in range(self.terms):
                        spread = shuffle(loaded, [own * self.terms + term for own in groups])
                        (out + pixel * self.pixel).store(
                            spread, Lanes(term * self.width, self.width)
                        )
