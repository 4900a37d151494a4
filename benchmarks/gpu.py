"""Times a training step on a GPU beside PyTorch, in float32 and at PyTorch's default precision.

By default PyTorch lets cuDNN round the operands of convolutions and recurrences to TF32.
Every step starts from NumPy arrays on the host and ends with the loss there.
"""

from __future__ import annotations

import json
import multiprocessing
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import geometric_mean, median
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import compiler
import runtime
from benchmarks.command import print_table
from benchmarks.comparison import STANDARD
from benchmarks.contest import OURS, ROOT
from benchmarks.job import BATCHES
from benchmarks.twins.torch_model import TorchTwin
from benchmarks.twins.torch_training import Updater
from benchmarks.workload import Batch, draw_batch, training_of
from compiler.network import Network
from compiler.package.initial import initial_parameters
from compiler.package.source import read_source
from runtime import cli

Step = Callable[[Batch], float]
Seconds = dict[str, float]  # for a step, by contender

_ROUNDS = 5
_STEPS_BEFORE_CAPTURE = 3
_CUDNN_LAYERS = frozenset({"conv1d", "conv2d", "conv_transpose2d", "lstm", "gru"})
_TF32 = " TF32"


def _device_step(network: Network, compiled: bool) -> tuple[Callable[..., Tensor], Updater]:
    """From the inputs and the targets, on the device, to the loss there."""
    twin = TorchTwin(network)
    twin.load(initial_parameters(network))
    twin.cuda()
    updater = Updater.of(network, twin.trained_parameters())
    forward: Any = torch.compile(twin.loss, dynamic=False) if compiled else twin.loss

    def step(*tensors: Tensor) -> Tensor:
        loss: Any = forward(*tensors)
        loss.backward()
        updater.finish_batch()
        return loss.detach()  # type: ignore[no-any-return]

    return step, updater


def _host_tensors(batch: Batch) -> list[Tensor]:
    return [torch.from_numpy(array) for array in batch.feeds.values()]


def eager(network: Network, example: Batch) -> Step:
    step, _ = _device_step(network, compiled=False)
    return lambda batch: step(*(one.cuda(non_blocking=True) for one in _host_tensors(batch))).item()


def graphed(network: Network, example: Batch, compiled: bool = False) -> Step:
    """The whole step, optimizer included, captured as one CUDA graph."""
    step, updater = _device_step(network, compiled)
    for group in updater.optimizer.param_groups:
        group["capturable"] = True
    placed = [tensor.cuda() for tensor in _host_tensors(example)]
    stream: Any = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(_STEPS_BEFORE_CAPTURE):
            step(*placed)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        loss = step(*placed)

    def replay(batch: Batch, keep_alive: object = step) -> float:
        for tensor, fed in zip(placed, _host_tensors(batch), strict=True):
            tensor.copy_(fed, non_blocking=True)
        graph.replay()
        return loss.item()

    return replay


MODES: dict[str, Callable[[Network, Batch], Step]] = {
    "eager": eager,
    "graph": graphed,
    "compile+graph": partial(graphed, compiled=True),
}


class Peer(NamedTuple):
    mode: str
    allows_tf32: bool

    @property
    def name(self) -> str:
        return self.mode + _TF32 * self.allows_tf32

    def prepare(self, network: Network, example: Batch) -> Step:
        torch.backends.cudnn.allow_tf32 = self.allows_tf32
        step = MODES[self.mode](network, example)

        def at_own_precision(batch: Batch) -> float:
            torch.backends.cudnn.allow_tf32 = self.allows_tf32
            return step(batch)

        # A graph has its precision built in.
        return at_own_precision if self.mode == "eager" else step


def peers(network: Network, modes: Sequence[str]) -> list[Peer]:
    """Without cuDNN's layers, PyTorch's default is float32 already."""
    uses_cudnn = any(node.layer.name in _CUDNN_LAYERS for node in network.nodes)
    return [Peer(mode, tf32) for tf32 in sorted({False, uses_cudnn}) for mode in modes]


