"""The thread pool, as TIR, so that an artifact needs nothing but the C library.

    tvmnet_run(memory, entry, threads)   wakes the workers and runs an entry as thread 0
    tvmnet_serve(memory, thread)         a worker's life; ends when it is woken for entry -1

All threads run an entry's calls together, meeting at a barrier between them. One that waits spins
briefly and then gives up its core, so that other programs on the same cores still make progress.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tvm import tirx

from compiler.codegen.calls import Symbols, byte_offset, call_launches, thread_block
from compiler.plan.program import Program
from compiler.tir.builder import (
    Expr,
    Function,
    Index,
    between,
    branch,
    call,
    choose,
    divide,
    emit,
    equal,
    expression,
    let,
    when,
    while_loop,
)
from compiler.tir.memory import Pointer, Variable
from compiler.tir.vector import Vec
from runtime.executors.pool import SEMAPHORE_OFFSET

# Words of a thread's header. The entry and the team's size are in thread 0's, a line further on.
_PROGRESS, _ENTRY, _THREADS = 0, 16, 17
_SPINS_BEFORE_YIELDING = 128
_YIELDS_BEFORE_SLEEPING = 2048  # about a millisecond, which spans the gap between two steps
_CALLS_IN_FUNCTION = 128  # LLVM's time grows faster than a function's length

# An LLVM intrinsic and its arguments. x86 keeps plain loads and stores in order by itself.
_Intrinsic = dict[str, tuple[Any, ...]]
_RELAX: _Intrinsic = {"x86_64": ("llvm.x86.sse2.pause",), "aarch64": ("llvm.aarch64.hint", 1)}
_FENCE: _Intrinsic = {"x86_64": (), "aarch64": ("llvm.aarch64.dmb", 11)}


def pool_functions(program: Program, symbols: Symbols, is_kernel_by_kernel: bool) -> dict[str, Any]:
    """Kernel by kernel, each launch is an entry of its own."""
    pool = _Pool(program)
    entries = []
    for name, entry in program.entries.items():
        launches = list(zip(entry.launches, entry.routines, strict=True))
        size = 1 if is_kernel_by_kernel else _CALLS_IN_FUNCTION
        parts = []
        for start in range(0, len(launches), size):
            parts.append(f"{name}_part{start // size}")
            with pool.define(parts[-1], "thread", "threads") as (memory, thread, threads):

                def barrier(arguments: tuple[Expr, ...] = (memory, thread, threads)) -> None:
                    call("tvmnet_barrier", *arguments)

                if start and not is_kernel_by_kernel:
                    barrier()
                part = launches[start : start + size]
                call_launches(program, symbols, part, memory, (thread, threads), barrier)
        entries += [[part] for part in parts] if is_kernel_by_kernel else [parts]
    pool.define_dispatch(entries)
    pool.define_barrier()
    pool.define_run()
    pool.define_serve()
    return pool.functions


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

    def define_dispatch(self, entries: list[list[str]]) -> None:
        """Among many entries, it first chooses a function that chooses among a few."""
        groups = range(0, len(entries), _CALLS_IN_FUNCTION)
        for first in groups:
            with self.define(f"entries_from{first}", "entry", "thread", "threads") as arguments:
                memory, entry, *team = arguments
                for number, parts in enumerate(entries[first : first + _CALLS_IN_FUNCTION], first):
                    for _ in when(equal(entry, number)):
                        for part in parts:
                            call(part, memory, *team)
        with (
            self.define("tvmnet_work", "entry", "thread", "threads") as (memory, entry, *team),
            self._denormals_flushed(),
        ):
            group, _ = divide(entry, _CALLS_IN_FUNCTION)
            for number, first in enumerate(groups):
                for _ in when(equal(group, number)):
                    call(f"entries_from{first}", memory, entry, *team)

    def define_barrier(self) -> None:
        """In round r a thread waits for the one 2^r places on, so log n rounds hear from all."""
        with self.define("tvmnet_barrier", "thread", "threads") as (memory, thread, threads):
            distance = Variable(Vec.index(1), "distance")
            for _ in while_loop(distance.current.expr < threads):
                other = let(thread + distance.current.expr)
                progress = self._advance(memory, thread)
                self._await(memory, choose(other < threads, other, other - threads), progress)
                distance.add(distance.current)

    def define_run(self) -> None:
        with self.define("tvmnet_run", "entry", "threads") as (memory, entry, threads):
            self._word(memory, 0, _ENTRY).store(Vec.index(entry))
            self._word(memory, 0, _THREADS).store(Vec.index(threads))
            for thread in between(0, threads, "thread"):
                self._word(memory, thread, _PROGRESS).store(0)
            for worker in between(1, threads, "worker"):
                call("sem_post", self._semaphore(memory, worker))
            for _ in when(entry >= 0):
                call("tvmnet_work", memory, entry, 0, threads)
                progress = self._advance(memory, 0)
                for worker in between(1, threads, "worker"):
                    self._await(memory, worker, progress)

    def define_serve(self) -> None:
        with self.define("tvmnet_serve", "thread") as (memory, thread):
            entry = Variable(Vec.index(0), "entry")
            semaphore = self._semaphore(memory, thread)
            for _ in while_loop(entry.current.expr >= 0):
                tries, failed = Variable(Vec.index(0), "tries"), Variable(Vec.index(1), "failed")
                for _ in while_loop(tirx.NE(failed.current.expr, expression(0))):
                    for is_early in branch(
                        tries.current.expr < _YIELDS_BEFORE_SLEEPING + _SPINS_BEFORE_YIELDING
                    ):
                        if is_early:
                            self._back_off(tries)
                        attempt = "sem_trywait" if is_early else "sem_wait"
                        failed.set(Vec.index(tirx.call_extern("int32", attempt, semaphore)))
                entry.set(self._word(memory, 0, _ENTRY).load())
                for _ in when(entry.current.expr >= 0):
                    threads = self._word(memory, 0, _THREADS).load().expr
                    call("tvmnet_work", memory, entry.current.expr, thread, threads)
                    self._advance(memory, thread)

    def _advance(self, memory: Expr, thread: Index) -> Index:
        """Publish all that this thread has written, and give its new count of progress."""
        self._intrinsic(*_FENCE[self.architecture])
        word = self._word(memory, thread, _PROGRESS)
        progress = (word.load() + 1).shared()
        word.store(progress)
        return progress.expr

    def _await(self, memory: Expr, thread: Index, progress: Index) -> None:
        word = self._word(memory, thread, _PROGRESS).shared()
        seen, tries = Variable(word.load(), "seen"), Variable(Vec.index(0), "tries")
        for _ in while_loop(seen.current.expr < progress):
            self._back_off(tries)
            seen.set(word.load())
        self._intrinsic(*_FENCE[self.architecture])

    def _back_off(self, tries: Variable) -> None:
        """LLVM assumes that either call changes memory, so a waiting loop reads its word again."""
        for is_early in branch(tries.current.expr < _SPINS_BEFORE_YIELDING):
            if is_early:
                self._intrinsic(*_RELAX[self.architecture])
            else:
                call("sched_yield")
        tries.set((tries.current + 1).at_most(2**30))

    @contextmanager
    def _denormals_flushed(self) -> Iterator[None]:
        """Decaying moments become denormal, and many cores then run a hundred times slower."""
        if self.architecture == "aarch64":
            flush = tirx.IntImm("int64", 1 << 24)  # operands and results alike
            control = let(tirx.call_llvm_intrin("int64", "llvm.aarch64.get.fpcr"), "control")
            self._intrinsic("llvm.aarch64.set.fpcr", tirx.bitwise_or(control, flush))
            yield
            self._intrinsic("llvm.aarch64.set.fpcr", control)
            return
        flush_to_zero, denormals_are_zero, exceptions_masked = 0x8000, 0x40, 0x1F80
        modes = Pointer.allocate(2, "int32", "modes")
        self._intrinsic("llvm.x86.sse.stmxcsr", modes.address())
        (modes + 1).store(flush_to_zero | denormals_are_zero | exceptions_masked)
        self._intrinsic("llvm.x86.sse.ldmxcsr", (modes + 1).address())
        yield
        self._intrinsic("llvm.x86.sse.ldmxcsr", modes.address())

    def _word(self, memory: Expr, thread: Index, word: int) -> Pointer:
        first = Pointer.to(thread_block(self.program, memory, 0), "int32")
        return first + thread * (self.program.thread_bytes // 4) + word

    def _semaphore(self, memory: Expr, thread: Index) -> Expr:
        return byte_offset(thread_block(self.program, memory, thread), SEMAPHORE_OFFSET)

    @staticmethod
    def _intrinsic(name: str | None = None, *arguments: Expr) -> None:
        if name:
            emit(tirx.Evaluate(tirx.call_llvm_intrin("void", name, *map(expression, arguments))))
