"""The threads that run a kernel: their scratch memory, and each one's share of the work.

The number of threads is known only at run time, so one artifact serves any number of cores.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tvm import tirx

from compiler import limits
from compiler.kernels.frame import Argument, Draft, Frame, Subroutine
from compiler.kernels.tiling import FLOAT_BYTES
from compiler.optimise.graph import Value
from compiler.optimise.kernel import Kernel
from compiler.primitives.base import ITEM_BYTES
from compiler.targets import Target
from compiler.tir.builder import (
    Index,
    Interval,
    between,
    both,
    ceil_divide,
    divide,
    equal,
    let,
    minimum,
    when,
)
from compiler.tir.memory import Pointer, Variable
from compiler.tir.vector import Vec

LINE_BYTES = 64
# Below this much work, sharing it costs more in cache traffic than it saves.
_LEAST_SHARED_FLOPS = 8192


class Team(Draft):
    """Collects the subroutines of one kernel's routine."""

    most_scratch_bytes = limits.SCRATCH_BYTES

    def __init__(self, kernel: Kernel, slots: Mapping[Value, int], target: Target) -> None:
        super().__init__(kernel, slots, target)
        self.is_solo = kernel.flops < _LEAST_SHARED_FLOPS and all(
            value.type.elements < _LEAST_SHARED_FLOPS for value in kernel.writes
        )
        self.overread = 0

    @contextmanager
    def subroutine(self, is_solo: bool = False) -> Iterator[Worker]:
        worker = Worker(self, is_solo or self.is_solo)
        with worker:
            yield worker
        self.subroutines.append(
            Subroutine(worker.finish(), tuple(worker.arguments), worker.is_solo)
        )

    def may_overread(self, floats: int) -> None:
        self.overread = max(self.overread, floats * FLOAT_BYTES)


class Worker(Frame):
    """One thread, within one subroutine."""

    def __init__(self, team: Team, is_solo: bool) -> None:
        super().__init__(team.kernel, team.slots, team.target)
        self.team, self.is_solo = team, is_solo
        self.lanes = team.target.lanes

    @property
    def thread(self) -> Index:
        return 0 if self.is_solo else self.number(Argument("thread"))

    @property
    def threads(self) -> Index:
        return 1 if self.is_solo else self.number(Argument("threads"))

    def rounded(self, value: Vec) -> Vec:
        """Left alone, LLVM would fuse its last product with a reader's sum, in some kernels."""
        if self.target.backend != "cpu" or value.dtype != "float32":
            return value
        fenced = tirx.call_llvm_pure_intrin(value.expr.ty, "llvm.arithmetic.fence", value.expr)
        return Vec(fenced, value.dtype, value.width)

    def scratch(self, name: str, count: int, dtype: str = "float32") -> Pointer:
        """This thread's own memory. Later subroutines find it under the same name."""
        place = self.team.reserve(name, count * ITEM_BYTES[dtype], min(LINE_BYTES, 8 * self.lanes))
        return self.memory(place, name, dtype)

    def each_threads(self, scratch: Pointer, only_earlier: bool = False) -> Iterator[Pointer]:
        """Loop over what every thread left in that scratch memory in an earlier subroutine."""
        if self.team.is_solo:
            yield from [] if only_earlier else [scratch]
            return
        stride = divide(self.number(Argument("scratch_stride")), ITEM_BYTES[scratch.dtype])[0]
        last = self.thread if only_earlier else self.number(Argument("threads"))
        for other in between(0, last, "other"):
            yield scratch + (other - self.thread) * stride

    def share(self, units: Index) -> Interval:
        """Shares are contiguous, so a core meets the same samples from one kernel to the next."""
        return _share(units, self.thread, self.threads)

    def share_grid(self, major: Index, minor: Index) -> tuple[Interval, Interval]:
        """Share two axes. The minor one is cut only where the major one would cut unevenly."""
        if self.is_solo or equal(minor, 1) is True:
            return self.share(major), Interval(0, minor)
        major, minor, threads = let(major), let(minor), self.threads
        best = Variable(Vec.index(1), "minor_parts")
        least = Variable(Vec.index(ceil_divide(major, threads) * minor), "largest_share")
        for parts in between(2, minimum(threads, minor) + 1, "parts"):
            others, spare = divide(threads, parts)
            largest = let(ceil_divide(major, others) * ceil_divide(minor, parts))
            # Cutting the minor axis repeats some work, so it has to gain an eighth.
            for _ in when(
                both(equal(spare, 0), largest + divide(largest, 8)[0] < least.current.expr)
            ):
                best.set(Vec.index(parts))
                least.set(Vec.index(largest))
        parts = let(best.current.expr)
        major_part, minor_part = divide(self.thread, parts)
        return _share(major, major_part, divide(threads, parts)[0]), _share(
            minor, minor_part, parts
        )


def _share(units: Index, part: Index, parts: Index) -> Interval:
    each, spare = divide(let(units), parts)
    first, last = (each * edge + minimum(edge, spare) for edge in (part, part + 1))
    return Interval(let(first, "first"), let(last, "last"))
