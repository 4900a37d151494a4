"""Fits a program into a memory budget, with the least recomputation."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cache

from compiler.optimise.kernel import Schedules
from compiler.optimise.recompute import recompute
from compiler.plan.chain import cheapest_runs
from compiler.plan.program import Program
from compiler.units import show_bytes
from runtime.errors import UserError

# The chain only estimates memory, so neighbouring candidates may come out in either order.
_NEIGHBOURS = 4
_PARTS = {
    "params": "parameters",
    "optimizer": "optimizer state and averages",
    "inputs": "inputs, targets and outputs",
    "arena": "activations and gradients",
    "scratch": "kernel scratch",
}


def fit_budget(
    budget: int, fused: Schedules, as_written: Schedules, plan: Callable[[Schedules], Program]
) -> Schedules:
    """The spec's own checkpoints stand if they fit. Candidates are judged by their real plans."""
    written = plan(as_written)
    if written.memory["total"] <= budget:
        return as_written
    training = [name for name in ("step", "backward") if name in fused]
    candidates = cheapest_runs(fused[training[0]], written.target)

    def schedules(number: int, entries: Sequence[str]) -> Schedules:
        return {name: recompute(fused[name], candidates[number]) for name in entries}

    @cache
    def memory(number: int) -> dict[str, int]:
        return written.with_entries(plan(schedules(number, training[:1])).entries).memory

    def total(number: int) -> int:
        return memory(number)["total"]

    def cheapest_within(limit: int) -> int | None:
        numbers = range(len(candidates))
        edge = bisect_right(numbers, limit, key=total)
        nearby = sorted({0, *numbers[max(edge - 1, 0) : edge + _NEIGHBOURS]}, reverse=True)
        return next((number for number in nearby if total(number) <= limit), None)

    chosen = cheapest_within(budget)
    if chosen is None:
        chosen = 0
        while (leaner := cheapest_within(total(chosen) - 1)) is not None:
            chosen = leaner
    if total(chosen) <= budget:
        return as_written | schedules(chosen, training)
    least = min(written.memory, memory(chosen), key=lambda parts: parts["total"])
    remedies = (
        "lower `batch` (`accumulate` makes up for it), or train fewer parameters with `update`"
    )
    raise _refusal("a training step", budget, least, _PARTS, remedies)


def require_prediction_within(budget: int, program: Program) -> None:
    """A model that only predicts keeps nothing for later, so recomputing would save nothing."""
    if program.memory["total"] > budget:
        titles = _PARTS | {"inputs": "inputs and outputs", "arena": "activations"}
        del titles["optimizer"]
        batch = program.network.batch
        remedy = f"lower `batch` from {batch}" if batch > 1 else "make the model smaller"
        raise _refusal("a prediction", budget, program.memory, titles, f"or {remedy}")


def _refusal(
    work: str, budget: int, least: dict[str, int], titles: dict[str, str], remedies: str
) -> UserError:
    total = least["total"]
    parts = "".join(f"\n  {show_bytes(least[part]):>12}  {title}" for part, title in titles.items())
    return UserError(
        f"{work} cannot fit in {show_bytes(budget)}: the least that it fits in is "
        f"{show_bytes(total)} ({total} bytes), filled by{parts}\n"
        f"help: give `--memory {-(-total // 1024)}KiB` or more, {remedies}"
    )
