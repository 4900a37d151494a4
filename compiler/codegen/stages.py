"""Groups subroutines into stages. Those of one stage share no memory, and so need no barrier."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from compiler.kernels.frame import Routine, Subroutine
from compiler.optimise.graph import Value
from compiler.optimise.scopes import Scope
from compiler.plan.launches import Launch
from compiler.plan.program import Entry, Program


@dataclass(frozen=True, eq=False)
class Call:
    program: Program
    time: int  # of its launch, within the entry
    launch: Launch
    routine: Routine
    subroutine: Subroutine

    @cached_property
    def reads(self) -> list[range]:
        return [*map(self._bytes, self.launch.kernel.reads)]

    @cached_property
    def writes(self) -> list[range]:
        return [*map(self._bytes, self.launch.kernel.writes)]

    @property
    def is_alone(self) -> bool:
        """Its tasks leave something to later ones, so their number and their memory must stand."""
        return len(self.routine.subroutines) > 1 or self.subroutine.rounds is not None

    def must_follow(self, earlier: Call) -> bool:
        if (
            self.is_alone
            or earlier.is_alone
            or self.launch.kernel.scopes != earlier.launch.kernel.scopes
        ):
            return True
        if self.subroutine.is_solo and earlier.subroutine.is_solo:  # one task runs both, in order
            return False
        return _overlap(self.reads + self.writes, earlier.writes) or _overlap(
            self.writes, earlier.reads
        )

    def _bytes(self, value: Value) -> range:
        start = self.program.address(self.launch, self.launch.slots[value])
        return range(start, start + self.launch.buffer(value).bytes)


@dataclass(frozen=True)
class Stage:
    calls: list[Call] = field(default_factory=list)

    @property
    def scopes(self) -> tuple[Scope, ...]:
        return self.calls[0].launch.kernel.scopes

    @property
    def scratch(self) -> int:
        return max(call.routine.scratch for call in self.calls)

    @property
    def tasks(self) -> int:
        return sum(call.routine.tasks for call in self.calls)

    @property
    def most_tasks(self) -> int:
        return min(call.routine.most_tasks for call in self.calls)


def stages_of(program: Program, entry: Entry, is_kernel_by_kernel: bool = False) -> Iterator[Stage]:
    stage = Stage()
    for time, (launch, routine) in enumerate(zip(entry.launches, entry.routines, strict=True)):
        for subroutine in routine.subroutines:
            call = Call(program, time, launch, routine, subroutine)
            if stage.calls and (is_kernel_by_kernel or any(map(call.must_follow, stage.calls))):
                yield stage
                stage = Stage()
            stage.calls.append(call)
    yield from [stage] if stage.calls else []


def _overlap(these: Iterable[range], those: list[range]) -> bool:
    return any(
        one.start < other.stop and other.start < one.stop for one in these for other in those
    )
