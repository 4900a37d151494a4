"""Amounts of memory and arithmetic, as people read them."""

from __future__ import annotations

from collections.abc import Sequence


def show_bytes(size: float) -> str:
    return _scaled(size, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def show_flops(flops: float) -> str:
    return _scaled(flops, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"))


def _scaled(amount: float, base: int, units: Sequence[str]) -> str:
    power = max(power for power in range(len(units)) if power == 0 or amount >= base**power)
    return f"{amount / base**power:.{1 if power else 0}f} {units[power]}"
