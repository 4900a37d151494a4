"""Times contenders on one spec, each in its own process.

All are started first, and then take short turns. A slow spell of the machine thus falls on all of
them, and ratios hold where absolute times drift.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import monotonic, sleep
from typing import Any, NamedTuple

from benchmarks.job import Job, Task, write_files
from benchmarks.workload import training_of
from compiler.network import Network
from compiler.package.source import read_source
from runtime.errors import UserError

ROOT = Path(__file__).resolve().parent.parent
OURS = "tvmnet"

_AVX2_ONLY = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    # YNNPACK, which has XLA's products, takes no notice of the limit.
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2 --xla_cpu_experimental_ynn_fusion_type=",
}
_SPIN_DOWN_SECONDS = 0.05  # lets the last contender's idle threads stop spinning


class Contender(NamedTuple):
    runner: str
    options: Mapping[str, bool] = {}
    compiles: bool = False  # in its first call
    overrides: Mapping[str, str] | None = None  # of the spec, if it is a build of ours


CONTENDERS = {
    OURS: Contender("with_tvmnet", overrides={}),
    "tvmnet-f32": Contender("with_tvmnet", overrides={"precision": "f32"}),
    "eager": Contender("with_pytorch"),
    "eager-nhwc": Contender("with_pytorch", {"channels_last": True}),
    "eager-checkpoint": Contender("with_pytorch", {"recompute": True}),
    "compile": Contender("with_pytorch", {"channels_last": True, "compiled": True}, True),
    "compile-nchw": Contender("with_pytorch", {"compiled": True}, True),
    "jax": Contender("with_jax", compiles=True),
    "onnxruntime": Contender("with_onnxruntime"),
    "transformers": Contender("with_transformers"),
    "transformers-compile": Contender("with_transformers", {"compiled": True}, True),
    "peft": Contender("with_peft"),
    "peft-checkpoint": Contender("with_peft", {"recompute": True}),
    "peft-compile": Contender("with_peft", {"compiled": True}, True),
    "llama.cpp": Contender("with_llama_cpp"),
}


@dataclass(frozen=True)
class Conditions:
    """What is the same for every contender."""

    threads: int
    cache: Path  # of everyone's compiled code
    avx2: bool
    rounds: int
    seconds: float  # of timing, per contender

    @property
    def environment(self) -> dict[str, str]:
        return {
            **os.environ,
            **(_AVX2_ONLY if self.avx2 else {}),
            "TORCHINDUCTOR_CACHE_DIR": str(self.cache / "inductor"),
            "JAX_COMPILATION_CACHE_DIR": str(self.cache / "jax"),
            "JAX_PLATFORMS": "cpu",
        }

    def confine(self) -> None:
        """Keep the calling process to `threads` cores. XLA, for one, has no thread setting."""
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: self.threads])

    def run(self, title: str, *arguments: object) -> float:
        """Run Python as a command to its end, and return the seconds that took."""
        began = monotonic()
        finished = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env=self.environment,
            capture_output=True,
            text=True,
            preexec_fn=self.confine,
        )
        if finished.returncode:
            raise UserError(f"{title} failed:\n{finished.stderr}")
        return monotonic() - began


@dataclass(frozen=True)
class Entry:
    """A spec with its overrides."""

    spec: Path
    overrides: Mapping[str, str] = field(default_factory=dict)

    def network(self) -> Network:
        return read_source(self.spec, self.overrides).elaborate()

    def artifact(self, conditions: Conditions) -> Path:
        identity = repr((self.spec.resolve(), sorted(self.overrides.items()), conditions.avx2))
        digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
        return conditions.cache / OURS / f"{self.spec.stem}-{digest}"

    def build(self, conditions: Conditions) -> float:
        """Build the artifact as a user would, and return the seconds that took."""
        options = ["-o", self.artifact(conditions)]
        options += ["--target", "x86-64-v3" if conditions.avx2 else "native"]
        options += [f"--set={name}={value}" for name, value in self.overrides.items()]
        title = f"building {self.spec}"
        return conditions.run(title, "-m", "compiler", self.spec.resolve(), *options)


class Result(NamedTuple):
    seconds: float  # of a call: the median of the rounds' medians
    build_seconds: float | None  # short when the cache had the code
    start_seconds: float  # from starting the process to the end of the first call
    peak_resident: int
    first_result: float  # the loss, or the output's mean magnitude: shows that all do the same


class Worker:
    """A contender's process, after its first call."""

    def __init__(self, name: str, process: subprocess.Popen[bytes], job: Job) -> None:
        self.name, self.process = name, process
        self.first = self._ask(job)

    def time(self, seconds: float, least_calls: int) -> Any:
        sleep(_SPIN_DOWN_SECONDS)
        return self._ask((seconds, least_calls))

    def _ask(self, request: object) -> Any:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(pickle.dumps(request))
        self.process.stdin.flush()
        try:
            return pickle.load(self.process.stdout)
        except EOFError:
            raise UserError(f"{self.name} ended with status {self.process.wait()}") from None


@contextmanager
def prepared(
    entry: Entry, conditions: Conditions, task: Task = "step", samples: int | None = None
) -> Iterator[Job]:
    """A job for our own runner, whose files last as long as the context."""
    network = entry.network()
    with TemporaryDirectory() as directory:
        write_files(Path(directory), network, samples or training_of(network).batch)
        artifact = entry.artifact(conditions)
        yield Job(CONTENDERS[OURS].runner, {}, task, conditions.threads, Path(directory), artifact)


@contextmanager
def started(name: str, job: Job, conditions: Conditions) -> Iterator[Worker]:
    freezing = {"TORCHINDUCTOR_FREEZING": str(int(job.task == "predict"))}
    contender = CONTENDERS[name]
    with subprocess.Popen(
        [sys.executable, "-m", "benchmarks.worker"],
        cwd=ROOT,
        env=conditions.environment | freezing,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        preexec_fn=conditions.confine,
    ) as process:
        own_job = job._replace(runner=contender.runner, options=dict(contender.options))
        yield Worker(name, process, own_job)


def hold(
    entry: Entry,
    names: Sequence[str],
    conditions: Conditions,
    task: Task = "step",
    samples: int | None = None,
) -> dict[str, Result]:
    variants = {
        name: Entry(entry.spec, {**entry.overrides, **overrides})
        for name in names
        if (overrides := CONTENDERS[name].overrides) is not None
    }
    builds = {name: variant.build(conditions) for name, variant in variants.items()}
    with prepared(entry, conditions, task, samples) as job, ExitStack() as stack:
        workers, starts = [], {}
        for name in names:
            began = monotonic()
            own = job._replace(artifact=variants.get(name, entry).artifact(conditions))
            worker = stack.enter_context(started(name, own, conditions))
            starts[name] = worker.first["done"] - began
            if CONTENDERS[name].compiles:
                builds[name] = worker.first["seconds"]
            workers.append(worker)

        turn = conditions.seconds / conditions.rounds
        _warm_up, *rounds = (
            {worker.name: worker.time(turn, least_calls=2) for worker in workers}
            for _ in range(1 + conditions.rounds)
        )
    return {
        worker.name: Result(
            median(times[worker.name]["seconds"] for times in rounds),
            builds.get(worker.name),
            starts[worker.name],
            rounds[-1][worker.name]["peak_resident"],
            worker.first["result"],
        )
        for worker in workers
    }
