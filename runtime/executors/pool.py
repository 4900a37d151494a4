"""Loads a compiled library, and lends it threads to run on."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path
from threading import Thread
from typing import Any

from runtime.executors.repeat import Copy, table_of

SEMAPHORE_OFFSET = 128  # within a thread's header
# Words of 64 bits in the first thread's header: how many headers there are, the bytes of scratch
# memory after them if a budget limits those, and the address of an `Observer`.
SETTINGS, SETTINGS_OFFSET = ("capacity", "room", "observer"), 96
Observer = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_int)
_STOP = -1
LEAST_BYTES_FOR_HUGE_PAGES = 4 * 2**20


def needed_bytes(program: Mapping[str, Any], threads: int) -> int:
    """In format 1 a thread's `bytes` hold its scratch memory too."""
    layout = program["threads"]
    scratch = min(threads * layout.get("scratch", 0), layout.get("room") or inf)
    return int(layout["offset"] + threads * layout["bytes"] + scratch + program["overread"])


class Pool:
    """The model's one block of memory, and workers that spend their lives in compiled code."""

    def __init__(self, library: Path, program: Mapping[str, Any], threads: int) -> None:
        self.threads = threads
        self._layout = program["threads"]
        size = needed_bytes(program, threads)
        # Anonymous pages start as zeros, cost nothing until touched, and a fork gets its own.
        self.memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self.choose_pages(0, size, are_huge=True)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self._base = ctypes.c_void_p(self._address)
        self._library = ctypes.CDLL(str(library.resolve()))
        self._run = self._library.tvmnet_run
        self._run.restype = None
        self._pixels = self._library.tvmnet_pixels
        self._pixels.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int
        self._process: int | None = None
        self._settings = (ctypes.c_int64 * len(SETTINGS)).from_address(
            self._address + self._layout["offset"] + SETTINGS_OFFSET
        )
        self._settings[:2] = [threads, self._layout.get("room") or 0]

    def choose_pages(self, offset: int, size: int, are_huge: bool) -> None:
        """Huge pages are quicker, but one write makes all of one resident."""
        if size >= LEAST_BYTES_FOR_HUGE_PAGES:
            advice = mmap.MADV_HUGEPAGE if are_huge else mmap.MADV_NOHUGEPAGE
            with suppress(OSError):  # a kernel may be built without them
                self.memory.madvise(advice, offset - offset % mmap.PAGESIZE, size)

    def release(self, start: int, stop: int) -> None:
        """Give back the whole pages between two offsets, which then read as zeros."""
        first, last = -(-start // mmap.PAGESIZE), stop // mmap.PAGESIZE
        if first < last:
            size = (last - first) * mmap.PAGESIZE
            self.memory.madvise(mmap.MADV_DONTNEED, first * mmap.PAGESIZE, size)

    def run(self, entry: int, threads: int) -> None:
        if threads > 1 and self._process != os.getpid():
            self._start()
        self._run(self._base, entry, threads)

    def repeat(
        self, inward: Sequence[Copy], outward: Sequence[Copy], entry: int, threads: int
    ) -> None:
        """Run an entry once for each part of the arrays."""
        if threads > 1 and self._process != os.getpid():
            self._start()
        table = table_of([*inward, *outward], self._address)
        counts = len(inward), len(outward), len(inward[0].edges) - 1
        self._library.tvmnet_repeat(self._base, entry, threads, table.ctypes, *counts)

    @contextmanager
    def observed(self, observer: Callable[[int, int], None]) -> Iterator[None]:
        """Have the calling thread run every thread's tasks, in order. Before each, the observer
        gets the stage's first launch and the task's owner; after a stage, -1 for the owner.
        """
        callback = Observer(observer)
        self._settings[2] = ctypes.cast(callback, ctypes.c_void_p).value or 0
        try:
            yield
        finally:
            self._settings[2] = 0

    def widen_pixels(self, floats: int, pixels: int, count: int) -> None:
        """The first two are offsets."""
        self._pixels(self._address + floats, self._address + pixels, count)

    def close(self) -> None:
        if self._process == os.getpid():
            self._process = None
            self._run(self._base, _STOP, self.threads)

    def _start(self) -> None:
        """On first use, and again after a fork, which only the forking thread survives."""
        for thread in range(1, self.threads):
            header = self._address + self._layout["offset"] + thread * self._layout["bytes"]
            ctypes.CDLL(None).sem_init(ctypes.c_void_p(header + SEMAPHORE_OFFSET), 0, 0)
            Thread(target=self._serve, args=(thread,), name="tvmnet", daemon=True).start()
        self._process = os.getpid()

    def _serve(self, thread: int) -> None:
        self._library.tvmnet_serve(self._base, thread)
