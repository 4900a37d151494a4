"""A shared library that runs each entry in one call, or one kernel at a time for debugging."""

from __future__ import annotations

from collections.abc import Mapping
from hashlib import sha256
from typing import Any, ClassVar

from compiler.backends.base import Backend, Code
from compiler.codegen import llvm
from compiler.codegen.calls import Symbols
from compiler.codegen.pixels import pixel_functions
from compiler.codegen.repeat import repeat_functions
from compiler.codegen.threads import pool_functions
from compiler.kernels import cpu
from compiler.kernels.frame import Routine
from compiler.optimise.graph import Value
from compiler.optimise.kernel import Kernel
from compiler.plan.describe import describe_program
from compiler.plan.front import describe_fronts
from compiler.plan.program import Program
from compiler.targets.llvm import llvm_target


class Native(Backend):
    has_caches = True
    is_kernel_by_kernel: ClassVar[bool] = False
    runs_pieces: ClassVar[bool] = True
    keeps_fronts: ClassVar[bool] = True
    runs_loops: ClassVar[bool] = True

    def generate(self, kernel: Kernel, slots: Mapping[Value, int]) -> Routine:
        return cpu.generate(kernel, slots, self.target)

    def modules(self, program: Program) -> list[Any]:
        symbols = Symbols(program)
        pool = pool_functions(program, symbols, self.is_kernel_by_kernel)
        pool |= pixel_functions(self.target) | repeat_functions()
        return llvm.tir_modules(symbols.functions, pool, llvm_target(self.target))

    def show(self, program: Program, stage: str) -> str:
        modules, target = self.modules(program), llvm_target(self.target)
        if stage == "tir":
            return "\n".join(module.script() for module in modules)
        form = {"llvm": "ll", "asm": "asm"}[stage]
        return "\n".join(
            llvm.llvm_module(module, target).inspect_source(form) for module in modules
        )

    def build(self, program: Program, description: Mapping[str, Any]) -> Code:
        library = llvm.build_library(self.modules(program), llvm_target(self.target))
        # The loader knows a library by its path, so a rebuilt one must have another.
        name = f"step-{sha256(library).hexdigest()[:16]}.so"
        described = describe_program(program, name, self.is_kernel_by_kernel)
        describe_fronts(program, described)
        return Code({name: library}, described | {"repeats": not self.is_kernel_by_kernel})


class Debug(Native):
    is_kernel_by_kernel = True
    keeps_fronts = False
    runs_loops = False

    @property
    def guard(self) -> int:
        return 256
