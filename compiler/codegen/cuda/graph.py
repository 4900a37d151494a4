"""An entry as a graph of launches, ordered only where they touch the same memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from compiler.codegen.calls import Symbols
from compiler.kernels.gpu.block import GRAPH_SIZES, GridRoutine, GridSubroutine
from compiler.plan.launches import Launch
from compiler.plan.program import WORD_BYTES, Entry, Program
from compiler.sizes import lengths_in
from runtime.executors.base import LOSS, input_name, lengths_name
from runtime.executors.cuda import CONTROLS


class Access(NamedTuple):
    start: int
    end: int
    is_write: bool


class Node(NamedTuple):
    described: dict[str, Any]
    accesses: Sequence[Access]


def describe_graph(program: Program, name: str, symbols: Symbols) -> list[dict[str, Any]]:
    """Nodes in an order that could run. Each says which earlier ones it must come "after"."""
    entry, (feeds, results, changes) = program.entries[name], program.entry_tensors[name]
    used = {buffer.stored_as for launch in entry.launches for buffer in launch.buffers}
    controls = Access(0, len(program.header) * WORD_BYTES, True)
    # Training seldom looks at its outputs, so those are fetched only on demand.
    fetched = [tensor for tensor in results if tensor == LOSS or not changes]
    sent = (*map(input_name, feeds), *map(lengths_name, program.lengths))
    nodes = [
        *(_transfer(program, "upload", tensor) for tensor in sent if tensor in used),
        Node({"upload": CONTROLS}, [controls]),
        *_kernels(program, entry, symbols),
        *(_transfer(program, "download", tensor) for tensor in fetched),
    ]
    waits = predecessors([node.accesses for node in nodes])
    return [node.described | {"after": after} for node, after in zip(nodes, waits, strict=True)]


def _transfer(program: Program, direction: str, name: str) -> Node:
    """It is "counted" if calls that share the graph move different numbers of words."""
    start, type = program.offsets[name], program.stored[name].type
    lengths = {length.name for size in type.shape for length in lengths_in(size)}
    counted = {"counted": True} if lengths.difference(GRAPH_SIZES) else {}
    access = Access(start, start + type.bytes, direction == "upload")
    return Node({direction: name, **counted}, [access])


def _kernels(program: Program, entry: Entry, symbols: Symbols) -> Iterator[Node]:
    """Kernels take scratch memory from a ring, so that neighbours seldom share any."""
    ring, first, free = program.offsets["threads"], 0, 0
    for launch, routine in zip(entry.launches, entry.routines, strict=True):
        assert isinstance(routine, GridRoutine)
        if not routine.inherits_scratch:
            size = routine.subroutines[-1].scratch
            first = free if free + size <= program.thread_bytes else 0
            free = first + size
        for subroutine in routine.subroutines:
            yield _kernel(program, launch, subroutine, symbols.names[subroutine], ring + first)


def _kernel(
    program: Program, launch: Launch, subroutine: GridSubroutine, symbol: str, scratch: int
) -> Node:
    written = {launch.slots[value] for value in launch.kernel.writes}
    arguments: list[int | str] = []  # an offset in device memory, or the name of a size
    accesses = []
    for kind, key in subroutine.arguments:
        if kind == "tensor":
            start = program.address(launch, int(key))
            arguments.append(start)
            accesses.append(Access(start, start + launch.buffers[int(key)].bytes, key in written))
        elif kind == "scratch":
            arguments.append(scratch + int(key))
            accesses.append(Access(scratch, scratch + subroutine.scratch, True))
        elif key in GRAPH_SIZES:
            arguments.append(key)
        else:
            start = program.offsets[f"length/{key}"]
            arguments.append(start)
            accesses.append(Access(start, start + WORD_BYTES, False))
    grid = {"blocks": subroutine.blocks, "threads": subroutine.threads}
    return Node({"kernel": symbol, **grid, "arguments": arguments}, accesses)


def predecessors(nodes: Sequence[Sequence[Access]]) -> list[list[int]]:
    """For each node, the earlier ones that it conflicts with, less those that others imply."""
    rows = [(number, *access) for number, accesses in enumerate(nodes) for access in accesses]
    owners, starts, ends, writes = np.array(rows, np.int64).reshape(-1, 4).T
    finished: list[int] = []  # by the end of each node, as a set of bits
    waits = []
    for number, accesses in enumerate(nodes):
        conflicts = np.zeros(len(nodes), bool)
        for start, end, is_write in accesses:
            conflicts[owners[(starts < end) & (ends > start) & ((writes > 0) | is_write)]] = True
        pending = int.from_bytes(np.packbits(conflicts[:number], bitorder="little"), "little")
        after, implied = [], 1 << number
        while pending:
            after.append(pending.bit_length() - 1)
            implied |= finished[after[-1]]
            pending &= ~implied
        finished.append(implied)
        waits.append(after[::-1])
    return waits
