"""Drives a run: shows it, saves it now and then, and stops it safely."""

from __future__ import annotations

import ctypes
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import inf
from time import monotonic
from typing import Any, TypeAlias

import numpy as np

from runtime.errors import NonFiniteError
from runtime.store import Save
from runtime.training.interrupts import Interrupts
from runtime.training.progress import Progress
from runtime.training.rollback import require_finite, roll_back, sound_snapshot
from runtime.training.run import CallerError, Record, Run

# It is given each epoch's record, and returns True to end the run.
Callback: TypeAlias = Callable[[dict[str, Any]], object]

# By default a run saves this many seconds after its last save, or sooner as an epoch ends,
_SECONDS_BETWEEN_SAVES = 30.0
_SECONDS_BETWEEN_EPOCH_SAVES = 1.0
# unless saving would then take more than this share of the time.
_SAVING_SHARE = 0.01
_BYTES_IN_SECOND = 1e9  # at which a snapshot is set aside, until one has been timed


class Supervisor:
    """Without `save`, snapshots are only set aside, to recover from a non-finite step."""

    def __init__(
        self, run: Run, progress: Progress, save: Save | None, save_every: float | None = None
    ) -> None:
        self._run, self._progress, self._save, self._save_every = run, progress, save, save_every
        _return_freed_memory()
        run.start()
        self._sound = sound_snapshot(run)
        self._saved_at: tuple[int, int] | None = None
        # A save after the first epoch is promised. A snapshot of a large state can wait.
        memory = run.engine.meta["memory"]
        cost = 0.0 if save else (memory["params"] + memory["optimizer"]) / _BYTES_IN_SECOND
        self._schedule(cost)
        if save_every is None and cost < _SAVING_SHARE * _SECONDS_BETWEEN_EPOCH_SAVES:
            self._due_at_epoch_end = 0.0

    def train(self, interrupts: Interrupts, callbacks: Sequence[Callback] = ()) -> None:
        """Train until the run finishes, a signal comes or a caller's code fails. It is saved."""
        failure = None
        try:
            with self._guarded(), self._progress:
                self._work(interrupts, callbacks)
        except CallerError as caught:
            failure = caught.error
        self._leave()
        if failure:
            raise failure

    def _leave(self) -> None:
        run = self._run
        if not run.is_finished:
            with self._guarded():
                self._checkpoint()
            run.engine.restore(self._sound)
            return
        with self._guarded():
            require_finite(run.snapshot())
        self._end()
        self._progress.ended(run.scores_if_worse(), can_revert=self._save is not None)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except NonFiniteError as fault:
            explanation = roll_back(self._run, self._sound, fault)
            self._end()
            raise NonFiniteError(explanation) from None

    def _work(self, interrupts: Interrupts, callbacks: Sequence[Callback]) -> None:
        run, progress, position = self._run, self._progress, self._run.position
        agree, last = run.engine.ranks.greatest, monotonic()
        for record in run.work(lambda: 1 if monotonic() >= self._due else inf):
            now = monotonic()
            position.seconds += now - last
            last = now
            # Ranks have their own clocks and signals, but must save and stop at the same batch.
            is_due, received = agree(
                now >= (self._due_at_epoch_end if record else self._due), interrupts.received
            )
            if is_due and not run.is_finished:
                self._checkpoint()
            if record:
                progress.epoch_ended(record)
                if progress.is_unheard and not interrupts.received:
                    interrupts.received = signal.SIGPIPE
                if callbacks:
                    self._call(callbacks, record)
                    last = monotonic()
            elif now >= progress.due:
                progress.refresh(now)
            if received:
                interrupts.received = received
                return

    def _call(self, callbacks: Sequence[Callback], record: Record) -> None:
        self._run.show_history()
        for callback in callbacks:
            try:
                answer = callback(dict(record))
            except BaseException as error:
                raise CallerError(error) from None
            # Not any true value, such as the count that `file.write` returns.
            self._run.is_stopped |= answer is True or answer is np.True_

    def _checkpoint(self) -> None:
        place = (self._run.position.done, self._run.epochs_done)
        if place == self._saved_at:
            return
        started = monotonic()
        self._sound = sound_snapshot(self._run, self._save)
        self._saved_at = place
        self._schedule(cost=monotonic() - started)

    def _schedule(self, cost: float) -> None:
        now = monotonic()
        if self._save_every is not None:
            self._due = self._due_at_epoch_end = now + self._save_every
            return
        least = cost / _SAVING_SHARE
        self._due = now + max(least, _SECONDS_BETWEEN_SAVES)
        self._due_at_epoch_end = now + max(least, _SECONDS_BETWEEN_EPOCH_SAVES)

    def _end(self) -> None:
        final = self._run.end()
        if self._save:
            self._save(final, self._run.is_resumed)


def _return_freed_memory() -> None:
    """glibc would keep what reading the data took, such as a tokenizer, beside the step's own."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
