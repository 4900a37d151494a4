"""One contender's process. It reads a job, then times one round for each request."""

from __future__ import annotations

import os
import pickle
import sys
from contextlib import suppress
from importlib import import_module
from itertools import cycle
from pathlib import Path
from time import monotonic, perf_counter
from typing import Any

import numpy as np

from benchmarks.job import Call, Job


def _kernel_bytes(field: str) -> int:
    # Not getrusage: its peak is inherited from the parent process.
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def _round(calls: cycle[Call], seconds: float, least_calls: int) -> dict[str, float]:
    durations: list[float] = []
    deadline = perf_counter() + seconds
    while len(durations) < least_calls or perf_counter() < deadline:
        call, began = next(calls), perf_counter()
        call()
        durations.append(perf_counter() - began)
    return {
        "seconds": sorted(durations)[len(durations) // 2],
        "total_seconds": sum(durations),
        "resident": _kernel_bytes("VmRSS"),
        "peak_resident": _kernel_bytes("VmHWM"),
    }


def main() -> None:
    # Whatever a library prints goes to standard error, away from the replies.
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)

    job: Job = pickle.load(requests)
    runner: Any = import_module(f"benchmarks.runners.{job.runner}")
    calls = cycle(runner.calls(job, **job.options))
    began = monotonic()
    result = next(calls)()
    done = monotonic()
    result = next(iter(result.values())) if isinstance(result, dict) else result
    first = {"done": done, "seconds": done - began, "result": float(np.abs(result).mean())}
    pickle.dump(first, replies)
    with suppress(EOFError):
        while True:
            pickle.dump(_round(calls, *pickle.load(requests)), replies)


if __name__ == "__main__":
    main()
