"""Runs an entry on many batches in one foreign call. Python takes longer than a tiny step does.

    tvmnet_repeat(memory, entry, threads, table, inward, outward, calls)

The table is int64 [inward + outward, EDGES + calls + 1], with a row for each tensor that is copied
in before each call, and then for each that is copied out after it. The header is one of them, so
the loop knows nothing of lengths or counters. `runtime/executors/repeat.py` makes the table.
"""

from __future__ import annotations

from typing import Any

from tvm import tirx

from compiler.codegen.calls import byte_offset
from compiler.tir.builder import Expr, Function, between, branch, call, loop
from compiler.tir.memory import Pointer
from runtime.executors.repeat import ARE_PIXELS, EDGES, OFFSET


def repeat_functions() -> dict[str, Any]:
    with Function() as function:
        memory = function.address("memory", "uint8")
        entry, threads = map(function.integer, ("entry", "threads"))
        table = Pointer.to(function.address("table", "int64"), "int64")
        inward, outward, calls = map(function.integer, ("inward", "outward", "calls"))
        for turn in loop(calls, "turn"):
            for number in loop(inward, "tensor"):
                row = table + number * (EDGES + calls + 1)
                tensor, part, size = _places(memory, row, turn)
                for are_pixels in branch(((row + ARE_PIXELS).load() > 0).expr):
                    if are_pixels:
                        call("tvmnet_pixels", tensor, part, tirx.Cast("int32", size))
                    else:
                        call("memcpy", tensor, part, size)
            call("tvmnet_run", memory, entry, threads)
            for number in between(inward, inward + outward, "tensor"):
                tensor, part, size = _places(memory, table + number * (EDGES + calls + 1), turn)
                call("memcpy", part, tensor, size)
    return {"tvmnet_repeat": function.finish()}


def _places(memory: Expr, row: Pointer, turn: Expr) -> tuple[Expr, Expr, Expr]:
    """The tensor's address, that of this turn's part of the caller's array, and its bytes."""
    start, stop = ((row + EDGES + turn + side).load() for side in range(2))
    tensor = byte_offset(memory, (row + OFFSET).load().expr)
    return tensor, byte_offset(memory, start.expr), (stop - start).expr
