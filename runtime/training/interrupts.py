"""Holds Ctrl-C and its kin back until training reaches a point where it can save."""

from __future__ import annotations

import errno
import os
import signal
import threading
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupts:
    """Within the block a signal only sets `received`, but a second Ctrl-C acts at once.

    Other repeats mean nothing: `timeout` sends each signal twice, and so does mpiexec, which
    deals with a second Ctrl-C itself.
    """

    def __init__(self, under_mpi: bool = False) -> None:
        self._under_mpi = under_mpi
        self.received = 0  # the signal's number
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                # `nohup` ignores SIGHUP; None is a handler from C, which could not be put back.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def deliver(self) -> None:
        """After the block, let the signal do what it would have done."""
        if self.received == signal.SIGPIPE:  # which Python ignores, and raises this in place of
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))
        if self.received:
            signal.raise_signal(self.received)

    def _receive(self, number: int, frame: object) -> None:
        self.received = number
        if number == signal.SIGINT and not self._under_mpi:
            signal.signal(number, self._handlers[number])
