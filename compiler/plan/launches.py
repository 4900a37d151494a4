"""Gives each value a buffer with a lifetime, reusing an operand's where a kernel allows it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from compiler.optimise.graph import Value
from compiler.optimise.kernel import Kernel
from compiler.optimise.scopes import Loop
from compiler.plan.room import Room, bytes_of
from compiler.sizes import largest
from compiler.targets import Target

# In a longer row, the masked store has ended by the time that its neighbour is loaded.
_VECTORS_IN_SHORT_ROW = 4


@dataclass(eq=False)
class Buffer:
    bytes: int
    first: int  # the first and last launch that use it
    last: int
    stored_as: str | None = None  # otherwise it lies in the arena
    offset: int = 0


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Kernel
    slots: dict[Value, int]  # each value's place among the buffers
    buffers: tuple[Buffer, ...]
    scratch: Buffer | None = None  # if the kernel's working memory is part of the arena

    def buffer(self, value: Value) -> Buffer:
        return self.buffers[self.slots[value]]


def assign_buffers(
    kernels: Sequence[Kernel], target: Target, room: Room | None = None
) -> list[Launch]:
    """A value that is written again, by a replay, gets a new buffer."""
    current: dict[Value, Buffer] = {}
    stored: dict[str, Buffer] = {}
    launches = []
    # Within a wave no memory changes hands, since that would take a barrier.
    wave_ends: dict[int | None, int] = {
        kernel.wave: time for time, kernel in enumerate(kernels) if kernel.wave is not None
    }
    starts: dict[Loop, int] = {}
    ends = {scope: time for time, kernel in enumerate(kernels) for scope in kernel.scopes}

    def find(value: Value) -> Buffer:
        if name := value.root.stored_as:
            if name not in stored:
                stored[name] = Buffer(value.root.type.bytes, 0, len(kernels), name)
            return stored[name]
        return current[value.root]

    for time, (kernel, dying) in enumerate(zip(kernels, _last_reads(kernels), strict=True)):
        loops = [scope for scope in kernel.scopes if isinstance(scope, Loop)]
        for loop in loops:
            if starts.setdefault(loop, time) == time:
                for value in loop.holds:
                    current[value] = Buffer(bytes_of(value.type, room), time, ends[loop])
        used = {value: find(value) for value in kernel.reads}
        reused = {} if loops else donors(kernel, dying, target)
        for value in kernel.writes:
            adds_to = value.root in current and (value.part or value.root in kernel.read_roots)
            if not (value.stored_as or adds_to):
                donor, size = reused.get(value), bytes_of(value.root.type, room)
                current[value.root] = current[donor] if donor else Buffer(size, time, time)
            used[value] = find(value)
        buffers = tuple(dict.fromkeys(used.values()))
        for buffer in buffers:
            # Each turn of a loop needs what was there before it.
            outlasted = (ends[loop] for loop in loops if buffer.first < starts[loop])
            buffer.last = max(buffer.last, wave_ends.get(kernel.wave, time), *outlasted)
        launches.append(Launch(kernel, {v: buffers.index(b) for v, b in used.items()}, buffers))
    return launches


def donors(kernel: Kernel, dying: Sequence[Value], target: Target) -> dict[Value, Value]:
    """For each write that can take the memory of a dying value, that value."""
    left, found = [old for old in dying if not _has_overlapping_rows(old, target)], {}
    for value in (value for value in kernel.writes if not value.stored_as):
        if donor := next((old for old in left if kernel.may_overwrite(old, value)), None):
            found[value] = donor
            left.remove(donor)
    return found


def _has_overlapping_rows(value: Value, target: Target) -> bool:
    """In place, a load would wait for the masked store of the row before, which is very slow."""
    columns = largest(value.type.columns)
    # What whole vectors leave of a row takes a narrower vector if it is a power of two.
    is_masked = target.backend == "cpu" and (columns % target.lanes).bit_count() > 1
    return is_masked and columns < _VECTORS_IN_SHORT_ROW * target.lanes


def _last_reads(kernels: Sequence[Kernel]) -> list[list[Value]]:
    """For each kernel, the arena values that nothing reads after it."""
    awaited: set[Value] = set()
    dying = []
    for kernel in reversed(kernels):
        roots = dict.fromkeys(value.root for value in kernel.reads)
        awaited.difference_update(kernel.writes)
        dying.append([value for value in roots if value not in awaited and not value.stored_as])
        awaited.update(roots)
    return dying[::-1]


def arena_buffers(launches: Sequence[Launch]) -> list[Buffer]:
    buffers = (buffer for launch in launches for buffer in (*launch.buffers, launch.scratch))
    return [buffer for buffer in dict.fromkeys(buffers) if buffer and not buffer.stored_as]


def live_bytes(buffers: Sequence[Buffer], launches: int) -> list[int]:
    """How much of the buffers is in use during each launch."""
    changes = np.zeros(launches + 1, np.int64)
    for buffer in buffers:
        changes[buffer.first] += buffer.bytes
        changes[buffer.last + 1] -= buffer.bytes
    return [int(total) for total in changes.cumsum()[:-1]]
