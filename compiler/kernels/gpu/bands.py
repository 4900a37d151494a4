"""Deals a kernel's rows out to blocks, in bands whose rows all have the same length."""

from __future__ import annotations

from compiler.kernels.gpu.block import Block, clamped, tiles
from compiler.kernels.samples import Sample
from compiler.sizes import Shape, is_ragged, largest, most_elements
from compiler.tir.builder import Condition, Index, both, divide, let, minimum
from compiler.tir.cursor import Sizes


def count_bands(domain: Shape, height: int) -> int:
    """At the largest sizes."""
    if is_ragged(*domain[-1:]):
        return largest(domain[0]) * tiles(most_elements(domain[1:-1]), height)
    return tiles(most_elements(domain[:-1]), height)


def own_sample(block: Block, batch: Shape, number: Index) -> tuple[Sample, Condition]:
    """The nearest that the call has, whose sizes are never 0, and whether it is that one."""
    samples = block.count(batch)
    return Sample(block, let(minimum(number, samples - 1), "sample")), number < samples


class Band:
    """Adjacent rows. They keep to one `sample` if the columns are ragged."""

    def __init__(self, block: Block, number: Index, height: int) -> None:
        domain, self.height = block.kernel.domain, height
        self.sample: Sample | None = None
        if is_ragged(*domain[-1:]):
            sample, number = divide(number, tiles(most_elements(domain[1:-1]), height))
            self.sample, self._is_own = own_sample(block, domain[:1], sample)
            self._start = let(self.sample.start(domain[:-1]))
        self.sizes: Sizes = self.sample or block
        self._first = number * height
        self._rows = let(self.sizes.count(domain[1:-1] if self.sample else domain[:-1]))

    def row(self, place: Index) -> tuple[Index, Condition]:
        """As `clamped` gives it."""
        row, is_own = clamped(self._first + place, self._rows, self.height)
        return (self._start + row, both(self._is_own, is_own)) if self.sample else (row, is_own)
