"""Times `train` on one-thread MPI ranks beside one process, on the same global batches."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks import command
from benchmarks.contest import ROOT, Conditions, Entry
from benchmarks.workload import draw_batch, training_of
from runtime.artifact import read_learned
from runtime.errors import UserError

# From PyPI's mpich. This launcher and these settings open no network socket.
LAUNCHER = Path(sys.executable).with_name("mpiexec.gforker")
_SHARED_MEMORY_ONLY = {"MPIR_CVAR_CH4_NETMOD": "ucx", "UCX_TLS": "self,sm"}
_EPOCH_BATCHES = 32
_EPOCHS = 4


def launch(ranks: int, arguments: Sequence[object], **options: Any) -> subprocess.Popen[Any]:
    """Start Python as ranks on this machine."""
    words = [LAUNCHER, "-n", ranks, sys.executable, *arguments]
    environment = os.environ | _SHARED_MEMORY_ONLY
    return subprocess.Popen(list(map(str, words)), cwd=ROOT, env=environment, **options)


def measure(options: Namespace, conditions: Conditions) -> command.Report:
    entry = Entry(options.spec, {"batch": options.batch} if options.batch else {})
    entry.build(conditions)
    network, cores = entry.network(), conditions.threads
    samples = _EPOCH_BATCHES * training_of(network).batch
    inputs, target = draw_batch(network, np.random.default_rng(0), samples, {})
    targets = {"y": target} if isinstance(target, np.ndarray) else target or {}
    rounds: dict[tuple[int, int], list[float]] = {(1, 1): [], (cores, 1): [], (1, cores): []}
    with TemporaryDirectory() as folder:
        data = Path(folder, "data.npz")
        np.savez(data, allow_pickle=False, **inputs, **targets)
        for _ in range(conditions.rounds):
            for (ranks, threads), times in rounds.items():
                times.append(_step_seconds(entry.artifact(conditions), data, ranks, threads))

    results = [
        {"ranks": ranks, "threads": threads, "seconds": median(times)}
        | {"speedup": median(one / own for one, own in zip(rounds[1, 1], times, strict=True))}
        for (ranks, threads), times in rounds.items()
    ]
    command.print_table(
        [
            {
                network.name: f"{result['ranks']} x {result['threads']} threads",
                "step, ms": f"{result['seconds'] * 1e3:.2f}",
                "speed-up": f"{result['speedup']:.2f}x",
            }
            for result in results
        ]
    )
    return {"results": results}


def _step_seconds(artifact: Path, data: Path, ranks: int, threads: int) -> float:
    """By the run's own history, so with its data handling and scoring, but not its start-up."""
    with TemporaryDirectory() as folder:
        copy = shutil.copytree(artifact, Path(folder, "model"))
        arguments = ["-m", "runtime", "train", copy, "--data", data, "--epochs", _EPOCHS]
        arguments += ["--threads", threads, "--save-every", 3600]
        job = launch(ranks, arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        _, messages = job.communicate()
        if job.returncode:
            raise UserError(f"training on {ranks} ranks failed:\n{messages}")
        epochs: list[float] = [record["seconds"] for record in read_learned(copy).history[1:]]
        return median(epochs) / _EPOCH_BATCHES


if __name__ == "__main__":
    parser = command.parser_for(__doc__)
    parser.add_argument("spec", nargs="?", type=Path, default=ROOT / "specs" / "resnet8.tvmnet")
    parser.add_argument("--batch", metavar="N", help="of all ranks together (default: the spec's)")
    command.run(parser, measure)
