"""The thread pool, as TIR, so that an artifact needs nothing but the C library.

    tvmnet_run(memory, entry, threads)   wakes the workers and runs an entry as thread 0
    tvmnet_serve(memory, thread)         a worker's life; ends when it is woken for entry -1

Threads go through an entry's stages together, as `stealing.py` has it. A call waits for no worker
but one that is in a task.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tvm import tirx

from compiler.codegen.calls import Symbols, call_stage, in_scopes
from compiler.codegen.headers import Headers, Patience, intrinsic
from compiler.codegen.stages import Stage, stages_of
from compiler.codegen.stealing import stealing_functions, take_tasks
from compiler.plan.program import Program
from compiler.tir import atomic
from compiler.tir.builder import (
    Expr,
    Function,
    between,
    both,
    branch,
    call,
    choose,
    divide,
    equal,
    expression,
    let,
    when,
    while_loop,
)
from compiler.tir.memory import Pointer, Variable
from compiler.tir.vector import Vec

_CALLS_IN_FUNCTION = 128  # LLVM's time grows faster than a function's length
_STAGES_IN_FUNCTION = 32


def pool_functions(program: Program, symbols: Symbols, is_kernel_by_kernel: bool) -> dict[str, Any]:
    """Kernel by kernel, each launch is an entry of its own."""
    pool = _Pool(program)
    entries = []
    for name, entry in program.entries.items():
        groups: defaultdict[int, list[Stage]] = defaultdict(list)
        group, outermost = 0, tuple[object, ...]()
        for place, stage in enumerate(stages_of(program, entry, is_kernel_by_kernel)):
            if not outermost or stage.scopes[:1] != outermost:  # a loop stays in one function
                group = stage.calls[0].time if is_kernel_by_kernel else place // _STAGES_IN_FUNCTION
            groups[group].append(stage)
            outermost = stage.scopes[:1]
        parts = [f"{name}_part{group}" for group in groups]
        for part, stages in zip(parts, groups.values(), strict=True):
            pool.define_part(part, symbols, stages)
        entries += [[part] for part in parts] if is_kernel_by_kernel else [parts]
    pool.define_dispatch(entries)
    pool.define_run()
    pool.define_serve()
    return pool.functions | stealing_functions(program)


class _Pool:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.architecture = program.target.architecture
        self.functions: dict[str, Any] = {}

    @contextmanager
    def define(self, name: str, *integers: str) -> Iterator[list[Expr]]:
        with Function() as function:
            yield [function.address("memory", "uint8"), *map(function.integer, integers)]
        self.functions[name] = function.finish()

    def define_part(self, name: str, symbols: Symbols, stages: list[Stage]) -> None:
        with self.define(name, "thread") as (memory, thread):
            headers = Headers(self.program, memory)
            for stage, scoped in in_scopes(stages, memory):
                for task in take_tasks(headers, memory, thread, stage):
                    call_stage(symbols, stage, lambda _: memory, task, scoped)

    def define_dispatch(self, entries: list[list[str]]) -> None:
        """Among many entries, it first chooses a function that chooses among a few."""
        groups = range(0, len(entries), _CALLS_IN_FUNCTION)
        for first in groups:
            with self.define(f"entries_from{first}", "entry", "thread") as (memory, entry, thread):
                for number, parts in enumerate(entries[first : first + _CALLS_IN_FUNCTION], first):
                    for _ in when(equal(entry, number)):
                        for part in parts:
                            call(part, memory, thread)
        with (
            self.define("tvmnet_work", "entry", "thread") as (memory, entry, thread),
            self._denormals_flushed(),
        ):
            group, _ = divide(entry, _CALLS_IN_FUNCTION)
            for number, first in enumerate(groups):
                for _ in when(equal(group, number)):
                    call(f"entries_from{first}", memory, entry, thread)

    def define_run(self) -> None:
        with self.define("tvmnet_run", "entry", "threads") as (memory, entry, threads):
            headers = Headers(self.program, memory)
            ticket = headers[0, "limit"]
            # Those that sat out the last call have not counted its tickets.
            for thread in between(headers[0, "invited"], threads, "thread"):
                headers[thread, "claimed"] = headers[thread, "done"] = ticket
            headers[0, "first"], headers[0, "entry"] = ticket, entry
            headers[0, "threads"] = headers[0, "invited"] = threads
            headers[0, "call"] += 1
            atomic.store(headers.field(0, "open"), headers[0, "call"])
            woken = choose(both(headers[0, "observer"] > 0, entry >= 0), 1, threads)
            for worker in between(1, woken, "worker"):
                call("sem_post", headers.field(worker, "semaphore").address())
            for _ in when(entry >= 0):
                call("tvmnet_work", memory, entry, 0)
                atomic.store(headers.field(0, "open"), 0)

    def define_serve(self) -> None:
        with self.define("tvmnet_serve", "thread") as (memory, thread):
            headers, entry = Headers(self.program, memory), Variable(Vec.index(0), "entry")
            for _ in while_loop(entry.current.expr >= 0):
                self._await_call(headers.field(thread, "semaphore").address())
                # If the call ends as these are read, no task is taken.
                headers[thread, "call"] = atomic.load(headers.field(0, "open"))
                headers[thread, "limit"] = headers[0, "first"]
                headers[thread, "threads"] = headers[0, "invited"]
                entry.set(Vec.index(headers[0, "entry"]))
                is_invited = both(headers[thread, "call"] > 0, thread < headers[thread, "threads"])
                for _ in when(both(entry.current.expr >= 0, is_invited)):
                    call("tvmnet_work", memory, entry.current.expr, thread)

    def _await_call(self, semaphore: Expr) -> None:
        patience, failed = Patience(self.program), Variable(Vec.index(1), "failed")
        for _ in while_loop(tirx.NE(failed.current.expr, expression(0))):
            for is_awake in branch(patience.is_awake):
                if is_awake:
                    patience.wait()
                attempt = "sem_trywait" if is_awake else "sem_wait"
                failed.set(Vec.index(tirx.call_extern("int32", attempt, semaphore)))

    @contextmanager
    def _denormals_flushed(self) -> Iterator[None]:
        """Decaying moments become denormal, and many cores then run a hundred times slower."""
        if self.architecture == "aarch64":
            flush = tirx.IntImm("int64", 1 << 24)  # operands and results alike
            control = let(tirx.call_llvm_intrin("int64", "llvm.aarch64.get.fpcr"), "control")
            intrinsic("llvm.aarch64.set.fpcr", tirx.bitwise_or(control, flush))
            yield
            intrinsic("llvm.aarch64.set.fpcr", control)
            return
        flush_to_zero, denormals_are_zero, exceptions_masked = 0x8000, 0x40, 0x1F80
        modes = Pointer.allocate(2, "int32", "modes")
        intrinsic("llvm.x86.sse.stmxcsr", modes.address())
        (modes + 1).store(flush_to_zero | denormals_are_zero | exceptions_masked)
        intrinsic("llvm.x86.sse.ldmxcsr", (modes + 1).address())
        yield
        intrinsic("llvm.x86.sse.ldmxcsr", modes.address())
