"""Which subroutines need a barrier between them. Those that share no memory do without."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from compiler.kernels.frame import Routine
from compiler.optimise.graph import Value
from compiler.plan.launches import Launch
from compiler.plan.program import Program


class Footprint(NamedTuple):
    """The bytes that a subroutine may touch."""

    reads: list[range]
    writes: list[range]
    is_solo: bool
    is_continuation: bool  # it may read what other threads have left in their scratch memory

    @staticmethod
    def of(program: Program, launch: Launch, routine: Routine, number: int) -> Footprint:
        def place(value: Value) -> range:
            start = program.address(launch, launch.slots[value])
            return range(start, start + launch.buffer(value).bytes)

        kernel, is_solo = launch.kernel, routine.subroutines[number].is_solo
        reads, writes = [*map(place, kernel.reads)], [*map(place, kernel.writes)]
        return Footprint(reads, writes, is_solo, number > 0)

    def must_follow(self, earlier: Footprint) -> bool:
        if self.is_solo and earlier.is_solo:  # one thread runs both, in order
            return False
        return (
            self.is_continuation
            or earlier.is_continuation
            or _overlap(self.reads + self.writes, earlier.writes)
            or _overlap(self.writes, earlier.reads)
        )


def _overlap(these: Iterable[range], those: list[range]) -> bool:
    return any(
        one.start < other.stop and other.start < one.stop for one in these for other in those
    )
