"""A self-contained folder of C99: the CPU's kernels, one lane wide and on one thread."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tvm

from compiler.backends.base import Backend, Code
from compiler.codegen.c.folder import write_folder
from compiler.codegen.calls import Symbols, call_launches
from compiler.codegen.interface import Interface
from compiler.kernels import cpu
from compiler.kernels.frame import Routine
from compiler.optimise.graph import Value
from compiler.optimise.kernel import Kernel
from compiler.plan.describe import describe_narrow_tensors
from compiler.plan.program import Program
from compiler.tir.builder import Function
from runtime.errors import UserError


class PlainC(Backend):
    def generate(self, kernel: Kernel, slots: Mapping[Value, int]) -> Routine:
        return cpu.generate(kernel, slots, self.target)

    def show(self, program: Program, stage: str) -> str:
        if stage != "tir":
            raise UserError(f"target c has no stage '{stage}': build it, and read c/kernels.c")
        kernels, entries = _functions(_trimmed(program))
        return str(tvm.IRModule(kernels | entries).script())

    def build(self, program: Program, description: Mapping[str, Any]) -> Code:
        program = _trimmed(program)
        interface = Interface(program, description)
        files = write_folder(interface, *_functions(program))
        return Code(
            files, {"state": list(interface.state), "tensors": describe_narrow_tensors(program)}
        )


def _trimmed(program: Program) -> Program:
    """Static memory costs even if it is never touched, so gradients stay only to accumulate."""
    if "step" not in program.entries:
        return program
    stored, entries = program.stored, program.entries
    return replace(
        program,
        stored={name: stored[name] for name in stored if not name.startswith("gradient/")},
        entries={name: entries[name] for name in entries if name not in ("backward", "apply")},
    )


def _functions(program: Program) -> tuple[dict[str, Any], dict[str, Any]]:
    """The kernels, and the entries that call them."""
    symbols, entries = Symbols(program), {}
    for name, entry in program.entries.items():
        with Function() as function:
            launches = zip(entry.launches, entry.routines, strict=True)
            memory = function.address("memory", "uint8")
            call_launches(program, symbols, launches, memory, (0, 1), barrier=lambda: None)
        entries[name] = function.finish()
    return symbols.functions, entries
