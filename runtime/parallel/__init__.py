"""Data-parallel training. The training loop is written for `Ranks`, of which there may be one."""

from __future__ import annotations

import os
from functools import cache

from runtime.parallel.ranks import Ranks

__all__ = ["Ranks", "launched_ranks"]

# How many processes were launched, as MPICH and Slurm tell it, and as Open MPI does.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
# PMIx gives each process only its rank. Without that, Slurm's count may be of unrelated tasks.
_PMIX_RANK, _SLURM_SIZE = "PMIX_RANK", "SLURM_STEP_NUM_TASKS"


@cache
def launched_ranks() -> Ranks:
    """The processes that mpiexec or srun started with this one, or else this one alone."""
    launched = _launched_count()
    if launched == 1:
        return Ranks()
    from runtime.parallel.mpi import MpiRanks

    return MpiRanks(launched, int(os.environ.get(_PMIX_RANK, 0)) + 1)


def _launched_count() -> int | None:
    """None if only MPI can tell."""
    if sizes := [int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ]:
        return max(sizes)
    if _PMIX_RANK not in os.environ:
        return 1
    return int(os.environ[_SLURM_SIZE]) if _SLURM_SIZE in os.environ else None
