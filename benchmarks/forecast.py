"""Scores the spec that `new` writes for a series, as the papers on long-term forecasting do.

The table's first rows are for training, the next for validation and the next for the test. Every
window whose horizon lies in the test rows counts. Errors are in deviations of the training rows.
"""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

import tvmnet
from benchmarks.command import print_table
from runtime import cli

_ETT_HOURS = (8640, 2880, 2880)  # 12, 4 and 4 months of 30 days


def measure(options: Namespace) -> None:
    table = pd.read_csv(options.data)
    trained, validated, tested = np.cumsum(options.rows)
    if tested > len(table):
        raise tvmnet.UserError(f"--rows asks for {tested:,}, and the table has {len(table):,}")
    with TemporaryDirectory() as name:
        folder = Path(name)
        table[:trained].to_csv(folder / "train.csv", index=False)
        spec = tvmnet.new(folder / "series.tvmnet", data=folder / "train.csv", task="forecast")
        overrides = {"horizon": options.horizon} if options.horizon else {}
        artifact = tvmnet.build(spec, folder / "built", overrides=overrides)
        with tvmnet.load(artifact, threads=options.threads) as model:
            start = perf_counter()
            model.fit(table[:trained], valid=table[:validated], progress=False)
            seconds, meta = perf_counter() - start, model.meta
            context, horizon = (meta[kind][0]["shape"][0] for kind in ("inputs", "outputs"))
            rows = table[meta["data"]["series"]].to_numpy()
            test = rows[validated - context : tested]
            windows = sliding_window_view(test, context + horizon, axis=0).swapaxes(1, 2)
            past, future = windows[:, :context], windows[:, context:]
            forecasts = {"tvmnet": model.predict(past), "the last row again": past[:, -1:]}
    errors = {name: (one - future) / rows[:trained].std(axis=0) for name, one in forecasts.items()}
    print(f"{len(windows):,} windows, {horizon} rows from {context}; trained in {seconds:.1f} s")
    print_table(
        [
            {"forecast": name, "MSE": f"{np.mean(own**2):.3f}", "MAE": f"{np.abs(own).mean():.3f}"}
            for name, own in errors.items()
        ]
    )


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="a CSV file, oldest first, such as ETTh1.csv")
    add("--rows", type=int, nargs=3, default=_ETT_HOURS, metavar=("TRAIN", "VALID", "TEST"))
    add("--horizon", type=int, help="(default: as `new` chooses)")
    add("--threads", type=int, metavar="N")
    sys.exit(cli.run(lambda: measure(parser.parse_args())))
