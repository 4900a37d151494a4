"""Records artifacts as a release writes them, with what that release then does with them.

Run it with that release's checkout first on the path:

    PYTHONPATH=RELEASE python tests/formats/record.py tests/formats/format_1.tar.xz
"""

import os
import shutil
import signal
import sys
import tarfile
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

import runtime
from compiler.cli import main
from runtime.engine import Engine

TARGET = "x86-64-v2"  # which every x86-64 machine runs

TABLE_SPEC = """\
model table {
  input x: f32[3]
  dense(8, bias=false); batch_norm; relu; dropout(0.1)
  normalize(std=300)  # small enough for the next layer's eps to matter
  rms_norm
  head: dense(3)
}
train {
  batch = 8; loss = cross_entropy
  optimizer = adam(lr=0.1); schedule = cosine(steps=200, warmup=3)
}
"""
TEXT_SPEC = """\
model text { input tokens: i32[..6]; embedding(8, 6); gru(8); dense(8) }
train { batch = 4; loss = cross_entropy; optimizer = sgd(lr=0.3, momentum=0.9) }
"""
# For each artifact: its spec, its command's options, and the batch at which that is interrupted.
JOBS = {
    "finished": (TABLE_SPEC, "--data table.csv --epochs 2", None),
    "unfinished": (
        TABLE_SPEC,
        "--data table.csv --epochs 9 --valid-fraction 0.25 --patience 9",
        33,
    ),
    "text": (TEXT_SPEC, "--data text.txt --epochs 2", 13),
}


def train(name, directory):
    arguments = ["train", str(directory), "--threads", "1", *JOBS[name][1].split()]
    return main(arguments)


def inputs(name):
    if name == "text":
        return np.arange(12).reshape(2, 6) % 5
    return np.linspace(-2, 2, 15, dtype=np.float32).reshape(5, 3)


def write_data():
    random = np.random.default_rng(0)
    rows = ["length;width;depth;tree"]
    for kind in random.integers(3, size=60):
        cells = [f"{value:.2f}".replace(".", ",") for value in random.normal(np.eye(3)[kind])]
        rows.append(";".join([*cells, ("oak", "ash", "elm")[kind]]))
    Path("table.csv").write_text("\n".join(rows) + "\n")
    Path("text.txt").write_text("a bad cab, " * 25)


def record(name):
    text, _, interruption = JOBS[name]
    Path(f"{name}.tvmnet").write_text(text)
    assert main(["build", f"{name}.tvmnet", "-o", name, "--target", TARGET]) == 0
    calls, original = count(1), Engine.train

    def interrupting(*arguments):
        if next(calls) == interruption:
            signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    with patch.object(Engine, "train", interrupting):
        assert train(name, name) == (130 if interruption else 0)
    prediction = runtime.load(name, threads=1).predict(inputs(name))
    later = shutil.copytree(name, "later")
    assert train(name, later) == 0
    np.savez(f"{name}.npz", prediction=prediction, **runtime.load(later).get_params())
    shutil.rmtree(later)


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tarfile.open(sys.argv[1], "w:xz") as archive, TemporaryDirectory() as folder:
        os.chdir(folder)
        write_data()
        for job in JOBS:
            record(job)
        archive.add(".", filter=without_owner)
