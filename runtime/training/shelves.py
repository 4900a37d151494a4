"""Room for what a run keeps: in memory, and then on disk. Neither file has a name."""

from __future__ import annotations

import os
import shutil
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile, gettempdir

from runtime.executors.host import available_memory

_SHARE_OF_MEMORY = 1 / 4  # of what is available, where there is no budget
_SHARE_OF_DISK = 1 / 2  # of what is free beyond the room for saves


class Shelf:
    """A file that only grows. It is read by copying, so none of it counts as the process's own."""

    def __init__(self, room: float, folder: Path | None) -> None:
        """With no folder, it lies in memory."""
        self.room, self.folder, self.used = room, folder, 0
        self.failure: str | None = None  # why it has refused something
        self._descriptor: int | None = None

    def put(self, parts: Sequence[memoryview]) -> int | None:
        """Where the buffers now lie end to end, or None if there is no room."""
        size, start = sum(map(len, parts)), self.used
        if self.failure or start + size > self.room:
            self.failure = self.failure or "there is too little room"
            return None
        try:
            if os.pwritev(self._open(), parts, start) < size:
                raise OSError(0, "there is too little room")
        except OSError as error:
            self.failure = str(error.strerror).lower()
            self._give_up()
            return None
        self.used += size
        return start

    def get(self, start: int, size: int) -> bytes:
        return os.pread(self._open(), size, start)

    def _give_up(self) -> None:
        """The disk or a quota is full after all, and a save needs the room more."""
        self.used = 0
        if self._descriptor is not None:
            self._close()
            self._descriptor = None

    def _open(self) -> int:
        if self._descriptor is None:
            if self.folder:
                with TemporaryFile(dir=self.folder) as file:
                    self._descriptor = os.dup(file.fileno())
            else:
                self._descriptor = os.memfd_create("tvmnet")
            self._close = weakref.finalize(self, os.close, self._descriptor)
        return self._descriptor


def shelves(spare: float, directory: Path, for_saves: int, ranks: int) -> tuple[Shelf, Shelf]:
    """In memory and on disk. `spare` is what a budget leaves. The ranks may share a machine."""
    memory = available_memory() * _SHARE_OF_MEMORY / ranks
    folder, free = directory if os.access(directory, os.W_OK) else Path(gettempdir()), 0
    with suppress(OSError):
        free = shutil.disk_usage(folder).free
    disk = (free - for_saves) * _SHARE_OF_DISK / ranks
    return Shelf(min(spare, memory), None), Shelf(disk, folder)
