"""Ranks that are MPI processes. Importing this starts MPI."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from mpi4py import MPI
from mpi4py.run import set_abort_status
from numpy.typing import NDArray

from runtime.errors import MISTAKE_STATUS, NonFiniteError, UserError
from runtime.executors.host import usable_cores
from runtime.parallel.ranks import Ranks, Result


class MpiRanks(Ranks):
    def __init__(self, launched: int | None, least: int) -> None:
        """How many processes were launched, if the launcher says; and how many at least."""
        self._world = MPI.COMM_WORLD
        self.rank, self.size = self._world.rank, self._world.size
        self._shared_fault: BaseException | None = None
        if self.size != (launched or max(least, self.size)):
            raise UserError(
                f"{launched or f'{least} or more'} processes were launched, "
                f"but MPI has joined {self.size}\n"
                "help: use the mpiexec of the MPI library that mpi4py loads, "
                "or the `srun --mpi` that it was built for"
            )

    def threads(self) -> int:
        machine, cores = MPI.Get_processor_name(), os.sched_getaffinity(0)
        places = self._world.allgather((machine, cores))
        sharing = sum(other == machine and bool(cores & theirs) for other, theirs in places)
        # The count sets the order of sums, so with equal counts the ranks' weights stay equal.
        return int(self._world.allreduce(max(1, usable_cores() // sharing), MPI.MIN))

    def add_up(self, array: NDArray[Any]) -> None:
        self._world.Allreduce(MPI.IN_PLACE, array)

    def follow_leader(self, array: NDArray[Any]) -> None:
        self._world.Bcast(array)

    def greatest(self, *numbers: int) -> tuple[int, ...]:
        array = np.array(numbers, np.int64)
        self._world.Allreduce(MPI.IN_PLACE, array, MPI.MAX)
        return tuple(array.tolist())

    def gather(self, own: Result) -> list[Result]:
        return self._world.allgather(own)

    def require_same(self, what: str, value: object) -> None:
        leaders = self._world.bcast(value)
        with self.together():
            if value != leaders:
                raise UserError(f"not the same {what} as rank 0 was given")

    def on_leader(self, work: Callable[[], Result]) -> Result:
        with self.together():
            own = work() if self.is_leader else None
        result: Result = self._world.bcast(own)
        return result

    @contextmanager
    def together(self) -> Iterator[None]:
        own = None
        try:
            yield
        except (UserError, OSError, ModuleNotFoundError) as error:
            own = error
        messages = self._world.allgather(None if own is None else str(own))
        for rank, message in enumerate(messages):
            if message is not None:
                self._shared_fault = (
                    own if rank == self.rank else UserError(f"rank {rank}: {message}")
                )
                assert self._shared_fault
                raise self._shared_fault

    @contextmanager
    def job(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # Every rank sees the same sums, and so the same non-finite ones.
            if error is not self._shared_fault and not isinstance(error, NonFiniteError):
                # After the error has been printed, as the process exits.
                set_abort_status(MISTAKE_STATUS if isinstance(error, UserError) else 1)
            elif not self.is_leader:
                raise SystemExit(MISTAKE_STATUS) from None
            raise
