"""Arrays and texts that grow a piece at a time, and move to disk when they are large."""

from __future__ import annotations

from collections.abc import Iterable
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from runtime.data.slots import Array

_MOST_BYTES = 1 << 27  # in memory


class Spool:
    """Its file has no name, so that nothing is left of it however the process ends."""

    def __init__(self, dtype: type[np.generic], *shape: int) -> None:
        """`shape` is that of one row."""
        self._dtype, self._shape, self._rows = dtype, shape, 0
        self._memory = bytearray()
        self._file: IO[bytes] | None = None

    def append(self, rows: Array) -> None:
        contents = np.ascontiguousarray(rows, self._dtype).ravel().data
        self._rows += len(rows)
        if self._file is None and len(self._memory) + contents.nbytes > _MOST_BYTES:
            self._file = TemporaryFile()  # noqa: SIM115, since `finish` closes it
            self._file.write(self._memory)
            self._memory.clear()
        if self._file:
            self._file.write(contents)
        else:
            self._memory += contents

    def finish(self) -> Array:
        shape = (self._rows, *self._shape)
        if self._file is None:
            return np.frombuffer(self._memory, self._dtype).reshape(shape)
        with self._file as file:
            file.flush()
            return np.asarray(np.memmap(file, self._dtype, "r", shape=shape))


class Strings:
    """Texts by index, which lie end to end."""

    def __init__(self, pieces: Iterable[Iterable[str]]) -> None:
        contents, sizes = Spool(np.uint8), Spool(np.int64)
        sizes.append(np.zeros(1))
        for piece in pieces:
            encoded = [text.encode(errors="backslashreplace") for text in piece]
            contents.append(np.frombuffer(b"".join(encoded), np.uint8))
            sizes.append(np.fromiter(map(len, encoded), np.int64, len(encoded)))
        self._contents, self._starts = contents.finish().data, np.cumsum(sizes.finish())

    def __getitem__(self, index: int) -> str:
        return str(self._contents[self._starts[index] : self._starts[index + 1]], "utf-8")
