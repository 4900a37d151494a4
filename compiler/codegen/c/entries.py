"""The functions that call the kernels in order, on one thread."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from compiler.codegen.calls import Symbols, byte_offset
from compiler.kernels.frame import Argument
from compiler.plan.device import DeviceProgram
from compiler.plan.launches import Launch
from compiler.plan.program import Entry
from compiler.tir.builder import Expr, Function, Index, call
from compiler.tir.memory import Pointer

_ALONE = {"thread": 0, "threads": 1, "scratch_stride": 0}


def functions_of(program: DeviceProgram) -> tuple[dict[str, Any], dict[str, Any]]:
    """The kernels, and the entries. Those take the arena, the flash and each borrowed input."""
    symbols = Symbols(program)
    entries = {name: _entry(program, symbols, one) for name, one in program.entries.items()}
    return symbols.functions, entries


def _entry(program: DeviceProgram, symbols: Symbols, entry: Entry) -> Any:
    with Function() as function:
        names = ("arena", "flash", *program.borrowed)
        bases = {name: function.address(name, "uint8") for name in names}
        header = Pointer.to(bases["arena"], "int32")
        lengths = {
            name: (header + program.header.index(f"length/{name}")).load().expr
            for name in program.lengths
        }
        for launch, routine in zip(entry.launches, entry.routines, strict=True):
            for subroutine in routine.subroutines:
                arguments = (
                    lengths[str(one.key)]
                    if one.kind == "length"
                    else _resolve(program, bases, launch, one)
                    for one in subroutine.arguments
                )
                call(symbols.names[subroutine], *arguments)
    return function.finish()


def _resolve(
    program: DeviceProgram, bases: Mapping[str, Expr], launch: Launch, argument: Argument
) -> Index:
    if argument.kind in _ALONE:
        return _ALONE[argument.kind]
    if argument.kind == "scratch":
        assert launch.scratch
        start = program.offsets["arena"] + launch.scratch.offset
        return byte_offset(bases["arena"], start + int(argument.key))
    name = launch.buffers[int(argument.key)].stored_as
    base = bases[name if name in program.borrowed else program.home(name)]
    return byte_offset(base, program.address(launch, int(argument.key)))
