"""A step with an embedding table of a million rows, against one of ten thousand.

Indices are uniform and new in each batch, which is the worst case for the caches.
"""

from __future__ import annotations

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import tvmnet
from benchmarks.command import print_table

_ROWS = 10_000, 1_000_000
_BATCH, _FIELDS = 256, 16
_SPEC = """
model table {{ input ids: i32[{fields}]; embedding({rows}, {width}); {body} }}
train {{ batch = {batch}; loss = mse; optimizer = {optimizer}(lr=0.001) }}
"""
_BODIES = {
    "mlp": "flatten; dense(256); relu; dense(64); relu; dense(1)",
    "linear": "flatten; dense(1)",  # the table is nearly all of the work
}


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.large_table", description=__doc__)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--batches", type=int, default=200, help="in an epoch")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--bodies", nargs="+", choices=_BODIES, default=list(_BODIES))
    parser.add_argument("--optimizers", nargs="+", default=["sgd", "adagrad"])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--cpu-time", action="store_true", help="in place of the wall clock's")
    options = parser.parse_args()
    cases = product(options.bodies, options.optimizers)
    print_table([row for body, optimizer in cases for row in _compare(body, optimizer, options)])


def _compare(body: str, optimizer: str, options: Namespace) -> list[dict[str, str]]:
    clock = time.process_time if options.cpu_time else time.perf_counter
    random, count = np.random.default_rng(0), options.batches * _BATCH
    y = random.normal(size=(count, 1)).astype(np.float32)

    def steps(model: Any, x: Any) -> float:
        start = clock()
        for first in range(0, count, _BATCH):
            model.step(x[first : first + _BATCH], y[first : first + _BATCH])
        return clock() - start

    def epoch(model: Any, x: Any) -> float:
        ends: list[float] = []
        model.fit(x, y, epochs=4, progress=False, callbacks=[lambda _: ends.append(clock())])
        return float(np.diff(ends).mean())

    def whole_fit(model: Any, x: Any) -> float:
        start = clock()
        model.fit(x, y, epochs=1, progress=False)
        return clock() - start

    ways: dict[str, Callable[[Any, Any], float]] = {
        "model.step": steps,
        "fit, after the first epoch": epoch,
        "all of a fit of one epoch": whole_fit,
    }
    with TemporaryDirectory(dir=".") as folder, ExitStack() as stack:
        models = []
        for rows in _ROWS:
            sizes = {"rows": rows, "width": options.width, "fields": _FIELDS, "batch": _BATCH}
            spec = _SPEC.format(body=_BODIES[body], optimizer=optimizer, **sizes)
            artifact = tvmnet.build(spec, out=Path(folder, str(rows)))
            x = random.integers(rows, size=(count, _FIELDS), dtype=np.int32)
            models.append((stack.enter_context(tvmnet.load(artifact, options.threads)), x))
        table = []
        for name, way in ways.items():
            times = [[way(*model) for model in models] for _ in range(options.rounds)]
            small, large = np.min(times, axis=0) / options.batches * 1e6
            figures = {"10k rows, µs": f"{small:.0f}", "1M rows, µs": f"{large:.0f}"}
            title = f"{body}, {optimizer}: {name}"
            table.append({"a step of": title, **figures, "ratio": f"{large / small:.2f}x"})
    return table


if __name__ == "__main__":
    main()
