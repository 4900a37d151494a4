"""What the pipeline needs from a back end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from compiler.kernels.frame import Routine
from compiler.optimise.graph import Value
from compiler.optimise.kernel import Kernel
from compiler.plan.program import Program
from compiler.targets import Target


class Code(NamedTuple):
    files: dict[str, bytes]  # by their path in the artifact
    program: dict[str, Any]  # what its executor reads in meta.json


@dataclass(frozen=True)
class Backend(ABC):
    """Supplies loop structure and packaging. Arithmetic, fusion and the plan are shared."""

    target: Target

    has_caches: ClassVar[bool] = False  # it can run the entry that decodes
    # Whether its code is called only by the runtime, which can cut a batch into pieces.
    runs_pieces: ClassVar[bool] = False
    keeps_fronts: ClassVar[bool] = False  # a run can keep a frozen front's results
    runs_loops: ClassVar[bool] = False  # around kernels, for bands of rows and tiles of channels
    program_type: ClassVar[type[Program]] = Program  # which says where tensors lie

    @property
    def guard(self) -> int:
        """Bytes to leave unused after each tensor."""
        return 0

    @abstractmethod
    def generate(self, kernel: Kernel, slots: Mapping[Value, int]) -> Routine: ...

    @abstractmethod
    def show(self, program: Program, stage: str) -> str:
        """For the stages "tir", "llvm" and "asm"."""

    @abstractmethod
    def build(self, program: Program, description: Mapping[str, Any]) -> Code:
        """`description` is the part of meta.json that the spec alone decides."""
