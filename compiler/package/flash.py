"""What fills a device's flash, and the budget for it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from compiler.codegen.c.measuring import COMMAND_VARIABLE, Sizes, measure
from compiler.codegen.c.weights import Weights
from compiler.package.tables import tensor_bytes
from compiler.units import show_bytes
from runtime.artifact import Artifact, Learned, Meta
from runtime.errors import UserError

_LAYERS_NAMED = 3


@dataclass(frozen=True)
class Flash:
    """Of an artifact for target c, in a program that makes every call."""

    meta: Meta
    files: Mapping[str, bytes]
    learned: Learned

    @staticmethod
    def of(artifact: Artifact) -> Flash | None:
        """None for other targets, and for the C of format 1."""
        has_flash = "extents" in artifact.meta["program"]
        return Flash(artifact.meta, artifact.files, artifact.learned) if has_flash else None

    @property
    def total(self) -> int:
        return sum(self._parts.values())

    @property
    def is_mostly_code_for_speed(self) -> bool:
        sizes = self._sizes
        is_for_speed = sizes.command is not None and "-Os" not in sizes.command.split()
        return is_for_speed and sizes.kernels + sizes.model > sizes.weights

    @property
    def by_layer(self) -> Counter[int | None]:
        """The bytes of each node's tensors."""
        tensors, sizes = self.meta["program"]["tensors"], Counter[int | None]()
        constants = (name for name, tensor in tensors.items() if tensor["home"] != "arena")
        for name in {*constants, *Weights(self.meta, self.learned).initial_sources.values()}:
            sizes[tensors[name]["layer"]] += tensor_bytes(tensors[name])
        return sizes

    @property
    def breakdown(self) -> str:
        parts = (
            f"  {show_bytes(size):>12}  {title}" for title, size in self._parts.items() if size
        )
        if command := self._sizes.command:
            note = f"note: as measured with `{command}`"
        else:
            note = (
                "note: the code's size is Clang's for a Cortex-M4, and leaves out the C library. "
                f"To measure it, install arm-none-eabi-gcc or set {COMMAND_VARIABLE}"
            )
        return "\n".join(
            [f"{show_bytes(self.total)} ({self.total} bytes), filled by", *parts, note]
        )

    @cached_property
    def _sizes(self) -> Sizes:
        return measure(self.files)

    @property
    def _parts(self) -> dict[str, int]:
        extents, sizes = self.meta["program"]["extents"], self._sizes
        return {
            "frozen parameters, folded norms and tables": extents["flash"],
            "frozen tensors that only `get` and `save` read": extents["unread"],
            "first values and scales": sizes.weights - sum(extents.values()),
            "kernels": sizes.kernels,
            "the calls, and the names of tensors": sizes.model,
            "routines of the C library": sizes.library,
        }


def require_flash(budget: int | None, artifact: Artifact) -> None:
    """Other targets have no flash, so one spec can train on a CPU and then go to a device."""
    meta, flash = artifact.meta, Flash.of(artifact)
    if not (budget and flash) or flash.total <= budget:
        return
    sizes = [(number, size) for number, size in flash.by_layer.most_common() if number is not None]
    largest = ", ".join(
        f"{meta['layers'][number]['path']} ({show_bytes(size)})"
        for number, size in sizes[:_LAYERS_NAMED]
    )
    remedies = [f"give `--flash {-(-flash.total // 1024)}KiB` or more"]
    has_matrices = any(len(one["shape"]) > 1 and not one["trained"] for one in meta["parameters"])
    if has_matrices and meta["frozen"] != "int4":
        remedies.append(f"set `frozen = {'int4' if meta['frozen'] == 'int8' else 'int8'}`")
    if flash.is_mostly_code_for_speed:
        remedies.append(f"compile with -Os, and put that command in {COMMAND_VARIABLE}")
    if meta["training"]:
        remedies += ["train fewer parameters with `update`", "build with --predict-only"]
    raise UserError(
        f"the model cannot fit in {show_bytes(budget)} of flash: it takes {flash.breakdown}\n"
        + f"note: the largest layers are {largest}\n" * bool(largest)
        + f"help: {', or '.join(remedies)}"
    )
