"""The kernel that carries a call's feeds and results between pinned host memory and the device."""

from __future__ import annotations

from typing import Any

from compiler.kernels.gpu.block import THREADS, as_grid, grid_variables
from compiler.tir.builder import Function, let, when
from compiler.tir.memory import Pointer


def copy_words() -> Any:
    """(to, from, count), with a thread for each word."""
    with Function() as function:
        block, thread = grid_variables()
        to, source = (
            Pointer.to(function.address(name, "int32"), "int32") for name in ("to", "source")
        )
        word = let(block * THREADS + thread, "word")
        for _ in when(word < function.integer("count")):
            (to + word).store((source + word).load())
    return as_grid(function.finish(), (block, 2**31 // THREADS), (thread, THREADS))
