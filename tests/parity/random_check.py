"""Checks one random spec: with guard zones, on several threads, against PyTorch."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from io import StringIO
from itertools import pairwise
from random import Random
from typing import Any

import pytest
import tvm

from compiler.backends import native
from compiler.elaborate import read_network
from compiler.layers.parameters import Group
from compiler.lower.module import Lowered
from compiler.network import Network
from compiler.pipeline import Pipeline
from compiler.plan.program import Program
from compiler.training.losses import Term
from runtime.errors import UserError
from tests.parity.generator.training import LEAST_MEMORY
from tests.parity.harness import assert_model_matches, built, loaded

SPLIT = "work seen split between threads"
# The compiler leaves a small kernel to one thread. These limits have it share all, or most.
_LEAST_SHARED_FLOPS = 0, 0, 0, 64
_FLOPS_IN_TASK = 1, 1000, 10**9


def check(
    text: str, seed: int, target: str = "native", executor: str = "debug", is_quick: bool = False
) -> set[str]:
    """Returns what it has covered. A quick build leaves out LLVM's optimiser and the stored IR."""
    pick = Random(seed).choice
    network, threads, programs = read_network(text), pick([2, 3]), []
    build = native.Native.build

    def recording_build(backend: Any, program: Program, description: Any) -> Any:
        programs.append(program)
        return build(backend, program, description)

    with ExitStack() as stack:
        stack.enter_context(redirect_stderr(StringIO()))  # for notes, and the executor's timings
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr("compiler.kernels.cpu.team._LEAST_SHARED_FLOPS", pick(_LEAST_SHARED_FLOPS))
        patch.setattr("compiler.kernels.cpu.team._FLOPS_IN_TASK", pick(_FLOPS_IN_TASK))
        if seed % 2:
            take_every_head_as_wide(patch)
        patch.setattr(native.Native, "build", recording_build)
        if is_quick:
            build_less(patch)
        artifact = stack.enter_context(_built(text, network, target=target, executor=executor))
        model = stack.enter_context(loaded(artifact, threads))
        covered = constructs(network, text)
        covered |= {"batch in pieces"} if programs[0].room else set()
        if executor == "debug":
            _watch_for_split_work(model._engine.executor, covered)
        assert_model_matches(model, network, seed)
    return covered


def take_every_head_as_wide(patch: pytest.MonkeyPatch) -> None:
    """However few its classes and rows, so that its scores are pooled, in several parts."""
    for limit in ("_LEAST_SCORES", "_LEAST_ROWS", "_ROWS_FOR_TRAINED_INPUT"):
        patch.setattr(f"compiler.lower.head.{limit}", 0)
    patch.setattr("compiler.lower.head._CLASSES_FOR_INPUT", 1e-6)


def build_less(patch: pytest.MonkeyPatch) -> None:
    optimising, entries = native.llvm_target, Lowered.entries.func

    def unoptimised(target: Any) -> Any:
        return tvm.target.Target({**optimising(target).export(), "opt-level": 0})

    def called_entries(lowered: Lowered) -> dict[str, Any]:
        """Beside `step`, only MPI and a batch in pieces call `apply`."""
        every = entries(lowered)
        is_called = "step" not in every or lowered.network.memory
        return {name: every[name] for name in every if name != "apply" or is_called}

    patch.setattr(native, "llvm_target", unoptimised)
    patch.setattr(Lowered, "entries", property(called_entries))
    patch.setattr(Lowered, "forward_module", tvm.IRModule())
    patch.setattr(Pipeline, "training_module", tvm.IRModule())


@contextmanager
def _built(text: str, network: Network, **options: Any) -> Iterator[Any]:
    if network.memory == LEAST_MEMORY:
        with pytest.raises(UserError, match="cannot fit") as refusal, built(text, **options):
            pass
        options["memory"] = int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1])
    with built(text, **options) as artifact:
        yield artifact


def _watch_for_split_work(executor: Any, covered: set[str]) -> None:
    """Run kernels a task at a time, until two threads have each written a part of one result."""
    pool, run = executor.pool, executor.pool.run
    writes = {
        number: launch["writes"][0]
        for entry in executor.program["entries"].values()
        for number, launch in enumerate(entry["launches"], entry["number"])
    }

    def watched_run(number: int, threads: int) -> None:
        if SPLIT in covered:
            return run(number, threads)
        result, seen = executor._contents(writes[number]), []
        with pool.observed(lambda _, owner: seen.append((owner, result.copy()))):
            run(number, threads)
        changes = [(owner, old != new) for (owner, old), (_, new) in pairwise(seen)]
        writers = {owner for owner, changed in changes if changed.any()}
        if len(writers) > 1 and sum(changed.astype(int) for _, changed in changes).max() == 1:
            covered.add(SPLIT)
        return None

    pool.run = watched_run


def constructs(network: Network, text: str) -> set[str]:
    training, terms = network.training, network.objective.terms
    losses = [node.layer for node in terms if isinstance(node.layer, Term)]
    uses = [one for node in network.nodes for one in node.parameters.values()]
    features = {
        "formula": any(node.role == "operand" for node in network.nodes),
        "shared parameter": len(uses) > len(network.parameters),
        "reuse": "reuse(" in text,
        "tied weight": 'weight="' in text,
        "block with several sources": "<- left, right" in text,
        "several inputs": len(network.inputs) > 1,
        "several outputs": len(network.outputs) > 1,
        "several losses": len(terms) > 1,
        "declared target": "target " in text,
        "no target": not network.targets,
        "class weights": any(getattr(term.loss, "weight", None) for term in losses),
        "pos_weight": any(getattr(term.loss, "pos_weight", None) for term in losses),
        "soft targets": ("cross_entropy", "float32") in {(t.name, t.target_type) for t in losses},
        "varying length": network.least_lengths,
        "samples of different lengths": network.per_sample_lengths,
        "checkpoint": network.checkpoints,
        "memory budget": network.memory,
        "groups": any(one.group != Group() for one in uses),
        "some channels": any(one.split for one in uses),
        **{f"frozen = {storage}": True for storage in network.storage.values()},
        "frozen parameters": training.update != ("*",),
        "adapter": training.adapter,
        "accumulate": training.accumulate > 1,
        "clip_norm": training.clip_norm,
        "ema": training.ema,
    }
    named = *(node.layer for node in network.all_nodes), training.optimizer, training.schedule
    return {*filter(features.get, features), *(thing.name for thing in named if thing)}
