"""What this machine offers."""

import os
import shlex
from collections.abc import Mapping
from math import ceil
from pathlib import Path
from platform import machine
from typing import Any

from runtime.errors import UserError
from runtime.executors.cgroups import cpu_quota, memory_limit


def cpu_features() -> frozenset[str]:
    with open("/proc/cpuinfo") as lines:
        listing = next((line for line in lines if line.startswith(("flags", "Features"))), ":")
    return frozenset(listing.partition(":")[2].split())


def usable_cores() -> int:
    """The cores that this process may run on, within its container's share of CPU time."""
    return ceil(min(len(os.sched_getaffinity(0)), cpu_quota()))


def available_memory() -> float:
    """The bytes that this process could still take, within its container's limit."""

    def field(path: str, name: str) -> int:
        with open(path) as lines:
            return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(name)), 0)

    own = field("/proc/self/status", "VmRSS:")
    return min(field("/proc/meminfo", "MemAvailable:"), memory_limit() - own)


def require_cpu(directory: Path, target: Mapping[str, Any]) -> None:
    """Refuse code that this CPU would die of."""
    architecture = target["triple"].split("-")[0]
    if architecture != machine():
        problem = f"was built for {architecture}, but this machine is {machine()}"
    elif missing := sorted(set(target["features"]) - cpu_features()):
        problem = f"needs CPU features that this machine lacks: {', '.join(missing)}"
    else:
        return
    raise UserError(f"{directory} {problem}\n{rebuilding_help(directory)}")


def require_tvm(directory: Path, meta: Mapping[str, Any]) -> None:
    """Refuse bytecode and IR from another TVM, whose formats change between releases."""
    # Imported late, since it slows the start of every command.
    from importlib.metadata import version

    for package in ("apache-tvm", "apache-tvm-ffi"):
        built, installed = meta["versions"][package], version(package)
        if built != installed:
            raise UserError(
                f"{directory} was built with {package} {built}, but {installed} is installed\n"
                f"{rebuilding_help(directory, executor=meta['executor'])}"
            )


def rebuilding_help(directory: Path, target: str = "native", executor: str = "static") -> str:
    quoted = shlex.quote(str(directory))
    choice = "" if executor == "static" else f" --executor {executor}"
    return (
        "help: build it again, keeping what it has learned: "
        f"python -m compiler {quoted} --target {target}{choice} -o {quoted}"
    )
