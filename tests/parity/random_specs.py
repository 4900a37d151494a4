"""Checks random specs against float64 PyTorch, with guard zones and on two or three threads.

python -m tests.parity.random_specs --start 0 --count 1000 --jobs 2 --target x86-64-v3
"""

import argparse
import gc
import os
import sys
import threading
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from typing import NamedTuple

_MOST_REDRAWS = 3
_LEAST_SHARE_SPLIT = 0.9  # of the specs; a few are too small to share out
_SEEDS_BETWEEN_REPORTS = 250
_SEEDS_IN_PROCESS = 500  # a library stays loaded until its process ends


class Outcome(NamedTuple):
    covered: set[str] = frozenset()
    redraws: int = 0  # of specs whose reference was not finite
    failure: str | None = None
    seconds: float = 0  # of CPU time
    is_split: bool = False


def _prepare_worker() -> None:
    import torch

    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Using padding='same'")
    gc.set_threshold(50_000)  # PyTorch's and TVM's objects make each full collection slow


def _outcome(seed: int, options: argparse.Namespace, redraws: int = 0) -> Outcome:
    from tests.parity.generator.specs import random_spec
    from tests.parity.random_check import SPLIT, check
    from tests.parity.reference import NotFinite

    began, is_quick = sum(os.times()[:4]), seed % options.optimise_every != 0
    text = ""
    try:
        text = random_spec(seed, redraws)
        covered = check(text, seed, options.target, options.executor, is_quick)
    except Exception as error:
        if isinstance(error, NotFinite) and redraws < _MOST_REDRAWS:
            return _outcome(seed, options, redraws + 1)
        return Outcome(redraws=redraws, failure=text + traceback.format_exc(limit=-3))
    covered |= set() if is_quick else {"optimised by LLVM"}
    return Outcome(covered, redraws, None, sum(os.times()[:4]) - began, SPLIT in covered)


class _Workers:
    """A process for each thread that asks, so that a seed that crashes does not end the search."""

    def __init__(self) -> None:
        self._own: dict[int, ProcessPoolExecutor] = {}

    def outcome(self, seed: int, options: argparse.Namespace) -> Outcome:
        thread = threading.get_ident()
        if thread not in self._own:
            self._own[thread] = ProcessPoolExecutor(
                1, get_context("spawn"), _prepare_worker, max_tasks_per_child=_SEEDS_IN_PROCESS
            )
        try:
            return self._own[thread].submit(_outcome, seed, options).result()
        except BrokenProcessPool:
            from tests.parity.generator.specs import random_spec

            del self._own[thread]
            return Outcome(failure=f"{random_spec(seed)}The process crashed.\n")

    def close(self) -> None:
        for worker in self._own.values():
            worker.shutdown()


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--start", type=int, default=0, help="the first seed")
    add("--count", type=int, default=100)
    add("--jobs", type=int, default=1, help="how many specs to check at a time")
    add("--target", default="native")
    add("--executor", default="debug", help="debug, the default, has the guards")
    add(
        "--optimise-every",
        type=int,
        default=1,
        metavar="N",
        help="build only every Nth spec as a user would, and the rest without LLVM's optimiser",
    )
    return parser.parse_args()


def main() -> int:
    options, workers, outcomes = _options(), _Workers(), {}
    with ThreadPoolExecutor(options.jobs) as threads:
        seeds = range(options.start, options.start + options.count)
        pending = {threads.submit(workers.outcome, seed, options): seed for seed in seeds}
        try:
            for done in as_completed(pending):
                outcome = outcomes[pending[done]] = done.result()
                if outcome.failure:
                    print(f"# seed {pending[done]}\n{outcome.failure}", flush=True)
                if len(outcomes) % _SEEDS_BETWEEN_REPORTS == 0:
                    print(f"# {len(outcomes)} checked", flush=True)
        finally:
            threads.shutdown(cancel_futures=True)
            workers.close()
    return _summarize(outcomes, options)


def _summarize(outcomes: dict[int, Outcome], options: argparse.Namespace) -> int:
    passed = [outcome for outcome in outcomes.values() if not outcome.failure]
    failed = sorted(seed for seed, outcome in outcomes.items() if outcome.failure)
    print("Specs that passed with each construct:")
    for name, specs in sorted(Counter(name for it in passed for name in it.covered).items()):
        print(f"{specs:7} {name}")
    redraws = sum(outcome.redraws for outcome in outcomes.values())
    print(f"{redraws} specs were drawn again, since their reference was not finite")
    print(f"{sum(it.seconds for it in passed) / max(len(passed), 1):.2f} CPU seconds for a spec")
    print(f"{len(failed)} of {len(outcomes)} specs failed on {options.target}", *failed)
    unsplit = sum(not outcome.is_split for outcome in passed) if options.executor == "debug" else 0
    if unsplit > (1 - _LEAST_SHARE_SPLIT) * len(passed) + 1:
        print(f"In {unsplit} specs, no kernel was seen to split its work between threads")
        return 1
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
