"""A whole artifact's plan: every entry's calls, and where each tensor lies in one block of memory.

    header | inputs, outputs, parameters, optimizer state | arena | caches | gradients | threads

Memory that a run never touches, such as the gradients when the optimizer is fused, costs nothing.
Outputs that only `predict` writes lie just after the arena, and training gives their pages back.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from compiler.kernels.frame import Routine
from compiler.lower.function import Stored
from compiler.network import Network
from compiler.optimise.bands import Bands
from compiler.optimise.graph import Value
from compiler.optimise.kernel import Kernel
from compiler.plan.arena import pack
from compiler.plan.launches import Buffer, Launch, arena_buffers, assign_buffers
from compiler.plan.room import Room
from compiler.plan.tensors import EntryTensors, with_unread
from compiler.targets import Target
from compiler.tir.builder import round_up
from runtime.executors.base import COUNT, POSITION, Controls, is_for_decoding

WORD_BYTES = 4
THREAD_HEADER_BYTES = 256  # where threads signal one another, ahead of all scratch memory


class Routines:
    """Generates each distinct kernel once."""

    def __init__(self, generate: Callable[[Kernel, Mapping[Value, int]], Routine]) -> None:
        self._generate = generate
        self._known: dict[Hashable, Routine] = {}

    def __getitem__(self, launch: Launch) -> Routine:
        kernel = launch.kernel
        if not (kernel.ops and kernel.writes):  # an entry's boundary
            return Routine("", ())
        # A budget's search meets the same ops many times, and signatures are slow to compare.
        identity = kernel.ops, kernel.writes, *launch.slots.values()
        if identity not in self._known:
            signature = kernel.signature(launch.slots)
            if signature not in self._known:
                self._known[signature] = self._generate(kernel, launch.slots)
            self._known[identity] = self._known[signature]
        return self._known[identity]


class Parts(NamedTuple):
    """How an entry's launches take their tensors a part at a time."""

    kernels: list[Kernel]  # over whole tensors, which the launches stand for
    bands: list[Bands]
    tile_widths: list[int]


@dataclass(frozen=True)
class Entry:
    launches: list[Launch]
    routines: list[Routine]
    arena: int  # bytes
    room: Room | None = None  # unless it is for whole batches
    boundary: Launch | None = None  # of half an entry: where the frozen front's results lie
    parts: Parts | None = None  # unless every launch takes whole tensors

    @staticmethod
    def of(
        kernels: Sequence[Kernel],
        routines: Routines,
        target: Target,
        guard: int = 0,
        room: Room | None = None,
    ) -> Entry:
        launches = assign_buffers(kernels, target, room)
        code = [routines[launch] for launch in launches]
        if target.backend == "c":  # its one thread's scratch can lie wherever there is room
            launches = [
                replace(launch, scratch=Buffer(routine.scratch, time, time))
                for time, (launch, routine) in enumerate(zip(launches, code, strict=True))
            ]
        return Entry(launches, code, pack(arena_buffers(launches), alignment(target), guard), room)

    @property
    def kernels(self) -> list[Kernel]:
        return self.parts.kernels if self.parts else [launch.kernel for launch in self.launches]

    @property
    def scratch(self) -> int:
        return max((routine.scratch for routine in self.routines), default=0)


def _thread_bytes(entries: Iterable[Entry]) -> int:
    scratch = max(entry.scratch for entry in entries)
    return THREAD_HEADER_BYTES + round_up(scratch, THREAD_HEADER_BYTES)


def alignment(target: Target) -> int:
    return 64 if target.lanes > 1 else 8


