"""A self-contained folder of C99: the CPU's kernels, one lane wide and on one thread."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tvm

from compiler.backends.base import Backend, Code
from compiler.codegen.c.entries import functions_of
from compiler.codegen.c.folder import write_folder
from compiler.codegen.interface import Interface
from compiler.kernels import cpu
from compiler.kernels.frame import Routine
from compiler.optimise.graph import Value
from compiler.optimise.kernel import Kernel
from compiler.plan.describe import describe_device
from compiler.plan.device import DeviceProgram
from compiler.plan.program import Program
from runtime.errors import UserError


class PlainC(Backend):
    runs_loops = True
    program_type = DeviceProgram

    def generate(self, kernel: Kernel, slots: Mapping[Value, int]) -> Routine:
        return cpu.generate(kernel, slots, self.target)

    def show(self, program: Program, stage: str) -> str:
        assert isinstance(program, DeviceProgram)
        if stage != "tir":
            raise UserError(f"target c has no stage '{stage}': build it, and read c/kernels.c")
        kernels, entries = functions_of(program)
        return str(tvm.IRModule(kernels | entries).script())

    def build(self, program: Program, description: Mapping[str, Any]) -> Code:
        assert isinstance(program, DeviceProgram)
        interface = Interface(program, description)
        files = write_folder(program, interface, *functions_of(program))
        return Code(files, describe_device(program, list(interface.state)))
