"""Which GPUs run which cubins. Both are named by compute capability: 86 stands for 8.6."""

from __future__ import annotations

# Those that there is a target for, each with the multiprocessors of a common GPU of its kind.
ARCHITECTURES = {
    75: 40,  # T4
    80: 108,  # A100
    86: 82,  # RTX 3090
    87: 16,  # Jetson AGX Orin
    88: 12,
    89: 128,  # RTX 4090
    90: 132,  # H100
    100: 148,  # B200
    103: 148,
    110: 20,  # Jetson AGX Thor
    120: 170,  # RTX 5090
    121: 48,  # GB10
}
_TEGRA = frozenset({87, 88, 101, 110})


def can_run(capability: int, architecture: int) -> bool:
    """A cubin also runs on later GPUs of its generation, unless either is for a Tegra chip."""
    if _TEGRA & {capability, architecture}:
        return capability == architecture
    return capability // 10 == architecture // 10 and capability >= architecture


def target_name(architecture: int) -> str:
    return f"cuda-sm{architecture}"


def fitting_target(capability: int) -> str | None:
    """The name of the newest target that a GPU runs, if it runs any."""
    runnable = [one for one in ARCHITECTURES if can_run(capability, one)]
    return target_name(max(runnable)) if runnable else None