@dataclass(frozen=True)
class Program:
    network: Network
    target: Target
    stored: Mapping[str, Stored]
    entries: Mapping[str, Entry] = field(default_factory=dict)
    guard: int = 0  # bytes after each tensor that the debug executor watches
    room: Room | None = None  # of the feeds and results, unless it is for whole batches
    threads: int | None = None  # whose scratch memory is counted, unless it is the target's
    crowded_fronts: tuple[str, ...] = ()  # entries whose frozen front only the budget left uncut

    @classmethod
    def of(
        cls,
        network: Network,
        target: Target,
        traced: Mapping[str, Stored],
        entries: Mapping[str, Entry],
        guard: int,
    ) -> Program:
        stored = with_unread(network, traced, has_gradients="backward" in entries)
        return cls(network, target, stored, entries, guard)

    @cached_property
    def entry_tensors(self) -> dict[str, EntryTensors]:
        return {
            name: EntryTensors.of(self.network, entry.kernels)
            for name, entry in self.entries.items()
        }

    @cached_property
    def only_predicted(self) -> list[str]:
        """The outputs that training does without."""
        if "evaluate" not in self.entries:
            return []
        predicted, evaluated = (
            self.entry_tensors[name].results for name in ("predict", "evaluate")
        )
        return [name for name in predicted if name not in evaluated]

    @cached_property
    def header(self) -> list[str]:
        """The words that the runtime writes before each call."""
        controls = [f"control/{name}" for name in Controls._fields]
        return controls + [f"length/{name}" for name in self.lengths]

    @property
    def lengths(self) -> list[str]:
        return [
            "batch",
            *self.network.least_lengths,
            *[POSITION, COUNT] * ("decode" in self.entries),
        ]

    @cached_property
    def offsets(self) -> dict[str, int]:
        """Of every named tensor, of "arena", and of "threads", which comes last."""
        offsets = {name: word * WORD_BYTES for word, name in enumerate(self.header)}
        sizes = {name: tensor.type.bytes + self.guard for name, tensor in self.stored.items()}
        sizes["arena"] = max(entry.arena for entry in self.entries.values())
        end = len(offsets) * WORD_BYTES
        for name in sorted(
            sizes,
            key=lambda name: (
                name.startswith("gradient/"),
                is_for_decoding(name),
                name in self.only_predicted,
            ),
        ):
            if name not in offsets:
                offsets[name] = round_up(end, alignment(self.target))
                end = offsets[name] + sizes[name]
        return offsets | {"threads": round_up(end, THREAD_HEADER_BYTES)}

    def with_entries(self, entries: Mapping[str, Entry]) -> Program:
        return replace(self, entries={**self.entries, **entries})

    def without(self, entry: str) -> Program:
        return replace(
            self, entries={name: one for name, one in self.entries.items() if name != entry}
        )

    def narrowed(self, room: Room) -> Program:
        """With feeds and results for a piece of a batch."""
        stored = {
            name: replace(one, type=room.narrowed(one.type)) if one.type.is_batched else one
            for name, one in self.stored.items()
        }
        return replace(self, stored=stored, room=room)

    def address(self, launch: Launch, slot: int) -> int:
        buffer = launch.buffers[slot]
        return self.offsets[buffer.stored_as or "arena"] + buffer.offset

    @cached_property
    def thread_bytes(self) -> int:
        return _thread_bytes(self.entries.values())

    @property
    def scratch_room(self) -> int | None:
        """What a budget leaves for the scratch memory of however many threads there are."""
        if not self.network.memory:
            return None
        spare = self.network.memory - self.memory["total"]
        counted = self.memory["scratch"] - self.overread - THREAD_HEADER_BYTES
        # Generating is outside the budget, and its kernels may need more.
        return max(counted + spare, self.thread_bytes - THREAD_HEADER_BYTES, THREAD_HEADER_BYTES)

    @property
    def overread(self) -> int:
        """Bytes that must be readable after the last thread's."""
        return max(
            routine.overread for entry in self.entries.values() for routine in entry.routines
        )

    @cached_property
    def memory(self) -> dict[str, int]:
        """The bytes that training holds, or predicting if the network cannot train."""
        keeps_gradients = "backward" in self.entries and "step" not in self.entries
        entries = {name: entry for name, entry in self.entries.items() if name != "decode"}
        is_unused = {"backward": not keeps_gradients, "predict": bool(self.only_predicted)}
        in_use = [
            entry for name, entry in entries.items() if not is_unused.get(name.split(".")[-1])
        ]
        parts = dict.fromkeys(("params", "optimizer", "inputs"), 0)
        for name, tensor in self.stored.items():
            is_idle = name.startswith("gradient/") and not keeps_gradients
            if not (is_idle or name in self.only_predicted or is_for_decoding(name)):
                parts[self.part_of(name)] += round_up(tensor.type.bytes, alignment(self.target))
        parts["arena"] = max(entry.arena for entry in in_use)
        threads = self.threads or self.target.threads
        parts["scratch"] = threads * _thread_bytes(entries.values()) + self.overread
        return parts | {"total": sum(parts.values())}

    def part_of(self, name: str) -> str:
        """The part of `memory` that a named tensor counts toward."""
        network = self.network
        if name in network.held or name in network.given or self.stored[name].is_constant:
            return "params"
        return "optimizer" if name.startswith(("optimizer/", "average/", "gradient/")) else "inputs"
