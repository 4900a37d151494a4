"""TIR to a shared library, through LLVM and the linker that ships with Zig."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.resources import files
from typing import Any

import tvm
from tvm import tirx

from compiler.tir.atomic import LLVM_INSTRUCTIONS
from compiler.tir.bfloat import LLVM_CASTS
from runtime.executors.host import usable_cores

_FUNCTIONS_IN_OBJECT = 12
_MOST_OBJECTS = 128  # each is an open file


def tir_module(functions: Mapping[str, Any], llvm: Any, are_kernels: bool) -> Any:
    """No two pointers that a kernel is given overlap."""
    shared = {"target": llvm, "tirx.noalias": are_kernels}
    if not are_kernels or "+avx512bf16" in llvm.mattr:
        first, function = next(iter(functions.items()))
        text = LLVM_CASTS if are_kernels else LLVM_INSTRUCTIONS
        importing = tirx.AttrStmt(0, "pragma_import_llvm", text, function.body)
        functions = {**functions, first: function.with_body(importing)}
    return tvm.IRModule(
        {
            name: function.with_attr(shared | {"global_symbol": name})
            for name, function in functions.items()
        }
    )


def llvm_module(module: Any, llvm: Any) -> Any:
    """Kernels are generated in their final form, and need only one of TVM's lowering passes."""
    return tvm.get_global_func("target.build.llvm")(tirx.transform.LowerIntrin()(module), llvm)


def tir_modules(kernels: Mapping[str, Any], pool: Mapping[str, Any], llvm: Any) -> list[Any]:
    """Pieces that compile side by side. Nothing can be inlined from one into another."""
    modules = []
    kernels_in_each = max(_FUNCTIONS_IN_OBJECT, len(kernels) // _MOST_OBJECTS)
    for functions, size in ((kernels, kernels_in_each), (pool, 1 + len(pool) // 16)):
        items = list(functions.items())
        for start in range(0, len(items), size):
            modules.append(
                tir_module(dict(items[start : start + size]), llvm, functions is kernels)
            )
    return modules


def build_library(modules: Sequence[Any], llvm: Any, extra: Sequence[str] = ()) -> bytes:
    """`extra` are the paths of more objects to link.

    The objects stay in memory, since LLVM aborts the process when a disk is full.
    """
    with ExitStack() as stack, ThreadPoolExecutor(usable_cores()) as workers:
        descriptors = [os.memfd_create("object") for _ in modules]
        for descriptor in descriptors:
            stack.callback(os.close, descriptor)
        objects = [f"/dev/fd/{descriptor}" for descriptor in descriptors]

        def compile_object(module: Any, path: str) -> None:
            llvm_module(module, llvm).write_to_file(path, "o")

        list(workers.map(compile_object, modules, objects))
        # Calls between our own functions bind now. The C library's are left to the loader.
        options = ["-shared", "-Bsymbolic", "--strip-debug", "-z", "noexecstack", "-z", "now"]
        command = [str(files("ziglang") / "zig"), "ld.lld", *options, *objects, *extra, "-o", "-"]
        return subprocess.check_output(command, pass_fds=descriptors)
