"""Compares tvmnet with its peers over several specs, and reports the ratios."""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.command import MIB, Report, print_table
from benchmarks.contest import OURS, ROOT, Conditions, Entry, Result, hold
from benchmarks.job import Task
from benchmarks.workload import forward_flops, step_flops, training_of

STANDARD = "mlp", "wide_mlp", "lenet", "resnet8", "dscnn", "mobilenet_v2", "char_lstm", "gpt"


class Comparison(NamedTuple):
    title: str
    flops: int
    results: dict[str, Result]

    @property
    def speedup(self) -> float | None:
        """Over the fastest peer, if both sides ran."""
        peers = [result.seconds for name, result in self.results.items() if name != OURS]
        return min(peers) / self.results[OURS].seconds if peers and OURS in self.results else None


def add_arguments(parser: ArgumentParser, peers: Sequence[str], extra: Sequence[str]) -> None:
    def contenders(text: str) -> list[str]:
        known = OURS, *peers, *extra
        if unknown := set(text.split(",")) - set(known):
            raise ArgumentTypeError(f"no {', '.join(unknown)}: choose from {', '.join(known)}")
        return list(dict.fromkeys(text.split(",")))

    add_specs(parser)
    parser.add_argument(
        "--only",
        type=contenders,
        default=[OURS, *peers],
        metavar="NAME,...",
        help=f"who runs: by default {', '.join([OURS, *peers])}; also {', '.join(extra)}",
    )


def add_specs(parser: ArgumentParser) -> None:
    add = parser.add_argument
    standard = [ROOT / "specs" / f"{name}.tvmnet" for name in STANDARD]
    add("specs", nargs="*", type=Path, default=standard, metavar="SPEC", help="files or folders")
    add("--set", type=_assignment, action="append", default=[], metavar="NAME=VALUE")
    add("--bf16", action="store_true", help="precision = bf16, against PyTorch's autocast")


def entries(options: Namespace) -> Iterator[Entry]:
    overrides = dict(options.set) | ({"precision": "bf16"} if options.bf16 else {})
    for path in options.specs:
        for spec in sorted(path.glob("*.tvmnet")) if path.is_dir() else [path]:
            yield Entry(spec, overrides)


def compare(
    entry: Entry, names: list[str], conditions: Conditions, task: Task, samples: int | None = None
) -> Comparison:
    """Run one spec, and print its details."""
    network = entry.network()
    training = training_of(network)
    if "eager" in names and all(
        len(node.shape) != 3 or not node.parameters for node in network.nodes
    ):
        names = [name for name in names if name != "eager-nhwc"]  # it would be the same program
    if training.precision == "bf16":
        names = [name for name in names if name not in ("jax", "onnxruntime")]  # float32 only
    if "jax" in names:
        from benchmarks.twins.jax_scope import is_within_jax_scope  # JAX need not be installed

        names = [name for name in names if name != "jax" or is_within_jax_scope(network)]
    samples = samples or training.batch
    title = network.name if task == "step" else f"{network.name}, batch {samples}"
    flops = samples * (step_flops if task == "step" else forward_flops)(network)
    results = hold(entry, names, conditions, task, samples)
    print_table(
        [
            {
                title: name,
                "ms": _milliseconds(result),
                "GFLOP/s": f"{flops / result.seconds / 1e9:.1f}",
                "build s": "" if result.build_seconds is None else f"{result.build_seconds:.1f}",
                "start s": f"{result.start_seconds:.2f}",
                "peak MiB": f"{result.peak_resident / MIB:.0f}",
                "first loss" if task == "step" else "mean output": f"{result.first_result:.5g}",
            }
            for name, result in results.items()
        ]
    )
    return Comparison(title, flops, results)


def summarize(comparisons: Sequence[Comparison], names: Sequence[str]) -> Report:
    rows = [
        {"median ms": it.title}
        | {name: _milliseconds(it.results[name]) if name in it.results else "" for name in names}
        | ({"speed-up": f"{it.speedup:.2f}x"} if it.speedup else {})
        for it in comparisons
    ]
    speedups = [it.speedup for it in comparisons if it.speedup]
    mean = geometric_mean(speedups) if speedups else None
    if mean:
        rows.append({"median ms": "geometric mean", "speed-up": f"{mean:.2f}x"})
    if len(comparisons) > 1 or mean:
        print_table(rows)
    models = {
        it.title: {"flops": it.flops, "speedup": it.speedup}
        | {name: result._asdict() for name, result in it.results.items()}
        for it in comparisons
    }
    return {"geometric_mean": mean, "models": models}


def _milliseconds(result: Result) -> str:
    return f"{result.seconds * 1e3:.3g}" if result.seconds < 0.1 else f"{result.seconds * 1e3:.0f}"


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError("write it as NAME=VALUE")
    return name, value
