"""The plan for a microcontroller, where all memory is static and costs even if it is never touched.

RAM     header | arena, with each kernel's scratch | results, copied feeds and what training changes
flash   frozen parameters, folded norms and constant tables
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias, get_args

from compiler.kernels.frame import Routine
from compiler.plan.launches import Launch, live_bytes
from compiler.plan.program import WORD_BYTES, Entry, Program, alignment
from compiler.tir.builder import round_up
from runtime.executors.base import input_name

# "unread" is flash too, but only `get` and `save` use it, so a linker can often leave it out.
Home: TypeAlias = Literal["arena", "flash", "unread", "caller"]

_CONTROLS_BYTES = 32  # the struct in model.h


@dataclass(frozen=True)
class DeviceProgram(Program):
    @cached_property
    def only_predicted(self) -> list[str]:
        return []

    @cached_property
    def borrowed(self) -> list[str]:
        """The inputs that kernels read where the caller has them. A tile may read past its rows."""
        network = self.network
        overread = {
            operand.root.stored_as
            for launch, routine in self._calls()
            if routine.overreads_operands and launch.kernel.anchor
            for operand in launch.kernel.anchor.operands
        }
        unscaled = (one.name for one in network.inputs if one.name not in network.scaled_inputs)
        return [name for name in map(input_name, unscaled) if name not in overread]

    def home(self, name: str | None) -> Home:
        """Of a named tensor, or of a value that has no name."""
        return self._homes.get(name or "arena", "arena")

    @cached_property
    def _homes(self) -> dict[str, Home]:
        parameters = self.network.held
        read = {buffer.stored_as for launch, _ in self._calls() for buffer in launch.buffers}
        homes: dict[str, Home] = dict.fromkeys(self.borrowed, "caller")
        for name, tensor in self.stored.items():
            if tensor.is_constant or (name in parameters and not parameters[name].is_updated):
                homes[name] = "flash" if name in read else "unread"
        return homes

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The bytes that the arena and each named tensor take in their homes."""
        sizes = {"arena": max(entry.arena for entry in self.entries.values())}
        for name, tensor in self.stored.items():
            if name not in self.header:
                size = round_up(tensor.type.bytes, alignment(self.target))
                sizes[name] = size * (self.home(name) != "caller")
        return sizes

    @cached_property
    def offsets(self) -> dict[str, int]:
        """Each within its home."""
        offsets = {name: word * WORD_BYTES for word, name in enumerate(self.header)}
        ends: dict[Home, int] = dict.fromkeys(get_args(Home), 0)
        ends["arena"] = round_up(len(offsets) * WORD_BYTES, alignment(self.target))
        for name, size in self.sizes.items():
            offsets[name] = ends[self.home(name)]
            ends[self.home(name)] += size
        return offsets

    @cached_property
    def extents(self) -> dict[Home, int]:
        """The bytes of each home, with what kernels may load beyond its last tensor."""
        extents: dict[Home, int] = dict.fromkeys(get_args(Home), 0)
        for name, size in self.sizes.items():
            extents[self.home(name)] = self.offsets[name] + size
        for launch, routine in self._calls():
            for buffer in filter(None, (*launch.buffers, launch.scratch)):
                home, start = self.home(buffer.stored_as), self.offsets[buffer.stored_as or "arena"]
                end = start + buffer.offset + buffer.bytes + routine.overread
                extents[home] = max(extents[home], round_up(end, WORD_BYTES))
        return extents

    @cached_property
    def memory(self) -> dict[str, int]:
        """The folder's static RAM, with pointers of 32 bits. Its few variables count as scratch."""
        network, parts = self.network, dict.fromkeys(("params", "optimizer", "inputs"), 0)
        for name, size in self.sizes.items():
            if name != "arena" and self.home(name) == "arena":
                parts[self.part_of(name)] += size
        fullest = max(self.entries.values(), key=lambda entry: entry.arena)
        parts["arena"] = max(fullest.arena - fullest.scratch, _most_live_values(fullest))
        variables = WORD_BYTES * (1 + len(network.per_sample_lengths))
        total = self.extents["arena"] + variables + _CONTROLS_BYTES * bool(network.training)
        return parts | {"scratch": total - sum(parts.values()), "total": total}

    def _calls(self) -> Iterator[tuple[Launch, Routine]]:
        for entry in self.entries.values():
            yield from zip(entry.launches, entry.routines, strict=True)


def _most_live_values(entry: Entry) -> int:
    buffers = {one for launch in entry.launches for one in launch.buffers if not one.stored_as}
    return max(live_bytes(list(buffers), len(entry.launches)), default=0)
