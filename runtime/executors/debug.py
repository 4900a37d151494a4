"""Runs kernel by kernel: times each layer, names the first to yield a NaN, and watches memory."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.errors import NonFiniteError
from runtime.executors.base import LOSS, Entry
from runtime.executors.static import StaticExecutor

# Fills a buffer before it is written, and the gap after it. As a float it is a NaN, so a kernel
# that reads what nobody wrote spoils the results. Arithmetic on numbers never makes this NaN.
_POISON = 0xFF


class DebugExecutor(StaticExecutor):
    def __init__(self, directory: Path, meta: Mapping[str, Any], threads: int | None) -> None:
        super().__init__(directory, meta, threads)
        self._bytes = np.frombuffer(self.pool.memory, np.uint8)
        # For each entry, the seconds that each kernel has taken in all.
        self.seconds = {
            name: [0.0] * len(entry["launches"]) for name, entry in self.program["entries"].items()
        }
        self.calls: Counter[str] = Counter()

    def _call(self, entry: Entry, number: int, threads: int) -> None:
        self.calls[entry] += 1
        for position, launch in enumerate(self.program["entries"][entry]["launches"]):
            for write in launch["writes"]:
                self._guard(write)[...] = _POISON
                if write["is_new"]:
                    self._contents(write)[...] = _POISON
            started = perf_counter()
            self.pool.run(number + position, threads)
            self.seconds[entry][position] += perf_counter() - started
            for write in launch["writes"]:
                self._check(launch, write)

    def _check(self, launch: Mapping[str, Any], write: Mapping[str, Any]) -> None:
        where = f"the {launch['phase']} pass of {_title(launch)} (kernel {launch['kernel']})"
        if (self._guard(write) != _POISON).any():
            raise AssertionError(f"{where} wrote past the end of a buffer")
        # A batch whose targets are all ignored has a loss of NaN, as in PyTorch.
        if write["is_float"] and write["name"] != LOSS:
            contents = self._contents(write)
            if (contents.view(np.int32)[np.isnan(contents.view(np.float32))] != -1).any():
                raise NonFiniteError(f"the first NaN came from {where}")

    def _contents(self, write: Mapping[str, Any]) -> NDArray[Any]:
        return self._bytes[write["offset"] :][: write["bytes"]]

    def _guard(self, write: Mapping[str, Any]) -> NDArray[Any]:
        return self._bytes[write["offset"] + write["bytes"] :][: self.program["guard"]]

    def report(self) -> str:
        """The mean time of each layer, fused neighbours included, for each entry that has run."""
        lines = []
        for entry, calls in self.calls.items():
            layers: dict[str, float] = {}
            launches = self.program["entries"][entry]["launches"]
            for launch, seconds in zip(launches, self.seconds[entry], strict=True):
                layers[_title(launch)] = layers.get(_title(launch), 0) + seconds / calls
            total, width = sum(layers.values()), max(map(len, layers))
            lines.append(f"{entry}: {total * 1e3:.3f} ms, mean of {calls} calls")
            lines += (
                f"  {title:{width}} {own * 1e3:9.3f} ms {own / total:6.1%}"
                for title, own in layers.items()
            )
        return "".join(f"{line}\n" for line in lines)

    def close(self) -> None:
        sys.stderr.write(self.report())
        super().close()


def _title(launch: Mapping[str, Any]) -> str:
    return f"layer {launch['layer']}" if launch["layer"] else "the loss and optimizer"
