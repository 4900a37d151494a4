"""The functions that call the kernels in order, on one thread."""

from __future__ import annotations

from typing import Any

from compiler.codegen.calls import Symbols, Task, byte_offset, call_stage, in_scopes, rounds_of
from compiler.codegen.stages import stages_of
from compiler.plan.device import DeviceProgram
from compiler.plan.program import Entry
from compiler.tir.builder import Expr, Function, loop


def functions_of(program: DeviceProgram) -> tuple[dict[str, Any], dict[str, Any]]:
    """The kernels, and the entries. Those take the arena, the flash and each borrowed input."""
    symbols = Symbols(program)
    entries = {name: _entry(program, symbols, one) for name, one in program.entries.items()}
    return symbols.functions, entries


def _entry(program: DeviceProgram, symbols: Symbols, entry: Entry) -> Any:
    with Function() as function:
        names = ("arena", "flash", *program.borrowed)
        bases = {name: function.address(name, "uint8") for name in names}

        def base(name: str | None) -> Expr:
            return bases[name if name in program.borrowed else program.home(name)]

        stages = stages_of(program, entry, is_kernel_by_kernel=True)
        for stage, scoped in in_scopes(stages, bases["arena"]):
            buffer = stage.calls[0].launch.scratch
            assert buffer
            scratch = byte_offset(bases["arena"], program.offsets["arena"] + buffer.offset)
            for round in loop(rounds_of(stage, bases["arena"], 1), "round"):
                call_stage(symbols, stage, base, Task(scratch, scratch, round=round), scoped)
    return function.finish()
