"""What the threads of a pool share, how they wait, and how they keep to cores of their own."""

from __future__ import annotations

from typing import Any

from tvm import tirx

from compiler.codegen.calls import byte_offset
from compiler.plan.program import THREAD_HEADER_BYTES, Program
from compiler.tir.builder import (
    Condition,
    Expr,
    Index,
    both,
    branch,
    call,
    choose,
    divide,
    emit,
    equal,
    expression,
    let,
    loop,
    when,
)
from compiler.tir.memory import Pointer, Variable
from compiler.tir.vector import Vec
from runtime.executors.pool import SEMAPHORE_OFFSET, SETTINGS, SETTINGS_OFFSET

_SPINS = 128  # then a waiting thread yields its core
_YIELDS = 2048  # about a millisecond, which spans the gap between two steps
_RELAX: dict[str, tuple[Any, ...]] = {
    "x86_64": ("llvm.x86.sse2.pause",),
    "aarch64": ("llvm.aarch64.hint", 1),
}
_MASK_BYTES = 128  # of the C library's set of cores

# A thread's header: each field's byte and size. What one thread writes and another watches has a
# cache line alone.
_FIELDS = {
    # Its own state. `limit` is the ticket at which its stage ends.
    **{name: (8 * n, 8) for n, name in enumerate(("claimed", "call", "limit", "stride"))},
    **{
        name: (32 + 4 * n, 4)
        for n, name in enumerate(("threads", "team", "tasks", "owner", "task", "pending", "launch"))
    },
    # In thread 0's only: the call that is open, its first ticket, and what the runtime has set.
    "open": (64, 8),
    "first": (72, 8),
    "entry": (80, 4),
    "invited": (84, 4),
    **{name: (SETTINGS_OFFSET + 8 * n, 8) for n, name in enumerate(SETTINGS)},
    "semaphore": (SEMAPHORE_OFFSET, 8),
    "core": (SEMAPHORE_OFFSET + 32, 4),
    "done": (192, 8),
}


class Headers:
    """The threads' headers, which lie together ahead of all their scratch memory."""

    def __init__(self, program: Program, memory: Expr) -> None:
        self.program, self.start = program, byte_offset(memory, program.offsets["threads"])
        self._views = {size: Pointer.to(self.start, f"int{8 * size}") for size in (4, 8)}

    def __getitem__(self, key: tuple[Index, str]) -> Expr:
        return self.field(*key).load().expr

    def __setitem__(self, key: tuple[Index, str], value: Index) -> None:
        field = self.field(*key)
        field.store(Vec(tirx.Cast(field.dtype, expression(value)), field.dtype, 1))

    def field(self, thread: Index, name: str) -> Pointer:
        byte, size = _FIELDS[name]
        return self._views[size] + thread * (THREAD_HEADER_BYTES // size) + byte // size

    def scratch(self, thread: Index, stride: Expr) -> Expr:
        headers = tirx.max(self[0, "capacity"], 1) * THREAD_HEADER_BYTES
        return byte_offset(self.start, headers + stride * thread)


class Patience:
    """For a loop that waits. It soon yields its core, so that other programs get on."""

    def __init__(self, program: Program) -> None:
        self._relax = _RELAX[program.target.architecture]
        self._tries = Variable(Vec.index(0), "tries")

    @property
    def is_spinning(self) -> Condition:
        return self._tries.current.expr < _SPINS

    @property
    def is_awake(self) -> Condition:
        return self._tries.current.expr < _SPINS + _YIELDS

    def wait(self) -> None:
        for is_spinning in branch(self.is_spinning):
            intrinsic(*self._relax) if is_spinning else call("sched_yield")
        self._tries.set((self._tries.current + 1).at_most(2**30))


def intrinsic(name: str, *arguments: Expr) -> None:
    emit(tirx.Evaluate(tirx.call_llvm_intrin("void", name, *map(expression, arguments))))


def leave_shared_core(headers: Headers, thread: Index) -> None:
    """Beside a busy program, the system is content to put two of our threads on one core.

    The later one then moves to a core that has none of ours. It is not bound there.
    """
    core = let(tirx.call_extern("int32", "sched_getcpu"), "core")
    for _ in when(tirx.NE(headers[thread, "core"], core)):
        headers[thread, "core"] = core
    sharers = Variable(Vec.index(0), "sharers")
    for other in loop(thread, "other"):
        sharers.add(Vec.index(choose(equal(headers[other, "core"], core), 1, 0)))
    allowed, free = (Pointer.allocate(_MASK_BYTES, "uint8", name) for name in ("allowed", "free"))
    size = tirx.IntImm("int64", _MASK_BYTES)
    for _ in when(both(sharers.current.expr > 0, core >= 0)):
        error = tirx.call_extern("int32", "sched_getaffinity", 0, size, allowed.address())
        for _ in when(equal(error, 0)):
            for byte in loop(_MASK_BYTES, "byte"):
                (free + byte).store((allowed + byte).load())
            for other in loop(headers[thread, "threads"], "other"):
                byte, bit = divide(let(headers[other, "core"]), 8)
                others = Vec.index(255 - tirx.shift_left(1, bit)).astype("uint8")
                kept = tirx.bitwise_and((free + byte).load().expr, others.expr)
                (free + byte).store(Vec(kept, "uint8", 1))
            for mask in (free, allowed):  # the first fails if it is empty
                call("sched_setaffinity", 0, size, mask.address())
