"""Cubins, and for each entry a graph of their launches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tvm

from compiler.backends.base import Backend, Code
from compiler.codegen.calls import Symbols
from compiler.codegen.cuda.graph import describe_graph
from compiler.codegen.cuda.nvcc import compile_source
from compiler.codegen.cuda.sequels import with_sequels
from compiler.codegen.cuda.source import device_module, device_source
from compiler.kernels import gpu
from compiler.kernels.frame import Routine
from compiler.kernels.gpu.block import GRAPH_SIZES, THREADS
from compiler.kernels.gpu.transfer import MOST_COUNTING_BLOCKS, copy_counted_words, copy_words
from compiler.optimise.graph import Value
from compiler.optimise.kernel import Kernel
from compiler.plan.describe import describe_tensors
from compiler.plan.program import Program
from runtime.executors.host import usable_cores

_FUNCTIONS_IN_MODULE = 32  # modules compile side by side, but each pays for CUDA's headers
_COPY, _COUNTED_COPY = "copy_words", "copy_counted_words"


class Cuda(Backend):
    @property
    def device(self) -> Any:
        return tvm.target.Target({"kind": "cuda", "arch": self.target.cpu})

    def source(self, functions: Mapping[str, Any]) -> str:
        return device_source(functions, self.device)

    def compile(self, source: str) -> bytes:
        return compile_source(source, self.target.cpu, "cubin")

    def generate(self, kernel: Kernel, slots: Mapping[Value, int]) -> Routine:
        return gpu.generate(kernel, slots, self.target)

    def show(self, program: Program, stage: str) -> str:
        """CUDA C++ takes the place of LLVM's IR, and PTX that of assembly."""
        functions = _functions(program, Symbols(with_sequels(program)))
        if stage == "tir":
            return str(device_module(functions, self.device).script())
        source = self.source(functions)
        return compile_source(source, self.target.cpu, "ptx").decode() if stage == "asm" else source

    def build(self, program: Program, description: Mapping[str, Any]) -> Code:
        shared = describe_tensors(program)
        program = with_sequels(program)
        symbols = Symbols(program)
        modules = dict(_modules(_functions(program, symbols)))
        with ThreadPoolExecutor(usable_cores()) as workers:
            sources = map(self.source, modules.values())
            files = dict(zip(modules, workers.map(self.compile, sources), strict=True))
        described = {
            **shared,
            "bytes": program.offsets["threads"] + program.thread_bytes,
            "modules": {name: list(functions) for name, functions in modules.items()},
            "copy": {"kernel": _COPY, "threads": THREADS},
            "counted_copy": {"kernel": _COUNTED_COPY, "blocks": MOST_COUNTING_BLOCKS},
            "graph_sizes": list(GRAPH_SIZES),
            "graphs": {name: describe_graph(program, name, symbols) for name in program.entries},
        }
        return Code(files, described)


def _functions(program: Program, symbols: Symbols) -> dict[str, Any]:
    counted = {_COUNTED_COPY: copy_counted_words()} if program.network.least_lengths else {}
    return {_COPY: copy_words(), **counted, **symbols.functions}


def _modules(functions: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    items = list(functions.items())
    count = -(-len(items) // _FUNCTIONS_IN_MODULE)
    for number in range(count):
        yield f"kernels-{number}.cubin", dict(items[number::count])
