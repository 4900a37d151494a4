"""Loop structure for GPUs. Each subroutine of a kernel is one launch of a grid of thread blocks.

Threads meet only in shuffles and at barriers, and every sum has a fixed order, so results
are the same from run to run.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from compiler.kernels.frame import Routine
from compiler.kernels.gpu.attention import attend, attend_back
from compiler.kernels.gpu.block import Grids
from compiler.kernels.gpu.combine import combine
from compiler.kernels.gpu.convolve import convolve
from compiler.kernels.gpu.matmul import batched_product
from compiler.kernels.gpu.recurrence import recur, recur_back
from compiler.kernels.gpu.scatter import add_rows
from compiler.kernels.gpu.sweep import sum_axes, sweep
from compiler.kernels.gpu.weight_gradient import weight_gradient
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
from compiler.primitives.reduction import AxisSum
from compiler.targets import Target

_GENERATORS: dict[type, Callable[[Grids], None]] = {
    Convolve: convolve,
    ConvolveTransposed: convolve,
    WeightGradient: weight_gradient,
    BatchedProduct: batched_product,
    Attend: attend,
    AttendBack: attend_back,
    Recur: recur,
    RecurBack: recur_back,
    AddRows: add_rows,
    AxisSum: sum_axes,
}


def generate(kernel: Kernel, slots: Mapping[Value, int], target: Target) -> Routine:
    grids = Grids(kernel, slots, target)
    _GENERATORS.get(type(kernel.anchor and kernel.anchor.primitive), sweep)(grids)
    if grids.partials:
        combine(grids, grids.partials)
    return grids.routine()
