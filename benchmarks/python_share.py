"""The share of a tiny model's epoch that is not spent in compiled code, in `fit` and in `train`.

Each figure is of the quickest epoch, by the clock of the one thread that runs.
"""

from __future__ import annotations

import os
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import thread_time
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd

import tvmnet
from benchmarks.command import print_table
from runtime import cli
from runtime.executors import pool
from runtime.training import Progress

_TABULAR = Path(__file__).with_name("specs") / "tiny_tabular.tvmnet"
_CLASSIFIER = """
model classifier { input row: f32[13]; dense(32); relu; dense(32); relu; dense(3) }
train { batch = 32; loss = cross_entropy; optimizer = adam }
"""
_EPOCHS = 10
_TABLE_ROWS = 1400  # for more, `new` writes a model that is not tiny


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.python_share", description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    count = parser.parse_args().rows
    with TemporaryDirectory() as folder:
        rows = [
            {"epoch of": title, **_shares(train)} for title, train in _runs(count, Path(folder))
        ]
    print_table(rows)


def _runs(count: int, folder: Path) -> Iterator[tuple[str, Callable[[], object]]]:
    random = np.random.default_rng(0)
    x = random.normal(size=(count, 13)).astype(np.float32)
    y = x[:, :1] * x[:, 1:2]

    def fit(artifact: Path, *data: Any, **options: Any) -> None:
        with tvmnet.load(artifact, threads=1) as model:
            model.fit(*data, epochs=_EPOCHS, **options)

    def train(artifact: Path, data: str) -> None:
        options = [f"--data={folder / data}", f"--epochs={_EPOCHS}", "--threads=1"]
        assert cli.main(["train", str(artifact), *options]) == 0

    tabular = tvmnet.build(_TABULAR, out=folder / "tabular")
    yield "tiny_tabular, fit", partial(fit, tabular, x, y)
    yield "with a tenth held out", partial(fit, tabular, x, y, valid_fraction=0.1)
    yield "on float64 that it scales", partial(fit, tabular, 100.0 * np.float64(x), 100 * y)
    np.savez(folder / "rows.npz", x=x, y=y)
    yield "tiny_tabular, train", partial(train, tabular, "rows.npz")

    classifier = tvmnet.build(_CLASSIFIER, out=folder / "classifier")
    yield "a classifier, fit", partial(fit, classifier, x, x[:, :3].argmax(axis=1))

    table = pd.DataFrame(50 * x[:, :8], columns=[f"amount{column}" for column in range(8)])
    for column in range(4):
        table[f"kind{column}"] = random.choice(["ash", "elm", "fir", "oak", "yew"], count)
    table["label"] = np.where(y[:, 0] > 0, "yes", "no")
    table[:_TABLE_ROWS].to_csv(folder / "table.csv", index=False)
    spec = tvmnet.new(data=folder / "table.csv", label="label", out=folder / "table.tvmnet")
    yield (
        "new's spec for a table, train",
        partial(train, tvmnet.build(spec, out=folder / "table"), "table.csv"),
    )


def _shares(train: Callable[[], object]) -> dict[str, str]:
    with open(os.devnull, "w") as nowhere, redirect_stderr(nowhere), redirect_stdout(nowhere):
        with _clocks() as joined:
            train()
        with _clocks(times_calls=False) as single, patch("runtime.pace._LEAST_CALLS", np.inf):
            train()
    epoch, compiled = min(np.diff(joined, axis=0).tolist())
    before = np.diff(single, axis=0)[:, 0].min()
    return {
        "ms": f"{epoch * 1e3:.1f}",
        "Python": f"{1 - compiled / epoch:.0%}",
        "ms at a batch a call": f"{before * 1e3:.1f}",
        "Python then": f"{1 - compiled / before:.0%}",
    }


@contextmanager
def _clocks(times_calls: bool = True) -> Iterator[list[tuple[float, float]]]:
    """As each epoch ends: the time, and that in foreign calls so far."""
    readings: list[tuple[float, float]] = []
    compiled, ended = 0.0, Progress.epoch_ended

    def timed(function: Callable[..., Any], sign: int = 1) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            nonlocal compiled
            start = thread_time()
            result = function(*arguments)
            compiled += sign * (thread_time() - start)
            return result

        return call if times_calls else function

    def read(*arguments: Any) -> None:
        readings.append((thread_time(), compiled))
        ended(*arguments)

    with (
        patch.object(Progress, "epoch_ended", read),
        patch.multiple(pool.Pool, run=timed(pool.Pool.run), repeat=timed(pool.Pool.repeat)),
        patch.object(pool, "table_of", timed(pool.table_of, sign=-1)),  # Python, within `repeat`
    ):
        yield readings


if __name__ == "__main__":
    main()
