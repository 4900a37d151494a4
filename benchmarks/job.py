"""What a worker process is asked to time, and the files that it finds ready."""

from __future__ import annotations

import json
import pickle
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from compiler.network import Network

Arrays = dict[str, NDArray[Any]]
Task = Literal["step", "predict", "generate"]
Call = Callable[[], Any]  # does the task on one batch, and returns when its result is ready

BATCHES = 4
SETTINGS_FILE = "settings.json"
_BATCHES_FILE = "batches.pickle"
RUN_LENGTH = 10**6  # in updates, for a schedule that takes its length from the run


class Job(NamedTuple):
    """A worker loads only what it needs, so that its start-up time and memory are its own."""

    runner: str  # a module of benchmarks.runners
    options: dict[str, bool]  # for that module's `calls`
    task: Task
    threads: int
    directory: Path
    artifact: Path

    def network(self) -> Network:
        network: Network = pickle.loads((self.directory / "network.pickle").read_bytes())
        return network

    def settings(self) -> Any:
        return json.loads((self.directory / SETTINGS_FILE).read_text())

    def parameters(self) -> Arrays:
        return dict(np.load(self.directory / "parameters.npz"))

    def batches(self) -> list[tuple[Any, Any]]:
        """The arguments of `Model.step`, or a prompt and how many tokens to add."""
        batches: list[tuple[Any, Any]] = pickle.loads((self.directory / _BATCHES_FILE).read_bytes())
        return batches


def write_batches(directory: Path, batches: Iterable[tuple[Any, Any]]) -> None:
    (directory / _BATCHES_FILE).write_bytes(pickle.dumps(list(batches)))


def write_files(directory: Path, network: Network, samples: int) -> None:
    """The same weights and batches for every contender."""
    from benchmarks.workload import draw_batch
    from compiler.package.initial import initial_parameters

    (directory / "network.pickle").write_bytes(pickle.dumps(network))
    np.savez(directory / "parameters.npz", allow_pickle=False, **initial_parameters(network))
    rng = np.random.default_rng(0)
    write_batches(directory, (tuple(draw_batch(network, rng, samples, {})) for _ in range(BATCHES)))
