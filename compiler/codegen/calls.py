"""Names each distinct subroutine, and calls them in order at the planned addresses."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

from tvm import ir, tirx
from tvm_ffi import structural_equal, structural_hash

from compiler.codegen.stages import Call, Stage
from compiler.kernels.frame import Argument, Subroutine
from compiler.optimise.scopes import Loop, Scope
from compiler.plan.program import Program
from compiler.sizes import Size, evaluate
from compiler.tir.builder import Expr, Index, call, divide, equal, let, loop, maximum, minimum, when
from compiler.tir.memory import Pointer


class Symbols:
    """Subroutines of different kernels are often the same function, which is then compiled once."""

    def __init__(self, program: Program) -> None:
        self.functions: dict[str, Any] = {}
        self.names: dict[Subroutine, str] = {}
        by_hash: dict[int, str] = {}
        routines = (routine for entry in program.entries.values() for routine in entry.routines)
        for routine in dict.fromkeys(routines):
            for subroutine in routine.subroutines:
                digest = structural_hash(subroutine.function)
                twin = by_hash.get(digest)
                if not (twin and structural_equal(self.functions[twin], subroutine.function)):
                    twin = by_hash[digest] = f"{routine.name}_{len(self.functions)}"
                    self.functions[twin] = subroutine.function
                self.names[subroutine] = twin


def byte_offset(memory: Expr, offset: Index) -> Expr:
    offset = tirx.IntImm("int64", offset) if isinstance(offset, int) else offset
    return ir.Call(ir.Op.get("tirx.handle_add_byte_offset"), [memory, offset], ret_ty=memory.ty)


# The memory that a named tensor lies in. For None, that of the header and the arena.
Bases: TypeAlias = Callable[[str | None], Expr]
Lengths: TypeAlias = Mapping[str, Index]


class Task(NamedTuple):
    """A part of one thread's share of a stage. By default it is the whole stage."""

    scratch: Expr  # of the thread that runs it
    owners_scratch: Expr
    thread_stride: Index = 0  # in bytes, from one thread's scratch to the next's
    thread: Index = 0  # its owner
    threads: Index = 1
    task: Index = 0
    tasks: Index = 1
    round: Index = 0


def rounds_of(stage: Stage, memory: Expr, threads: Index) -> Index:
    first = stage.calls[0]
    rounds = first.subroutine.rounds
    return rounds(_CallSizes(first.program, memory, threads)) if rounds else 1


def in_scopes(
    stages: Iterable[Stage], memory: Expr, scoped: Lengths | None = None, depth: int = 0
) -> Iterator[tuple[Stage, Lengths]]:
    """Yield each stage inside its loops and spans, with the lengths that those set."""
    scoped = scoped or {}
    for scopes, group in groupby(stages, lambda stage: stage.scopes[depth : depth + 1]):
        own = list(group)
        if not scopes:
            yield from ((stage, scoped) for stage in own)
            continue
        for added in _enter(scopes[0], _CallSizes(own[0].calls[0].program, memory, 1), scoped):
            yield from in_scopes(own, memory, {**scoped, **added}, depth + 1)


def _enter(scope: Scope, call: _CallSizes, scoped: Lengths) -> Iterator[Lengths]:
    def value(size: Size) -> Index:
        return evaluate(
            size, lambda one: scoped[one.name] if one.name in scoped else call.length(one.name)
        )

    if isinstance(scope, Loop):
        for turn in loop(value(scope.turns), scope.counter.name):
            yield {scope.counter.name: turn}
        return
    first = let(maximum(value(scope.start), 0), scope.first.name)
    count = let(minimum(value(scope.stop), scope.height) - first, scope.count.name)
    for _ in when(count > 0):
        yield {scope.first.name: first, scope.count.name: count}


def call_stage(symbols: Symbols, stage: Stage, bases: Bases, task: Task, scoped: Lengths) -> None:
    """`scoped` are the lengths that the loops around it set."""
    for place, one in enumerate(stage.calls):
        own = task
        # The kernels of a wave may each have work for one thread, so another leads each.
        if place and one.launch.kernel.wave is not None:
            own = task._replace(thread=divide(task.thread + place, task.threads)[1])
        for _ in when(equal(task.thread + task.task, 0) if one.subroutine.is_solo else True):
            arguments = (_resolve(one, it, bases, own, scoped) for it in one.subroutine.arguments)
            call(symbols.names[one.subroutine], *arguments)


def _resolve(one: Call, argument: Argument, bases: Bases, task: Task, scoped: Lengths) -> Expr:
    match argument:
        case "tensor", int(slot):
            base = bases(one.launch.buffers[slot].stored_as)
            return byte_offset(base, one.program.address(one.launch, slot))
        case "length", str(name) if name in scoped:
            return scoped[name]
        case "length", str(name):
            return _CallSizes(one.program, bases(None), task.threads).length(name)
        case "scratch", int(offset):
            return byte_offset(task.scratch, offset)
        case "partial", int(offset):
            routine = one.routine
            first = routine.scratch - routine.most_tasks * routine.task_bytes + offset
            return byte_offset(task.owners_scratch, first + task.task * routine.task_bytes)
        case "task_stride", _:
            return one.routine.task_bytes
    return getattr(task, argument.kind)


class _CallSizes(NamedTuple):
    program: Program
    memory: Expr
    threads: Index

    def length(self, name: str) -> Index:
        word = self.program.header.index(f"length/{name}")
        return (Pointer.to(self.memory, "int32") + word).load().expr

    def longest(self, size: Size) -> Index:
        return evaluate(size, lambda length: self.length(length.name))
