"""The end of every kernel: elementwise work, stores, and sums down the columns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from compiler.kernels.gpu.block import Block, unrolled
from compiler.kernels.gpu.columns import ColumnSums, Place
from compiler.kernels.gpu.run import Run
from compiler.kernels.samples import Sample
from compiler.optimise.graph import Value
from compiler.primitives.reduction import Total
from compiler.tir.builder import Condition, Index, both, loop, when
from compiler.tir.memory import Pointer
from compiler.tir.vector import Vec

Known = Mapping[Value, Sequence[Vec]]  # for each element of a run


class Element(NamedTuple):
    """Where a run starts in the kernel's domain. It may stand in for one beyond the edge."""

    row: Index
    column: Index
    is_own_row: Condition
    is_own_column: Condition = True
    is_real: Condition = True  # false for a gap among the thread's own rows
    sample: Sample | None = None  # the row's, where that is known without a search

    @property
    def counts(self) -> Condition:
        return both(self.is_own_row, self.is_own_column, self.is_real)


class Portion(NamedTuple):
    """A thread's runs. Threads that lie `width` apart in a block have the same columns."""

    size: int  # a power of two
    length: int  # of each run
    width: int
    locate: Callable[[Index], Element]
    supply: Callable[[Index, Element], Known]  # what the kernel's loops computed


def finish(
    block: Block,
    share: Callable[[Index], Portion],
    band: Index,
    bands: int,
    strips: Index = 1,
    most_strips: int = 1,
) -> None:
    """Run the epilogue on a thread's share of each strip of columns.

    Each column is divided among `bands` blocks, of which this one is number `band`.
    """
    reductions, first = block.kernel.column_reductions, share(0)
    scalars = [op for op in reductions if isinstance(op.primitive, Total)]
    vectors = [op for op in reductions if op not in scalars]
    totals = ColumnSums(block, scalars, first.length, first.size * most_strips)
    # A thread loads the operands of a group of runs before it stores any.
    in_flight = min(first.size, 4 if first.length == 1 else 2)
    for strip in loop(strips, "strip"):
        own, sums = share(strip), ColumnSums(block, vectors, first.length, first.size)
        for group in loop(own.size // in_flight, "group"):
            # A thread's later runs lie further on, so none is its own unless the first is.
            for _ in when(own.locate(group * in_flight).is_own_row):
                _finish_group(block, own, group * in_flight, in_flight, [totals, sums])
        if vectors:
            element = own.locate(0)
            sums.flush(Place(own.width, element.column, element.is_own_column, band, bands))
    totals.flush(Place(1, 0, True, block.index, block.blocks))


def _finish_group(
    block: Block, share: Portion, first: Index, size: int, reductions: Sequence[ColumnSums]
) -> None:
    kernel, length = block.kernel, share.length
    wanted = [*kernel.element_writes, *(op.operands[0] for op in kernel.column_reductions)]
    held: dict[Value, Pointer] = {}

    def run_at(element: Element, known: Known) -> Run:
        return Run(block, kernel.domain, element.row, element.column, length, known, element.sample)

    for number in unrolled(size):
        element = share.locate(first + number)
        run = run_at(element, share.supply(first + number, element))
        for value in dict.fromkeys(wanted):
            held[value] = Pointer.allocate(size * length, run[value][0].dtype, "held")
            for lane, computed in enumerate(run[value]):
                (held[value] + (number * length + lane)).store(computed)
    for number in unrolled(size):
        element = share.locate(first + number)
        known = {
            value: [(array + (number * length + lane)).load() for lane in range(length)]
            for value, array in held.items()
        }
        for sums in reductions:
            sums.add(known, element.counts)
        for _ in when(element.counts):
            run_at(element, known).store(kernel.element_writes)
