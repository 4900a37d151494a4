"""The kernels that carry a call's feeds and results between pinned host memory and the device."""

from __future__ import annotations

from typing import Any

from compiler.kernels.gpu.block import THREADS, as_grid, grid_variables
from compiler.tir.builder import Function, ceil_divide, let, loop, when
from compiler.tir.memory import Pointer

# Each warp reads the count across the bus, so they are just enough to keep the bus full.
MOST_COUNTING_BLOCKS = 256


def copy_words() -> Any:
    """(to, from, count), with a thread for each word."""
    with Function() as function:
        block, thread = grid_variables()
        to, source = _pointers(function, "to", "source")
        word = let(block * THREADS + thread, "word")
        for _ in when(word < function.integer("count")):
            (to + word).store((source + word).load())
    return as_grid(function.finish(), (block, 2**31 // THREADS), (thread, THREADS))


def copy_counted_words() -> Any:
    """(to, from, the address of the count), with a thread for each word up to the most blocks."""
    stride = MOST_COUNTING_BLOCKS * THREADS
    with Function() as function:
        block, thread = grid_variables()
        to, source, count = _pointers(function, "to", "source", "count")
        first = let(block * THREADS + thread, "first")
        for turn in loop(ceil_divide(count.load().expr - first, stride), "turn"):
            word = let(first + turn * stride, "word")
            (to + word).store((source + word).load())
    return as_grid(function.finish(), (block, MOST_COUNTING_BLOCKS), (thread, THREADS))


def _pointers(function: Function, *names: str) -> list[Pointer]:
    return [Pointer.to(function.address(name, "int32"), "int32") for name in names]
