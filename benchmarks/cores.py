"""Foretells a training step's time on more cores than this machine has.

Each thread's share of each stage runs alone. A stage takes as long as its slowest share, and a
barrier more. This leaves out memory bandwidth, and what stealing evens out.
"""

from __future__ import annotations

from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import ceil, log2
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, thread_time
from timeit import repeat
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

import compiler
import runtime
from benchmarks import command
from benchmarks.comparison import add_specs, entries
from benchmarks.contest import Conditions, Entry
from benchmarks.job import RUN_LENGTH
from benchmarks.workload import Batch, draw_batch, training_of

_BARRIERS = 200


class Forecast(NamedTuple):
    seconds: float
    by_launch: Counter[int]  # the seconds of the stages that each launch begins


class _Stopwatch:
    """An observer of the pool. Its own time is left out."""

    def __init__(self) -> None:
        self.stages: list[tuple[int, defaultdict[int, float]]] = []
        self._owner, self._began = -1, 0.0

    def __call__(self, launch: int, owner: int) -> None:
        ended = thread_time()
        if self._owner < 0:
            self.stages.append((launch, defaultdict(float)))
        else:
            self.stages[-1][1][self._owner] += ended - self._began
        self._owner, self._began = owner, thread_time()


@contextmanager
def _stepping(artifact: Path, batch: Batch, threads: int) -> Iterator[tuple[Callable, object]]:
    with runtime.load(artifact, threads) as model:
        model._engine.set_run_length(RUN_LENGTH)
        yield partial(model.step, *batch), model._engine.executor.pool


def forecast(artifact: Path, batch: Batch, threads: int, rounds: int, barrier: float) -> Forecast:
    """`barrier` is one's cost on two threads. Each doubling is taken to cost as much again."""
    with _stepping(artifact, batch, threads) as (step, pool):
        watches = [_Stopwatch() for _ in range(1 + rounds)]  # the first touches the memory
        for watch in watches:
            with pool.observed(watch):
                step()
        with patch.object(pool, "run", lambda *_: None):
            in_python = min(repeat(step, number=1, repeat=rounds))
    by_launch: Counter[int] = Counter()
    for repeats in zip(*(watch.stages for watch in watches[1:]), strict=True):
        launch, shares = repeats[0]
        slowest = max(min(own[owner] for _, own in repeats) for owner in shares)
        by_launch[launch] += slowest + barrier * ceil(log2(threads))
    return Forecast(in_python + by_launch.total(), by_launch)


def barrier_seconds() -> float:
    """What a second thread adds to each stage of a chain that leaves it nothing to do."""
    layers = f"repeat {_BARRIERS} {{ dense(8192); dense(1) }}"
    with TemporaryDirectory() as folder:
        artifact = compiler.build(f"model m {{ input x: f32[1]; {layers} }}", Path(folder, "m"))
        with runtime.load(artifact, 2) as model:
            pool, watch = model._engine.executor.pool, _Stopwatch()
            number = model.meta["program"]["entries"]["predict"]["number"]
            with pool.observed(watch):
                pool.run(number, 2)  # no call has set the batch, so it is empty
            alone, together = (
                min(repeat(partial(pool.run, number, threads), number=100, repeat=20)) / 100
                for threads in (1, 2)
            )
    return max(together - alone, 0) / len(watch.stages)


def _real_seconds(artifact: Path, batch: Batch, threads: int, rounds: int) -> float:
    with _stepping(artifact, batch, threads) as (step, _):
        return min(repeat(step, timer=perf_counter, number=1, repeat=1 + rounds))


def _measure_spec(
    entry: Entry, options: Namespace, conditions: Conditions, barrier: float
) -> dict[str, float]:
    entry.build(conditions)
    network, artifact = entry.network(), entry.artifact(conditions)
    samples = len(options.lengths) or training_of(network).batch
    lengths = {one.name: options.lengths for one in network.per_sample_lengths if options.lengths}
    batch = draw_batch(network, np.random.default_rng(0), samples, lengths)
    forecasts = {
        threads: forecast(artifact, batch, threads, conditions.rounds, barrier)
        for threads in dict.fromkeys([1, *options.real, *options.cores])
    }
    figures = {"ms on 1": forecasts[1].seconds * 1e3}
    figures |= {f"{n} threads": forecasts[1].seconds / forecasts[n].seconds for n in options.cores}
    for threads in options.real:
        real = _real_seconds(artifact, batch, threads, conditions.rounds)
        figures[f"foretold / real on {threads}"] = forecasts[threads].seconds / real
    if options.worst:
        _print_worst(artifact, forecasts[1], forecasts[options.cores[0]], options)
    return figures


def _print_worst(artifact: Path, alone: Forecast, shared: Forecast, options: Namespace) -> None:
    meta, threads = runtime.artifact.read_meta(artifact), options.cores[0]
    timeline, totals = meta["report"]["timeline"], defaultdict(lambda: np.zeros(3))
    for launch, seconds in shared.by_launch.items():
        kernel = timeline[launch]
        totals[kernel["kernel"], kernel["phase"]] += 1, alone.by_launch[launch], seconds
    ordered = sorted(totals.items(), key=lambda item: item[1][1] / threads - item[1][2])
    command.print_table(
        [
            {
                "stages led by": f"{kernel} ({phase})",
                "count": f"{count:.0f}",
                "ms on 1": f"{one * 1e3:.2f}",
                f"ms on {threads}": f"{many * 1e3:.2f}",
                "speed-up": f"{one / many:.1f}x",
            }
            for (kernel, phase), (count, one, many) in ordered[: options.worst]
        ]
    )


def measure(options: Namespace, conditions: Conditions) -> command.Report:
    barrier = options.barrier / 1e9 if options.barrier else barrier_seconds()
    print(f"A barrier between two threads takes {barrier * 1e9:.0f} ns\n")
    models = {
        entry.spec.stem: _measure_spec(entry, options, conditions, barrier)
        for entry in entries(options)
    }
    command.print_table(
        [
            {"speed-up": name} | {title: f"{figure:.3g}" for title, figure in figures.items()}
            for name, figures in models.items()
        ]
    )
    return {"barrier_seconds": barrier, "models": models}


if __name__ == "__main__":
    parser = command.parser_for(__doc__, is_timed_by_clock=False)
    add_specs(parser)
    add = partial(parser.add_argument, type=int, metavar="N")
    add("--cores", nargs="+", default=[16, 64], help="to foretell (default 16 64)")
    add("--real", nargs="*", default=[1, 2], help="threads to check it on (default 1 2)")
    add("--lengths", nargs="*", default=[], help="of each sample, if they may differ")
    add("--barrier", help="its nanoseconds on two threads, instead of measuring them")
    add("--worst", default=0, help="list the N kinds of kernel that lose most")
    command.run(parser, measure)
