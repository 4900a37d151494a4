"""Loop structure for CPUs. Every thread runs every kernel, on its own share of the work."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from compiler.kernels.cpu.attention import attend, attend_back
from compiler.kernels.cpu.convolve import convolve
from compiler.kernels.cpu.epilogue import combine_reductions
from compiler.kernels.cpu.matmul import batched_product
from compiler.kernels.cpu.recurrence import recur, recur_back
from compiler.kernels.cpu.sweep import add_rows, sweep
from compiler.kernels.cpu.team import Team
from compiler.kernels.cpu.weight_gradient import weight_gradient
from compiler.kernels.frame import Routine
from compiler.optimise.graph import Value
from compiler.optimise.kernel import Kernel
from compiler.primitives.contraction import (
    Attend,
    AttendBack,
    Convolve,
    ConvolveTransposed,
    WeightGradient,
)
from compiler.primitives.matmul import BatchedProduct
from compiler.primitives.movement import AddRows
from compiler.primitives.recurrence import Recur, RecurBack
from compiler.targets import Target

_GENERATORS: dict[type, Callable[[Team], None]] = {
    Convolve: convolve,
    ConvolveTransposed: convolve,
    WeightGradient: weight_gradient,
    BatchedProduct: batched_product,
    Attend: attend,
    AttendBack: attend_back,
    Recur: recur,
    RecurBack: recur_back,
    AddRows: add_rows,
}


def generate(kernel: Kernel, slots: Mapping[Value, int], target: Target) -> Routine:
    team = Team(kernel, slots, target)
    _GENERATORS.get(type(kernel.anchor and kernel.anchor.primitive), sweep)(team)
    combine_reductions(team)
    return Routine(kernel.name, tuple(team.subroutines), team.scratch_bytes, team.overread)
