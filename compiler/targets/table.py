"""The machines that an artifact can be built for, as data."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from runtime.executors.cuda_architectures import ARCHITECTURES, target_name
from runtime.executors.host import cpu_features

KIB = 1024


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    cpu: str  # as LLVM names it
    features: tuple[str, ...]  # that the code needs, as Linux names them
    lanes: int  # floats in a vector
    registers: int  # for vectors
    l1: int = 32 * KIB  # bytes of data cache for each core
    l2: int = 512 * KIB
    threads: int = 4  # whose scratch memory a memory budget pays for
    attributes: tuple[str, ...] = ()  # LLVM's, beyond what `cpu` implies
    backend: Literal["cpu", "c", "cuda"] = "cpu"
    processors: int = 1  # a GPU's multiprocessors, which its grids should fill

    @property
    def bfloat16(self) -> bool:
        """Whether products are taken in bfloat16."""
        return _BFLOAT16 in self.features

    def takes_pairs(self, *widths: int) -> bool:
        """Whether a product of so many channels is in bfloat16, whose pairs take whole vectors."""
        return self.bfloat16 and min(widths) > self.lanes // 2

    def with_bfloat16(self) -> Target | None:
        """None if its CPU has no instructions for that."""
        is_here = self.name == "native" and self.lanes == 16 and _BFLOAT16 in cpu_features()
        if not (is_here or self.bfloat16 or "+avx512bf16" in self.attributes):
            return None
        features, attributes = {*self.features, _BFLOAT16}, {*self.attributes, "+avx512bf16"}
        return replace(self, features=tuple(sorted(features)), attributes=tuple(sorted(attributes)))

    @property
    def is_microcontroller(self) -> bool:
        """Whether its code should suit one: an instruction at a time, little RAM, slow float64."""
        return self.backend == "c"

    @property
    def has_fast_tf32(self) -> bool:
        """Whether three products on a GPU's tensor cores cost less than one on its other cores."""
        return self.cpu in ("sm_80", "sm_90", "sm_100", "sm_103")

    @property
    def architecture(self) -> str:
        return self.triple.split("-")[0]

    def describe(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self)))  # type: ignore[no-any-return]


_BFLOAT16 = "avx512_bf16"
_X86 = "x86_64-unknown-linux-gnu"
_CUDA = "nvptx64-nvidia-cuda"
_V2 = ("cx16", "popcnt", "sse4_1", "sse4_2", "ssse3")
_V3 = (*_V2, "abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")


def _gpu(architecture: int) -> Target:
    name, cpu, count = target_name(architecture), f"sm_{architecture}", ARCHITECTURES[architecture]
    return Target(name, _CUDA, cpu, (), 32, 255, threads=1, backend="cuda", processors=count)


# Within an architecture, the most capable comes first.
TARGETS = {
    target.name: target
    for target in (
        Target("x86-64-v4", _X86, "x86-64-v4", _V4, lanes=16, registers=32, l2=1024 * KIB),
        Target("x86-64-v3", _X86, "x86-64-v3", _V3, lanes=8, registers=16),
        Target("x86-64-v2", _X86, "x86-64-v2", _V2, lanes=4, registers=16, l2=256 * KIB),
        Target("aarch64", "aarch64-unknown-linux-gnu", "generic", (), lanes=4, registers=32),
        # A Cortex-M4F's or M7's registers. The small caches keep scratch memory small.
        Target("c", "c99", "any", (), 1, 32, l1=4 * KIB, l2=16 * KIB, threads=1, backend="c"),
        *map(_gpu, ARCHITECTURES),
    )
}
