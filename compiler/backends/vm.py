"""A Relax VM executable: bytecode that calls the native kernels, in one library with them."""

from __future__ import annotations

from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tvm import relax

from compiler.backends.base import Code
from compiler.backends.native import Native
from compiler.codegen import llvm
from compiler.codegen.interface import Interface
from compiler.codegen.vm.functions import relax_module
from compiler.plan.describe import describe_program
from compiler.plan.program import Program
from compiler.targets.llvm import llvm_target


class VirtualMachine(Native):
    has_caches = False
    is_kernel_by_kernel = True
    runs_pieces = False
    keeps_fronts = False
    runs_loops = False

    def build(self, program: Program, description: Mapping[str, Any]) -> Code:
        target = llvm_target(self.target)
        executable = relax.build(
            relax_module(Interface(program, description)), target.with_host(target)
        )

        def link(_: str, objects: list[str]) -> bytes:
            return llvm.build_library(self.modules(program), target, objects)

        with TemporaryDirectory() as directory:
            library = executable.mod.export_library(Path(directory, "vm.so"), fcompile=link)
        # The loader knows a library by its path, so a rebuilt one must have another.
        name = f"vm-{sha256(library).hexdigest()[:16]}.so"
        return Code({name: library}, describe_program(program, name, is_kernel_by_kernel=False))
