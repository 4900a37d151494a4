"""Loop structure for GPUs. Each subroutine of a kernel is one launch of a grid of thread blocks.

Threads meet only in shuffles and at barriers, and every sum has a fixed order, so results
are the same from run to run.
"""

from __future__ import annotations

from collections.abc import Mapping

from compiler.kernels.frame import Routine
from compiler.kernels.generators import Generators
from compiler.kernels.gpu.attention import attend, attend_back
from compiler.kernels.gpu.block import WARP, Grids
from compiler.kernels.gpu.combine import combine
from compiler.kernels.gpu.convolve import convolve
from compiler.kernels.gpu.matmul import batched_product
from compiler.kernels.gpu.recurrence import recur
from compiler.kernels.gpu.scatter import add_rows
from compiler.kernels.gpu.spectrogram import spectrogram
from compiler.kernels.gpu.sweep import sum_axes, sweep
from compiler.kernels.gpu.weight_gradient import weight_gradient
from compiler.kernels.starts import write_starts
from compiler.optimise.graph import Value
from compiler.optimise.kernel import Kernel
from compiler.primitives.movement import AddRows
from compiler.targets import Target
from compiler.tir.builder import equal, when


def _starts(grids: Grids) -> None:
    with grids.subroutine([1], WARP) as block:
        for _ in when(equal(block.thread, 0)):
            write_starts(block)


_GENERATORS = Generators(
    convolve=convolve,
    weight_gradient=weight_gradient,
    batched_product=batched_product,
    attend=attend,
    attend_back=attend_back,
    recur=recur,
    spectrogram=spectrogram,
    sum_axes=sum_axes,
    starts=_starts,
    sweep=sweep,
    own={AddRows: add_rows},
)


def generate(kernel: Kernel, slots: Mapping[Value, int], target: Target) -> Routine:
    grids = Grids(kernel, slots, target)
    _GENERATORS.write(grids)
    if grids.partials:
        combine(grids, grids.partials)
    return grids.routine()
