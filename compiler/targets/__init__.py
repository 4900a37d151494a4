"""The machines that an artifact can be built for, and the one that a `--target` means."""

from __future__ import annotations

import platform
import re
from dataclasses import replace
from pathlib import Path

from compiler.targets.table import KIB, TARGETS, Target
from runtime.errors import UserError
from runtime.executors.cuda_architectures import fitting_target
from runtime.executors.cuda_driver import Device
from runtime.executors.host import cpu_features, usable_cores

__all__ = ["TARGETS", "Target", "resolve"]

_MICROCONTROLLER = re.compile(r"(?i)cortex.?m|thumb|arm-none|mcu|stm32|esp32|nrf|rp2|riscv32")


def resolve(name: str) -> Target:
    if name == "native":
        return _native()
    if name == "cuda":
        return _native_gpu()
    if name.lstrip().startswith("{"):
        # Only LLVM knows what each CPU has, so this loads TVM.
        from compiler.targets.tvm_json import read_target

        return read_target(name)
    if name not in TARGETS:
        raise UserError(
            f"unknown target {name!r}; the choices are native, {', '.join(TARGETS)}, cuda, "
            'or a TVM target as JSON, such as {"kind": "llvm", "mcpu": "znver4"}'
            + "\nhelp: for a microcontroller, use --target c"
            * bool(_MICROCONTROLLER.match(name))
        )
    return TARGETS[name]


def _native() -> Target:
    present = cpu_features()
    for target in TARGETS.values():
        if target.architecture == platform.machine() and present.issuperset(target.features):
            l1, l2 = _cache_bytes(0) or target.l1, _cache_bytes(2) or target.l2
            return replace(target, name="native", l1=l1, l2=l2, threads=usable_cores())
    raise UserError(f"no target suits this {platform.machine()} CPU; choose one with --target")


def _native_gpu() -> Target:
    try:
        device = Device()
    except UserError as error:
        raise UserError(
            f"the target cuda means this machine's GPU, but {error}\n"
            "help: to build for another machine, name its GPU's compute capability: "
            "--target cuda-sm90 for 9.0"
        ) from None
    device.close()
    if not (name := fitting_target(device.capability)):
        raise UserError(f"no target suits this sm_{device.capability} GPU; use --target native")
    return replace(TARGETS[name], name="cuda", processors=device.processors)


def _cache_bytes(index: int) -> int | None:
    """Many Arm boards do not say."""
    size = Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size")
    return int(size.read_text().strip().removesuffix("K")) * KIB if size.exists() else None
