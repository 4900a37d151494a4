"""The threads that run a kernel: each one's share of the work, and its scratch memory.

The number of threads is known only at run time, so one artifact serves any number of cores. A large
share is cut into a few tasks, which any thread may run, so that a slow core does not set the pace.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from math import inf

from tvm import tirx

from compiler import limits
from compiler.kernels.frame import Argument, Draft, Frame, Rounds, Routine, Subroutine
from compiler.kernels.tiling import FLOAT_BYTES
from compiler.optimise.graph import Value
from compiler.optimise.kernel import Kernel
from compiler.primitives.base import ITEM_BYTES
from compiler.targets import Target
from compiler.tir.builder import (
    Condition,
    Index,
    Interval,
    between,
    both,
    ceil_divide,
    choose,
    divide,
    equal,
    let,
    loop,
    maximum,
    minimum,
    round_up,
)
from compiler.tir.memory import Pointer, Variable
from compiler.tir.vector import Vec

LINE_BYTES = 64
# Below this much work, sharing it costs more in cache traffic than it saves.
_LEAST_SHARED_FLOPS = 8192
# A task may have to repack or fetch an L2's worth of weights again, which is 2% of this much work.
_FLOPS_IN_TASK = 32_000_000
_FLOPS_FOR_BYTE = 8  # that a core could do in the time that a byte takes to come from memory
_PARTIAL_BYTES_IN_TASK = 40_000  # cost it as much again, being cleared and read by another core
_MOST_TASKS = 8


class Team(Draft):
    """Collects the subroutines of one kernel's routine."""

    most_scratch_bytes = limits.SCRATCH_BYTES

    def __init__(self, kernel: Kernel, slots: Mapping[Value, int], target: Target) -> None:
        super().__init__(kernel, slots, target)
        self.is_solo = kernel.flops < _LEAST_SHARED_FLOPS and all(
            value.type.elements < _LEAST_SHARED_FLOPS for value in kernel.writes
        )
        self.overread, self.overreads_operands = 0, False
        self.most_tasks = _MOST_TASKS if target.backend == "cpu" else 1  # in one thread's share
        self._partial_offsets: dict[str, int] = {}
        self._task_bytes = 0

    @contextmanager
    def subroutine(self, is_solo: bool = False, rounds: Rounds | None = None) -> Iterator[Worker]:
        worker = Worker(self, is_solo or self.is_solo)
        with worker:
            yield worker
        self.subroutines.append(
            Subroutine(worker.finish(), tuple(worker.arguments), worker.is_solo, rounds)
        )

    @property
    def may_take_rounds(self) -> bool:
        """They serve only to share work among several threads."""
        return self.target.backend == "cpu" and not self.is_solo

    def may_overread(self, floats: int, only_scratch: bool = False) -> None:
        self.overreads_operands |= floats > 0 and not only_scratch
        self.overread = max(self.overread, floats * FLOAT_BYTES)

    def reserve_partial(self, name: str, size: int, alignment: int) -> Argument:
        if name not in self._partial_offsets:
            self._partial_offsets[name] = self._task_bytes
            self._task_bytes += round_up(size, alignment)
        return Argument("partial", self._partial_offsets[name])

    def routine(self) -> Routine:
        kernel, each = self.kernel, self._task_bytes
        moved = sum(value.type.bytes for value in (*kernel.reads, *kernel.writes))
        cost = _FLOPS_IN_TASK * (1 + each / _PARTIAL_BYTES_IN_TASK)
        tasks = min(int((kernel.flops + moved * _FLOPS_FOR_BYTE) / cost), 2**16)
        most = self.most_tasks
        if each:  # each task needs memory, and two threads share the work at least
            most = max(min(most, tasks // 2, self.target.l2 // 2 // each), 1)
        scratch = self.scratch_bytes + most * each
        self.require_room(scratch)
        subroutines = tuple(self.subroutines)
        return Routine(
            kernel.name,
            subroutines,
            scratch,
            self.overread,
            tasks,
            most,
            each,
            self.overreads_operands,
        )


class Worker(Frame):
    """One task of one subroutine."""

    def __init__(self, team: Team, is_solo: bool) -> None:
        super().__init__(team.kernel, team.slots, team.target)
        self.team, self.is_solo = team, is_solo
        self.lanes = team.target.lanes

    @property
    def thread(self) -> Index:
        """The one whose share this task belongs to."""
        return 0 if self.is_solo else self.number(Argument("thread"))

    @property
    def threads(self) -> Index:
        return 1 if self.is_solo else self.number(Argument("threads"))

    @property
    def task(self) -> Index:
        return 0 if self._is_whole_share else self.number(Argument("task"))

    @property
    def tasks(self) -> Index:
        """In each thread's share."""
        return 1 if self._is_whole_share else self.number(Argument("tasks"))

    @property
    def round(self) -> Index:
        return self.number(Argument("round"))

    @property
    def is_first(self) -> Condition:
        return equal(self.thread + self.task, 0)

    @property
    def is_last(self) -> Condition:
        return equal(self.thread + self.task + 2, self.threads + self.tasks)

    @property
    def _is_whole_share(self) -> bool:
        return self.is_solo or self.team.most_tasks == 1

    def rounded(self, value: Vec) -> Vec:
        """Left alone, LLVM would fuse its last product with a reader's sum, in some kernels."""
        if self.target.backend != "cpu" or value.dtype != "float32":
            return value
        fenced = tirx.call_llvm_pure_intrin(value.expr.ty, "llvm.arithmetic.fence", value.expr)
        return Vec(fenced, value.dtype, value.width)

    def scratch(self, name: str, count: int, dtype: str = "float32") -> Pointer:
        """Working memory, which lasts as long as the task."""
        place = self.team.reserve(name, count * ITEM_BYTES[dtype], self._alignment)
        return self.memory(place, name, dtype)

    def partial(self, name: str, count: int, dtype: str = "float32") -> Pointer:
        """This task's own results. Later rounds and subroutines find them under the same name."""
        place = self.team.reserve_partial(name, count * ITEM_BYTES[dtype], self._alignment)
        return self.memory(place, name, dtype)

    @property
    def _alignment(self) -> int:
        return min(LINE_BYTES, 8 * self.lanes)

    def each_tasks(self, partial: Pointer, only_earlier: bool = False) -> Iterator[Pointer]:
        """Loop over what every task of an earlier subroutine left there, in the work's order."""
        if self.team.is_solo:
            yield from [] if only_earlier else [partial]
            return
        threads, tasks = map(self.number, (Argument("threads"), Argument("tasks")))
        across, along = (
            divide(self.number(stride), ITEM_BYTES[partial.dtype])[0]
            for stride in (Argument("thread_stride"), Argument("task_stride"))
        )
        for thread in loop(self.thread + 1 if only_earlier else threads, "other_thread"):
            for task in loop(
                choose(both(only_earlier, equal(thread, self.thread)), self.task, tasks)
            ):
                yield (
                    partial + (thread - self.thread) * across + (task - self.task) * along
                ).shared()

    def of_thread(self, partial: Pointer, thread: Index) -> Pointer:
        """The same memory of another thread, where each has one task."""
        if not self.team.may_take_rounds:
            return partial
        across = divide(self.number(Argument("thread_stride")), ITEM_BYTES[partial.dtype])[0]
        return (partial + (thread - self.thread) * across).shared()

    def share(self, units: Index) -> Interval:
        """This task's units. A thread's are contiguous, so that its core meets the same samples
        from one kernel to the next.
        """
        own = part_of(Interval(0, units), self.thread, self.threads)
        return part_of(own, self.task, self.tasks)

    def share_grid(self, major: Index, minor: Index) -> tuple[Interval, Interval]:
        """This task's units along two axes, of which the minor one is cut only where it must be."""
        return self.cut(*self.threads_grid(major, minor))

    def cut(self, outer: Interval, inner: Interval, least: int = 1) -> tuple[Interval, Interval]:
        """This task's part of its thread's units. Only if the outer ones are too few are the inner
        ones cut, and then into parts of at least `least`.
        """
        if self._is_whole_share:
            return outer, inner
        outer_parts = let(maximum(minimum(outer.last - outer.first, self.tasks), 1))
        room = minimum(
            divide(self.tasks, outer_parts)[0], divide(inner.last - inner.first, least)[0]
        )
        inner_parts = let(maximum(room, 1))
        outer_part, inner_part = divide(self.task, inner_parts)
        first, last = (
            let(minimum(edge, outer.last)) for edge in part_of(outer, outer_part, outer_parts)
        )
        own = part_of(inner, inner_part, inner_parts)
        return Interval(first, last), Interval(
            own.first, let(choose(first < last, own.last, own.first))
        )

    def threads_grid(
        self, major: Index, minor: Index, setup: tuple[float, float] = (0, 0)
    ) -> tuple[Interval, Interval]:
        """The thread's units along two axes, cut so that the largest share costs least.

        `setup` is what a thread pays for each of its units of either axis, where a pair costs 1.
        """
        if self.is_solo or equal(minor, 1) is True:
            return part_of(Interval(0, major), self.thread, self.threads), Interval(0, minor)
        major, minor, threads = let(major), let(minor), self.threads

        def cost(parts: Index) -> Vec:
            others, spare = divide(threads, parts)
            sizes = ceil_divide(major, others), ceil_divide(minor, parts)
            majors, minors = (Vec.index(size).astype("float32").shared() for size in sizes)
            total = majors * minors + majors * setup[0] + minors * setup[1]
            # Unless its cost is known, cutting the minor axis has to gain an eighth.
            factor = 1 if any(setup) else Vec.index(choose(parts > 1, 9, 8)).astype("float32")
            return Vec.index(spare).equals(0).select(total * factor, inf)

        parts = cheapest(minimum(threads, minor), cost)
        major_part, minor_part = divide(self.thread, parts)
        majors = part_of(Interval(0, major), major_part, divide(threads, parts)[0])
        return majors, part_of(Interval(0, minor), minor_part, parts)


def cheapest(most: Index, cost: Callable[[Index], Vec]) -> Index:
    """The first of the numbers from 1 to `most` that have the least cost."""
    best, least = Variable(Vec.index(1), "best"), Variable(cost(1), "least")
    for number in between(2, most + 1, "number"):
        own = cost(number).shared()
        best.set((own < least.current).select(Vec.index(number), best.current))
        least.set(least.current.at_most(own))
    return let(best.current.expr, "best")


def part_of(units: Interval, part: Index, parts: Index) -> Interval:
    each, spare = divide(let(units.last - units.first), parts)
    first, last = (units.first + each * edge + minimum(edge, spare) for edge in (part, part + 1))
    return Interval(let(first, "first"), let(last, "last"))
