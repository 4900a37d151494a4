"""Runs each entry on TVM's Relax virtual machine, which calls the kernels one by one."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi

from runtime.executors.base import Entry
from runtime.executors.host import require_tvm
from runtime.executors.static import StaticExecutor

_CPU, _NAIVE_ALLOCATOR = 1, 1
_NO_KERNEL = 2**31 - 1


class VirtualMachineExecutor(StaticExecutor):
    """Memory and threads are the static executor's, and so the results are too."""

    def __init__(self, directory: Path, meta: Mapping[str, Any], threads: int | None) -> None:
        require_tvm(directory, meta)
        # TVM's runtime alone loads ten times faster than `import tvm`, which brings the compiler.
        runtime = distribution("apache-tvm").locate_file("tvm/lib/libtvm_runtime.so")
        ctypes.CDLL(str(runtime), ctypes.RTLD_GLOBAL)
        super().__init__(directory, meta, threads)
        library = tvm_ffi.load_module(str((directory / self.program["library"]).resolve()))
        self._machine = library["vm_load_executable"]()
        self._machine["vm_initialization"](_CPU, 0, _NAIVE_ALLOCATOR)
        self._runs = {name: self._machine[f"run/{name}"] for name in self.program["entries"]}
        self._tensor = tvm_ffi.from_dlpack(np.frombuffer(self.pool.memory, np.uint8))

    def _call(self, entry: Entry, number: int, threads: int) -> None:
        # This starts the workers if they are not running, as after a fork.
        self.pool.run(_NO_KERNEL, threads)
        self._runs[entry](self._tensor, threads)
