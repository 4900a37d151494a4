"""Loop structure for CPUs. Each subroutine does one task: a part of one thread's share."""

from __future__ import annotations

from collections.abc import Mapping

from compiler.kernels.cpu.attention import attend
from compiler.kernels.cpu.attention_back import attend_back
from compiler.kernels.cpu.cached_attention import attend_cached
from compiler.kernels.cpu.convolve import convolve
from compiler.kernels.cpu.deep_product import deep_product, is_deep
from compiler.kernels.cpu.depthwise import depthwise
from compiler.kernels.cpu.epilogue import combine_reductions
from compiler.kernels.cpu.head import pool_scores
from compiler.kernels.cpu.head_back import pool_scores_back
from compiler.kernels.cpu.interleave import interleave
from compiler.kernels.cpu.matmul import batched_product
from compiler.kernels.cpu.recurrence import recur
from compiler.kernels.cpu.sort import sort_by_digit
from compiler.kernels.cpu.sorted_rows import add_sorted_rows
from compiler.kernels.cpu.spectrogram import spectrogram
from compiler.kernels.cpu.sweep import sweep
from compiler.kernels.cpu.team import Team
from compiler.kernels.cpu.weight_gradient import weight_gradient
from compiler.kernels.frame import Routine
from compiler.kernels.generators import Generators
from compiler.kernels.starts import write_starts
from compiler.optimise.graph import Value
from compiler.optimise.join_gradients import is_small_depthwise
from compiler.optimise.kernel import Kernel
from compiler.primitives.cached import AttendCached, RecurCached
from compiler.primitives.contraction import DepthwiseBack, ProductSum
from compiler.primitives.head import PoolScores, PoolScoresBack
from compiler.primitives.movement import Transpose
from compiler.primitives.sorted_rows import AddSortedRows, SortByDigit
from compiler.targets import Target


def _starts(team: Team) -> None:
    with team.subroutine(is_solo=True) as worker:
        write_starts(worker)


def _convolve(team: Team) -> None:
    if is_small_depthwise(team.anchor, team.target):
        depthwise(team)
    elif is_deep(team.anchor, team.target):
        deep_product(team)
    else:
        convolve(team)


_GENERATORS = Generators(
    convolve=_convolve,
    weight_gradient=weight_gradient,
    batched_product=batched_product,
    attend=attend,
    attend_back=attend_back,
    recur=recur,
    spectrogram=spectrogram,
    sum_axes=sweep,
    starts=_starts,
    sweep=sweep,
    own={
        ProductSum: convolve,
        DepthwiseBack: depthwise,
        Transpose: interleave,
        SortByDigit: sort_by_digit,
        AddSortedRows: add_sorted_rows,
        PoolScores: pool_scores,
        PoolScoresBack: pool_scores_back,
        AttendCached: attend_cached,
        RecurCached: recur,
    },
)


def generate(kernel: Kernel, slots: Mapping[Value, int], target: Target) -> Routine:
    team = Team(kernel, slots, target)
    _GENERATORS.write(team)
    combine_reductions(team)
    return team.routine()
