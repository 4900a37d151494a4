"""Runs each kernel as early as it can, so that independent ones are adjacent and share a barrier.

More values are then alive at once, which only an entry as small as decoding can afford.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from compiler.optimise.graph import Value
from compiler.optimise.kernel import Kernel


def in_waves(kernels: Sequence[Kernel]) -> list[Kernel]:
    waves: dict[Kernel, int] = {}
    # The first wave in which each tensor may be read, and written.
    readable: defaultdict[Value | str, int] = defaultdict(int)
    writable: defaultdict[Value | str, int] = defaultdict(int)
    for kernel in kernels:
        reads, writes = (
            [value.stored_as or value for value in values]
            for values in (kernel.read_roots, kernel.writes)
        )
        wave = max([0, *map(readable.__getitem__, reads), *map(writable.__getitem__, writes)])
        for tensor in (*reads, *writes):
            writable[tensor] = max(writable[tensor], wave + 1)
        readable |= dict.fromkeys(writes, wave + 1)
        waves[kernel] = wave
    return [replace(one, wave=waves[one]) for one in sorted(kernels, key=waves.__getitem__)]
