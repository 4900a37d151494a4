"""Fits a program into a memory budget: by cutting the batch if it can, or else by recomputing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from compiler.optimise.kernel import Schedules
from compiler.optimise.recompute import recompute
from compiler.plan.cutting import Cutting
from compiler.plan.parts import in_parts
from compiler.plan.program import Program
from compiler.plan.search import PlanEntry, Recomputation
from compiler.plan.separable import binding_reason
from compiler.units import show_bytes
from runtime.errors import UserError

_SHARE_FOR_SCRATCH = 1 / 32  # of a budget, which costs little recomputation
_MANY_THREADS = 64
_PARTS = {
    "params": "parameters",
    "optimizer": "optimizer state, averages and summed gradients",
    "inputs": "inputs, targets and outputs",
    "arena": "activations and gradients",
    "scratch": "kernel scratch",
}


def fit_budget(
    budget: int, fused: Schedules, written: Program, plan: PlanEntry, may_cut: bool, may_loop: bool
) -> Program:
    """Leaves room for the scratch memory of many threads if it can, and of one if it must.

    A kernel whose scratch memory does not fit for all of a run's threads uses fewer.
    """
    affordable = min(int(budget * _SHARE_FOR_SCRATCH) // written.thread_bytes, _MANY_THREADS)
    wanted = max(written.target.threads, affordable if written.target.backend == "cpu" else 1)
    bound = binding_reason(written.network) if may_cut else "this target's code takes whole batches"
    best = _best(budget, fused, replace(written, threads=wanted), plan, bound)
    if best.memory["total"] > budget:  # then it is the leanest, and threads get what that leaves
        best = replace(best, threads=1)
    if best.memory["total"] > budget and may_loop:
        best = min(best, in_parts(budget, fused, best, plan), key=lambda one: one.memory["total"])
    if best.memory["total"] > budget:
        raise _refusal(budget, best, bound)
    return best


def _best(
    budget: int, fused: Schedules, written: Program, plan: PlanEntry, bound: str | None
) -> Program:
    """The quickest that fits, or else the leanest. The spec's own checkpoints stand if they fit."""

    def total(program: Program) -> int:
        return program.memory["total"]

    def replaying(runs: Sequence[range]) -> Program:
        names = (name for name in ("step", "backward") if name in fused)
        return written.with_entries(
            {name: plan(recompute(fused[name], runs), None) for name in names}
        )

    if total(written) <= budget:
        return written
    tried = [written]
    if not bound:
        cut, runs = Cutting(budget, fused, written, plan).program()
        # Where the summed gradients outweigh the activations, whole batches may recompute less.
        if total(cut) <= budget and not (runs and total(replaying(runs)) <= budget):
            return cut
        tried.append(cut)
    if written.network.training:
        name = "step" if "step" in fused else "backward"
        search = Recomputation(written, name, fused[name], plan)
        tried.append(replaying(search.chain.runs(search.cheapest_or_leanest(budget))))
    fitting = [program for program in tried if total(program) <= budget]
    return fitting[-1] if fitting else min(tried, key=total)


def _smaller_batch(least: Program, bound: str | None) -> str:
    """The advice to lower `batch`, with what to expect of it."""
    advice, training = f"lower `batch` from {least.network.batch}", least.network.training
    if least.room:  # its pieces are one sample already, but its kernels are cut for the whole batch
        sums_can_go = bool(training and training.accumulate == 1 and not training.clip_norm)
        sums = " and, at 1, the summed gradients" * sums_can_go
        return f"{advice} (that saves only scratch{sums})"
    # Where pieces were possible and lost, `accumulate` would cost the same summed gradients.
    return advice + " (`accumulate` makes up for it)" * bool(training and bound)


def _refusal(budget: int, least: Program, bound: str | None) -> UserError:
    network, titles = least.network, dict(_PARTS)
    remedies = [_smaller_batch(least, bound)] * (network.batch > 1)
    if network.training:
        remedies.append("train fewer parameters with `update` or `adapter`")
    else:
        titles |= {"inputs": "inputs and outputs", "arena": "activations"}
        del titles["optimizer"]
    memory, work = least.memory, "a training step" if network.training else "a prediction"
    total = memory["total"]
    parts = "".join(
        f"\n  {show_bytes(memory[part]):>12}  {title}" for part, title in titles.items()
    )
    note = f"note: the batch cannot be cut into pieces, since {bound}\n" * bool(
        bound and network.batch > 1
    )
    return UserError(
        f"{work} cannot fit in {show_bytes(budget)}: the least that it fits in is "
        f"{show_bytes(total)} ({total} bytes), filled by{parts}\n{note}"
        f"help: give `--memory {-(-total // 1024)}KiB` or more, or "
        f"{', or '.join(remedies or ['make the model smaller'])}"
    )
