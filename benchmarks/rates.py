"""Contenders that each get through the same work in a turn, batched as suits them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.command import MIB, Report, print_table
from benchmarks.contest import Conditions, started
from benchmarks.job import SETTINGS_FILE, Job, Task, write_batches
from runtime.errors import UserError


class Entrant(NamedTuple):
    contender: str
    batches: Sequence[tuple[Any, Any]]  # of one turn
    settings: Mapping[str, Any] = {}  # for a peer's runner
    artifact: Path = Path()
    build_seconds: float | None = None


class Work(NamedTuple):
    title: str
    amount: int  # in one turn
    unit: str
    task: Task = "step"


def compare_rates(work: Work, entrants: Mapping[str, Entrant], conditions: Conditions) -> Report:
    """The speed-ups are those of the first entrant."""
    with ExitStack() as stack:
        workers, starts = {}, {}
        for title, entrant in entrants.items():
            folder = Path(stack.enter_context(TemporaryDirectory()))
            write_batches(folder, entrant.batches)
            (folder / SETTINGS_FILE).write_text(json.dumps(entrant.settings))
            job = Job("", {}, work.task, conditions.threads, folder, entrant.artifact)
            began = monotonic()
            workers[title] = stack.enter_context(started(entrant.contender, job, conditions))
            starts[title] = workers[title].first["done"] - began
        _warm_up, *rounds = (
            {title: one.time(0, len(entrants[title].batches)) for title, one in workers.items()}
            for _ in range(1 + conditions.rounds)
        )
    results = {
        title: {
            "rate": work.amount / median(turns[title]["total_seconds"] for turns in rounds),
            "peak_resident": rounds[-1][title]["peak_resident"],
            "start_seconds": starts[title],
            "build_seconds": entrant.build_seconds,
            "first_result": workers[title].first["result"],
        }
        for title, entrant in entrants.items()
    }
    first, *_ = results.values()
    print_table(
        [
            {
                work.title: title,
                f"{work.unit} a second": f"{own['rate']:,.{0 if own['rate'] >= 100 else 2}f}",
                "speed-up": "" if own is first else f"{first['rate'] / own['rate']:.2f}x",
                "peak MiB": f"{own['peak_resident'] / MIB:,.0f}",
                "to first call, s": f"{own['start_seconds']:.2f}",
                "build s": f"{own['build_seconds']:.1f}" if own["build_seconds"] else "",
            }
            for title, own in results.items()
        ]
    )
    return {"unit": work.unit, **results}


def like_lengths(lengths: NDArray[Any], batch: int, steps: int) -> NDArray[Any]:
    """[steps, batch] samples: batches that need little padding, from short to long."""
    if (whole := len(lengths) // batch) == 0:
        raise UserError(f"the data has fewer samples than a batch of {batch}")
    by_length = np.argsort(lengths, kind="stable")[: whole * batch].reshape(whole, batch)
    return by_length[(2 * np.arange(steps) + 1) * whole // (2 * steps)]