def _time(step: Step, batches: Sequence[Batch], seconds: float) -> float:
    durations: list[float] = []
    deadline, waiting = perf_counter() + seconds, cycle(batches)
    while len(durations) < len(batches) or perf_counter() < deadline:
        batch, began = next(waiting), perf_counter()
        step(batch)
        durations.append(perf_counter() - began)
    return median(durations)


# Each spec has a process of its own, and these are that process's.
_steps: dict[str, Step] = {}
_batches: list[Batch] = []


def _prepare(spec: Path, options: Namespace) -> None:
    torch.backends.cudnn.benchmark = True
    network = read_source(spec, {}).elaborate()
    rng, samples = np.random.default_rng(0), training_of(network).batch
    _batches.extend(draw_batch(network, rng, samples, {}) for _ in range(BATCHES))
    directory = ROOT / "build" / "benchmarks" / options.target / spec.stem
    model = runtime.load(compiler.build(spec, directory, target=options.target))
    _steps[OURS] = lambda batch: model.step(*batch)
    for peer in peers(network, options.peers):
        _steps[peer.name] = peer.prepare(network, _batches[0])


def _take_turns(seconds: float) -> Seconds:
    _warm_up, *rounds = (
        {name: _time(step, _batches, seconds / _ROUNDS) for name, step in _steps.items()}
        for _ in range(1 + _ROUNDS)
    )
    return {name: median(times[name] for times in rounds) for name in _steps}


def compare(specs: Sequence[Path], options: Namespace) -> dict[str, Seconds]:
    """Compiling takes minutes, so specs do that side by side. Then one at a time is timed."""
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        workers = {spec: stack.enter_context(ProcessPoolExecutor(1, spawn)) for spec in specs}
        for job in [worker.submit(_prepare, spec, options) for spec, worker in workers.items()]:
            job.result()
        return {
            spec.stem: worker.submit(_take_turns, options.seconds).result()
            for spec, worker in workers.items()
        }


def measure(options: Namespace) -> None:
    specs = [
        spec
        for path in options.specs
        for spec in (sorted(path.glob("*.tvmnet")) if path.is_dir() else [path])
    ]
    results: dict[str, Seconds] = {}
    for first in range(0, len(specs), options.jobs):
        results |= compare(specs[first : first + options.jobs], options)
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    print(f"{machine['gpu']}, PyTorch {machine['torch']}: microseconds for a step")
    print_table(table(results))
    if options.json:
        options.json.write_text(json.dumps(machine | {"seconds": results}, indent=2) + "\n")


def _speedups(seconds: Seconds) -> dict[str, float]:
    theirs = {name: own / seconds[OURS] for name, own in seconds.items() if name != OURS}
    exact = [ratio for name, ratio in theirs.items() if not name.endswith(_TF32)]
    return {"over float32": min(exact), "over any": min(theirs.values())} if theirs else {}


def table(results: dict[str, Seconds]) -> list[dict[str, str]]:
    """Times, and the speed-ups over the fastest peer in float32 and at either precision."""
    contenders = dict.fromkeys(name for seconds in results.values() for name in seconds)
    speedups = {spec: _speedups(seconds) for spec, seconds in results.items()}
    speedups["geometric mean"] = {
        title: geometric_mean(speedups[spec][title] for spec in results)
        for title in next(iter(speedups.values()))
    }
    return [
        {"spec": spec}
        | dict.fromkeys(contenders, "")
        | {name: f"{own * 1e6:.0f}" for name, own in results.get(spec, {}).items()}
        | {title: f"{ratio:.2f}x" for title, ratio in ratios.items()}
        for spec, ratios in speedups.items()
        if ratios or spec in results
    ]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    standard = [ROOT / "specs" / f"{name}.tvmnet" for name in STANDARD]
    add("specs", nargs="*", type=Path, default=standard, metavar="SPEC", help="files or folders")
    add("--target", default="cuda")
    add("--peers", nargs="*", choices=MODES, default=list(MODES))
    add("--seconds", type=float, default=1, help="of timing for each contender (default 1)")
    add("--jobs", type=int, choices=range(1, 65), default=2, metavar="N", help="specs to hold")
    add("--json", type=Path, metavar="FILE", help="also write every figure to FILE")
    return cli.run(partial(measure, parser.parse_args(arguments)))


if __name__ == "__main__":
    sys.exit(main())
