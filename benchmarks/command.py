"""What the benchmark commands share: their options, and how they print and fail."""

from __future__ import annotations

import json
import os
import platform
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

from tabulate import tabulate

from benchmarks.contest import ROOT, Conditions
from runtime import cli

MIB = 2**20
Report = dict[str, Any]


def parser_for(description: str | None, is_timed_by_clock: bool = True) -> ArgumentParser:
    cores = len(os.sched_getaffinity(0))
    parser = ArgumentParser(description=description)
    add = parser.add_argument
    add("--threads", type=int, choices=range(1, cores + 1), default=cores, metavar="N")
    add("--avx2", action="store_true", help="limit tvmnet, PyTorch and XLA to AVX2")
    if is_timed_by_clock:
        add("--seconds", type=float, help="of timing for each contender (default 2)")
    parser.set_defaults(seconds=2)
    add("--rounds", type=_count, default=5, help="turns that each contender takes (default 5)")
    add("--cold", action="store_true", help="start with empty caches, to measure build times")
    add("--json", type=Path, metavar="FILE", help="also write every figure to FILE")
    return parser


def run(parser: ArgumentParser, measure: Callable[[Namespace, Conditions], Report]) -> NoReturn:
    options = parser.parse_args()

    def measure_and_record() -> None:
        machine = {"cpu": _cpu_name(), "threads": options.threads, "avx2_only": options.avx2}
        print(machine["cpu"], f"{options.threads} threads", *["AVX2 only"] * options.avx2, sep=", ")
        with TemporaryDirectory() as empty:
            cache = Path(empty) if options.cold else ROOT / "build" / "benchmarks"
            conditions = Conditions(
                options.threads, cache, options.avx2, options.rounds, options.seconds
            )
            report = measure(options, conditions)
        if options.json:
            options.json.write_text(json.dumps(machine | report, indent=2) + "\n")

    sys.exit(cli.run(measure_and_record))


def print_table(rows: Sequence[dict[str, str]]) -> None:
    """As Markdown. The first column holds names, and the others figures."""
    alignment = ["left"] + ["right"] * (len({key for row in rows for key in row}) - 1)
    table = tabulate(rows, "keys", "github", disable_numparse=True, colalign=alignment)
    print(f"\n{table}", flush=True)


def _count(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError("must be at least 1")
    return int(text)


def _cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
