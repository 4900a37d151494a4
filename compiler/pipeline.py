"""The whole way from a layer graph to an artifact's code, in order. Each stage runs on demand."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import tvm

from compiler.backends import backend_for
from compiler.backends.capacity import within_capacity
from compiler.kernels.tiling import laid_out
from compiler.lower.head import wide_heads
from compiler.lower.module import Lowered
from compiler.network import Network
from compiler.optimise.as_relax import scheduled_module
from compiler.optimise.fuse import fuse
from compiler.optimise.graph import read_function
from compiler.optimise.join_gradients import join_gradients
from compiler.optimise.join_products import join_products
from compiler.optimise.kernel import Kernel, Schedules
from compiler.optimise.printing import show_kernels
from compiler.optimise.recompute import recompute, runs_of, spare_slices
from compiler.optimise.round_operands import round_operands
from compiler.optimise.shrink_saved import shrink_saved
from compiler.optimise.sort_rows import sort_rows
from compiler.optimise.starts import with_starts
from compiler.optimise.waves import in_waves
from compiler.plan.budget import fit_budget
from compiler.plan.describe import describe_optimizer_state, describe_step
from compiler.plan.front import with_fronts
from compiler.plan.generation import describe_generation
from compiler.plan.program import Entry, Program, Routines
from compiler.plan.room import Room
from compiler.targets import Target


@dataclass(frozen=True)
class Compiled:
    files: dict[str, bytes]
    program: dict[str, Any]
    optimizer_state: dict[str, tuple[int, ...]]
    memory: dict[str, int]
    report: dict[str, Any]
    generation: dict[str, Any] | None


class Pipeline:
    def __init__(self, network: Network, target: Target, executor: str = "static") -> None:
        self.network, self.target = network, target
        self.backend = backend_for(target, executor)
        self.routines = Routines(self.backend.generate)

    @cached_property
    def lowered(self) -> Lowered:
        """Relax: the forward pass, its adjoint, and the optimizer."""
        heads = wide_heads(self.network, self.target)
        return Lowered(
            self.network,
            partial(laid_out, self.target),
            heads,
            self.backend.has_caches,
            is_for_device=self.target.backend == "c",
        )

    @cached_property
    def fused(self) -> Schedules:
        lowering, entries = self.lowered.lowering, self.lowered.entries
        graphs = {name: read_function(lowering, entries[name]) for name in entries}
        for rewrite in (shrink_saved, sort_rows, join_products, join_gradients):
            graphs = {name: rewrite(graph, self.target) for name, graph in graphs.items()}
        fused = {name: fuse(graph) for name, graph in graphs.items()}
        for name in fused.keys() - {"decode"}:  # whose lone rows are not rounded
            fused[name] = round_operands(fused[name], self.target)
        if "decode" in fused:
            fused["decode"] = in_waves(fused["decode"])
        return with_starts(fused, self.network.samples, self.network.per_sample_lengths)

    @cached_property
    def _fitted(self) -> Program:
        """With the recomputation that checkpoints ask for, or with what the memory budget needs."""
        network, schedules = self.network, dict(self.fused)
        for name in schedules.keys() & {"step", "backward"}:
            kernels = self.fused[name]
            runs = runs_of(kernels, self.lowered.checkpoints) + spare_slices(kernels, network)
            schedules[name] = recompute(kernels, runs)
        entries = {name: self._plan(kernels, None) for name, kernels in schedules.items()}
        stored = self.lowered.lowering.stored
        written = self.backend.program_type.of(network, self.target, stored, entries, 0)
        if not network.memory:
            return written
        abilities = self.backend.runs_pieces, self.backend.runs_loops
        return fit_budget(network.memory, self.fused, written, self._plan, *abilities)

    @cached_property
    def scheduled(self) -> Schedules:
        return {name: entry.kernels for name, entry in self._fitted.entries.items()}

    @property
    def training_module(self) -> Any:
        """What a training step runs, with the update if that is a call of its own."""
        apart = [name for name in self.scheduled if name.startswith(("backward", "apply"))]
        names = ["step"] if "step" in self.scheduled else apart
        attributes: dict[str, object] = {"precision": "bf16" if self.target.bfloat16 else "f32"}
        if self.network.memory:
            attributes["memory_budget"] = self.network.memory
        return scheduled_module({name: self.scheduled[name] for name in names}, attributes)

    @cached_property
    def program(self) -> Program:
        """Generated kernels, and an address for everything."""
        fitted, guard = self._fitted, self.backend.guard
        if self.backend.keeps_fronts:
            return with_fronts(fitted, self.fused, self._plan)
        if not guard:
            return fitted
        entries = {
            name: self._plan(one.kernels, one.room, guard) for name, one in fitted.entries.items()
        }
        return replace(fitted, entries=entries, guard=guard)

    def _plan(self, kernels: Sequence[Kernel], room: Room | None, guard: int = 0) -> Entry:
        with within_capacity(self.network, self.target):
            return Entry.of(kernels, self.routines, self.target, guard, room)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Nearly all that the stages make lives to the end, so collecting would only take time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collection()
def compile_network(
    network: Network, description: Mapping[str, Any], target: Target, executor: str
) -> Compiled:
    """`description` is the part of meta.json that the spec alone decides."""
    pipeline = Pipeline(network, target, executor)
    program = pipeline.program
    files, described = pipeline.backend.build(program, description)
    modules = {"forward": pipeline.lowered.forward_module}
    if network.training:
        modules["training"] = pipeline.training_module
    for title, module in modules.items():
        files[f"ir/{title}.txt"] = module.script().encode()
        files[f"ir/{title}.json"] = tvm.ir.save_json(module).encode()
    return Compiled(
        files,
        described,
        describe_optimizer_state(program),
        program.memory,
        describe_step(program),
        describe_generation(program, pipeline.lowered.decoding),
    )


def emit(network: Network, target: Target, stage: str) -> str:
    pipeline = Pipeline(network, target)
    match stage:
        case "relax":
            return str(pipeline.lowered.forward_module.script())
        case "grad":
            return str(pipeline.training_module.script())
        case "fused":
            return show_kernels(pipeline.scheduled)
    return pipeline.backend.show(pipeline.program, stage)
