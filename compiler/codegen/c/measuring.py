"""The flash that a C folder takes. Only a compiler knows that of code, so one is asked."""

from __future__ import annotations

import os
import shlex
import shutil
import struct
import subprocess
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files as package_files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from runtime.errors import UserError

COMMAND_VARIABLE = "TVMNET_CC"
_GCC = "arm-none-eabi-gcc -O2 -mcpu=cortex-m4 -mfloat-abi=hard --specs=nano.specs"
# Zig has the C library's headers only for a hosted target. Of its levels, -Os comes nearest to
# GCC's -O2: within 5% for the code of digits and of mobilenet_v2.
_ZIG = (
    "cc -Os -g0 -target thumb-linux-musleabihf -mcpu=cortex_m4+vfp4d16sp "
    "-fno-pic -fno-unwind-tables"
)
_SOURCES = ("kernels", "model", "weights")
_SHT_NOBITS, _SHF_ALLOC = 8, 2


class Sizes(NamedTuple):
    """In bytes of flash."""

    kernels: int
    model: int
    weights: int
    library: int  # the routines that those call; 0 in an estimate
    command: str | None  # or else the bundled Clang stood in, and the code's size is an estimate


def measure(files: Mapping[str, bytes]) -> Sizes:
    """`files` are an artifact's."""
    command = os.environ.get(COMMAND_VARIABLE) or (_GCC if shutil.which(_GCC.split()[0]) else None)
    compiler = (
        shlex.split(command) if command else [str(package_files("ziglang") / "zig"), *_ZIG.split()]
    )
    with TemporaryDirectory() as temporary, ThreadPoolExecutor() as workers:
        folder = Path(temporary)
        for name in ("model.h", "kernels.h", *(f"{source}.c" for source in _SOURCES)):
            (folder / name).write_bytes(files[f"c/{name}"])

        def size_of(name: str, arguments: Sequence[str]) -> int:
            _call([*compiler, "-std=c99", *arguments, "-o", name], folder)
            return _loaded_bytes((folder / name).read_bytes())

        own = list(workers.map(lambda one: size_of(f"{one}.o", ["-c", f"{one}.c"]), _SOURCES))
        linking = ["-nostartfiles", "-Wl,--entry=0", *(f"{one}.o" for one in _SOURCES), "-lm"]
        library = size_of("linked", linking) - sum(own) if command else 0
    return Sizes(own[0], own[1], own[2], max(library, 0), command)


def _call(command: Sequence[str], folder: Path) -> None:
    caches = dict.fromkeys(("ZIG_LOCAL_CACHE_DIR", "ZIG_GLOBAL_CACHE_DIR"), str(folder / "cache"))
    try:
        subprocess.run(
            command, cwd=folder, env=os.environ | caches, capture_output=True, text=True, check=True
        )
    except (OSError, subprocess.CalledProcessError) as error:
        raise _failure(
            f"`{shlex.join(command)}` failed: {getattr(error, 'stderr', error)}"
        ) from error


def _loaded_bytes(elf: bytes) -> int:
    """Of the sections that a device holds in flash: code, constants and variables' first values."""
    if elf[:4] != b"\x7fELF":
        raise _failure("the compiler's output is not an ELF file")
    address = "I" if elf[4] == 1 else "Q"
    header = f"<24x3{address}I6H"
    _, _, table, *_, stride, count, _ = struct.unpack_from(header, elf)
    rows = range(table, table + stride * count, stride)
    sections = (struct.unpack_from(f"<II4{address}", elf, row) for row in rows)
    return sum(
        size
        for _, kind, flags, _, _, size in sections
        if flags & _SHF_ALLOC and kind != _SHT_NOBITS
    )


def _failure(cause: str) -> UserError:
    return UserError(
        f"cannot measure the code's size: {cause.strip()}\n"
        f"help: set {COMMAND_VARIABLE} to your compiler and its flags, as in '{_GCC}'"
    )
