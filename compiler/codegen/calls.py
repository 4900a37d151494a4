"""Names each distinct subroutine, and calls them in order at the planned addresses."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tvm import ir, tirx
from tvm_ffi import structural_equal, structural_hash

from compiler.codegen.hazards import Footprint
from compiler.kernels.frame import Argument, Routine, Subroutine
from compiler.plan.launches import Launch
from compiler.plan.program import THREAD_HEADER_BYTES, Program
from compiler.tir.builder import Expr, Index, call, divide, equal, when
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


def thread_block(program: Program, memory: Expr, thread: Index) -> Expr:
    """A thread's header, which its scratch memory follows."""
    wide = thread if isinstance(thread, int) else tirx.Cast("int64", thread)
    return byte_offset(byte_offset(memory, program.offsets["threads"]), wide * program.thread_bytes)


def call_launches(
    program: Program,
    symbols: Symbols,
    launches: Iterable[tuple[Launch, Routine]],
    memory: Expr,
    team: tuple[Index, Index],
    barrier: Callable[[], None],
) -> None:
    """`team` is this thread's number and the number of threads."""
    thread, threads = team
    header = Pointer.to(memory, "int32")
    scratch = byte_offset(thread_block(program, memory, thread), THREAD_HEADER_BYTES)
    fixed: Mapping[Argument, Index] = {
        Argument("threads"): threads,
        Argument("scratch_stride"): program.thread_bytes,
        **{
            Argument("length", name): (header + program.header.index(f"length/{name}")).load().expr
            for name in program.lengths
        },
    }

    def resolve(launch: Launch, argument: Argument, number: Index) -> Expr:
        if argument.kind == "thread":
            return number
        if argument.kind == "tensor":
            return byte_offset(memory, program.address(launch, int(argument.key)))
        return byte_offset(scratch, argument.key) if argument.kind == "scratch" else fixed[argument]

    unfinished: list[Footprint] = []  # since the last barrier
    for launch, routine in launches:
        for place, subroutine in enumerate(routine.subroutines):
            own = Footprint.of(program, launch, routine, place)
            if any(map(own.must_follow, unfinished)):
                barrier()
                unfinished = []
            # The kernels of a wave may each have work for one thread, so another leads each.
            number = thread
            if unfinished and launch.kernel.wave is not None and len(routine.subroutines) == 1:
                number = divide(thread + len(unfinished), threads)[1]
            unfinished.append(own)
            for _ in when(equal(thread, 0) if subroutine.is_solo else True):
                call(
                    symbols.names[subroutine],
                    *(resolve(launch, argument, number) for argument in subroutine.arguments),
                )
