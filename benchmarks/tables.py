"""The spec that `new` writes for a table, against scikit-learn's HistGradientBoosting.

    python -m benchmarks.tables TRAIN.csv [--test TEST.csv] [--label COLUMN] [--set NAME=VALUE]

Both run at their defaults, on the same rows and on the columns that `new` reads as numbers, flags
or categories; only tvmnet reads dates and texts. Without --test, a quarter of the rows are set
aside to test on.
"""

from __future__ import annotations

import json
import subprocess
import sys
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import accuracy_score, log_loss, root_mean_squared_error

from runtime.data.tables.survey import TableSurvey, survey_table

Scores = dict[str, float]

_TEST_SHARE = 0.25
_MOST_CATEGORIES = 254  # that the trees take


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.tables", description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--test", type=Path)
    parser.add_argument("--label")
    parser.add_argument("--task", choices=["classify", "regress"])
    parser.add_argument("--threads")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE")
    arguments = parser.parse_args()
    found = survey_table(arguments.table, arguments.label)
    train = _frame(arguments.table, found)
    if arguments.test:
        test = _frame(arguments.test, found)
    else:
        test = train.sample(frac=_TEST_SHARE, random_state=0)
        train = train.drop(test.index)
    with TemporaryDirectory() as folder:
        ours = _of_tvmnet(train, test, found, arguments, Path(folder))
    theirs = _of_trees(train, test, found, "accuracy" in ours)
    scores = (f"{name} {ours[name]:.5g} against {theirs[name]:.5g}" for name in theirs)
    print(f"{arguments.table}, {len(train):,} rows: {', '.join(scores)}")


def _frame(path: Path, found: TableSurvey) -> pd.DataFrame:
    """Labels may end in a period in one file and not in the other, as Adult's do."""
    has_header = not str(found.label).startswith("column ")
    frame = pd.read_csv(path, header=0 if has_header else None, skipinitialspace=True)
    if not has_header:
        frame.columns = [f"column {number + 1}" for number in frame.columns]
    if not found.are_numbers:
        frame[found.label] = frame[found.label].astype("string").str.rstrip(".")
    return frame.dropna(subset=[found.label])


def _of_tvmnet(
    train: pd.DataFrame, test: pd.DataFrame, found: TableSurvey, arguments: Namespace, folder: Path
) -> Scores:
    """`seconds` are those of the whole `train` command, compiling included."""

    def run(*words: str) -> str:
        command = [sys.executable, "-m", "tvmnet", *words]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stderr)
        return done.stdout

    train.to_csv(folder / "train.csv", index=False)
    test.to_csv(folder / "test.csv", index=False)
    task = [f"--task={arguments.task}"] if arguments.task else []
    run("new", "--data=train.csv", f"--label={found.label}", "--out=m.tvmnet", *task)
    options = [f"--set={one}" for one in arguments.set]
    options += [f"--threads={arguments.threads}"] if arguments.threads else []
    start = time.perf_counter()
    run("train", "m.tvmnet", "--data=train.csv", *options)
    seconds = time.perf_counter() - start
    return {**json.loads(run("eval", "build/m", "--data=test.csv", "--json")), "seconds": seconds}


def _of_trees(
    train: pd.DataFrame, test: pd.DataFrame, found: TableSurvey, are_classes: bool
) -> Scores:
    both, layout = pd.concat([train, test]), found.layout
    columns = {name: pd.to_numeric(both[name], errors="coerce") for name in layout.numbers}
    for name in (*layout.flags, *layout.categories):
        common = train[name].value_counts().index[:_MOST_CATEGORIES]
        columns[name] = both[name].where(both[name].isin(common)).astype("category")
    features, wanted = pd.DataFrame(columns), test[found.label]
    known, asked = features.iloc[: len(train)], features.iloc[len(train) :]
    trees = HistGradientBoostingClassifier if are_classes else HistGradientBoostingRegressor
    start = time.perf_counter()
    model = trees(random_state=0).fit(known, train[found.label])
    seconds = time.perf_counter() - start
    if not are_classes:
        return {"rmse": root_mean_squared_error(wanted, model.predict(asked)), "seconds": seconds}
    return {
        "accuracy": accuracy_score(wanted, model.predict(asked)),
        "loss": log_loss(wanted, model.predict_proba(asked), labels=model.classes_),
        "seconds": seconds,
    }


if __name__ == "__main__":
    main()
