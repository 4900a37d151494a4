"""Checks one random spec: with guard zones, on several threads, against PyTorch."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from io import StringIO
from random import Random
from typing import Any

import numpy as np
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
        if seed % 2:
            take_every_head_as_wide(patch)
        patch.setattr(native.Native, "build", recording_build)
        if is_quick:
            build_less(patch)
        artifact = stack.enter_context(_built(text, network, target=target, executor=executor))
        # A budget pays for the scratch memory of only so many threads.
        threads = min(threads, programs[0].target.threads) if network.memory else threads
        model = stack.enter_context(loaded(artifact, threads))
        covered = constructs(network, text)
        covered |= {"batch in pieces"} if programs[0].room else set()
        if executor == "debug":
            _watch_for_split_work(model._engine.executor, programs[0], covered)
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


def _watch_for_split_work(executor: Any, program: Program, covered: set[str]) -> None:
    """Rehearse kernels a thread at a time, until two have each written a part of one result."""
    pool, run, rehearsable = executor.pool, executor.pool.run, {}
    for name, entry in program.entries.items():
        described = executor.program["entries"][name]
        for number, (launch, routine) in enumerate(
            zip(described["launches"], entry.routines, strict=True), described["number"]
        ):
            # It must not wait at a barrier, nor write over anything that it reads.
            if len(routine.subroutines) == 1 and all(one["is_new"] for one in launch["writes"]):
                rehearsable[number] = launch["writes"][0]

    def rehearsing_run(number: int, threads: int) -> None:
        if SPLIT not in covered and number in rehearsable:
            result, writers = executor._contents(rehearsable[number]), 0
            poisoned, written = result.copy(), np.zeros(len(result), int)
            for thread in range(threads):
                pool._library.tvmnet_work(pool._base, number, thread, threads)
                written += result != poisoned
                writers += (result != poisoned).any()
                result[:] = poisoned
            if writers > 1 and written.max() == 1:
                covered.add(SPLIT)
        run(number, threads)

    pool.run = rehearsing_run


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
