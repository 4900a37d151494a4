"""safetensors files, read and written a block at a time.

The library of that name builds a whole file in memory to write it, and maps one to read it, which
counts against the process just as much.
"""

from __future__ import annotations

import hashlib
import json
import os
import struct
import weakref
from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime.artifact import bfloat16
from runtime.artifact.meta import mismatch
from runtime.artifact.streams import Blocks, Dtype, Shape, Stream, block_shapes
from runtime.errors import ArtifactError

# NumPy has no bfloat16, and holds one as two opaque bytes.
BFLOAT16 = np.dtype("V2")
FLOAT_TYPES: dict[str, np.dtype[Any]] = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": BFLOAT16,
}
_READ_TYPES: dict[str, np.dtype[Any]] = {
    **FLOAT_TYPES,
    "BF16": np.dtype("<u2"),
    "I32": np.dtype("<i4"),
}

_HEADER_LENGTH = struct.Struct("<Q")
_MOST_HEADER_BYTES = 100_000_000  # the format's own limit
_HASHED_AT_ONCE = 2**20
_MOST_SPILLED_TO_MEMORY = 8 * 2**20


class Entry(NamedTuple):
    dtype: str
    shape: Shape
    offset: int

    @property
    def block_dtype(self) -> Dtype:
        """Of what `TensorFile.blocks` gives."""
        return "BF16" if self.dtype == "BF16" else "I32" if self.dtype == "I32" else "F32"


class TensorFile:
    """It stays open, so it reads the same after a later save has replaced or removed it.

    With a `checksum`, the whole file is held against that before any tensor is read.
    """

    def __init__(self, descriptor: int, path: Path, checksum: str | None = None) -> None:
        self._descriptor, self.path, self.checksum = descriptor, path, checksum
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._known_version, self._is_checked = self._version(), False
        try:
            self.entries, self.metadata = self._read_header()
        except (AttributeError, KeyError, RecursionError, TypeError, struct.error) as error:
            raise ValueError("it is not a safetensors file") from error

    @staticmethod
    def open(path: Path, checksum: str | None = None) -> TensorFile:
        """Raises ValueError unless the header describes the rest of the file."""
        return TensorFile(os.open(path, os.O_RDONLY), path, checksum)

    def stream(self, name: str) -> Stream:
        stream = Stream(self.entries[name].shape, lambda: iter(()))
        stream.settle(self, name)
        return stream

    def blocks(self, name: str) -> Blocks:
        self.verify()
        dtype, shape, offset = self.entries[name]
        for part in block_shapes(shape):
            size = prod(part) * _READ_TYPES[dtype].itemsize
            content = os.pread(self._descriptor, size, offset)
            if len(content) < size:
                raise ArtifactError(f"{self.path} was cut short while it was being read")
            offset += size
            block = np.frombuffer(content, _READ_TYPES[dtype]).reshape(part)
            yield as_float32(block) if block.dtype.kind == "f" else block

    def verify(self) -> None:
        if self.checksum is None or (self._is_checked and self.is_untouched):
            return
        version, digest = self._version(), hashlib.sha256()
        for offset in range(0, version[0], _HASHED_AT_ONCE):
            digest.update(os.pread(self._descriptor, _HASHED_AT_ONCE, offset))
        if digest.hexdigest() != self.checksum:
            raise mismatch(self.path)
        self._known_version, self._is_checked = version, True

    def adopt(self, streams: Mapping[str, Stream]) -> None:
        """Become the home of the streams that this file has just been written from."""
        self._known_version, self._is_checked = self._version(), True
        for name, stream in streams.items():
            stream.settle(self, name)

    @property
    def is_untouched(self) -> bool:
        """Whether nothing has written to it since it was opened, or last found sound."""
        return self._known_version == self._version()

    def is_at(self, path: Path) -> bool:
        return path.exists() and os.path.samestat(os.fstat(self._descriptor), path.stat())

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _read_header(self) -> tuple[dict[str, Entry], dict[str, str]]:
        (length,) = _HEADER_LENGTH.unpack(os.pread(self._descriptor, _HEADER_LENGTH.size, 0))
        start, size = _HEADER_LENGTH.size + length, self._version()[0]
        if length > _MOST_HEADER_BYTES or start > size:
            raise ValueError("it is not a safetensors file")
        header = json.loads(os.pread(self._descriptor, length, _HEADER_LENGTH.size))
        metadata, entries = dict(header.pop("__metadata__", None) or {}), {}
        for name, described in header.items():
            dtype, shape = described["dtype"], tuple(described["shape"])
            first, last = described["data_offsets"]
            if not all(type(number) is int and number >= 0 for number in (*shape, first, last)):
                raise ValueError(f"the shape or place of {name} is not valid")
            if dtype in _READ_TYPES and last - first != prod(shape) * _READ_TYPES[dtype].itemsize:
                raise ValueError(f"the size of {name} does not fit its shape")
            if start + last > size:
                raise ValueError("the file is incomplete")
            entries[name] = Entry(dtype, shape, start + first)
        return entries, metadata


def as_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    if values.dtype == BFLOAT16:
        return bfloat16.widen(values.view("<u2"))
    with np.errstate(over="ignore"):  # the infinities are refused, by name, when they are used
        return values.astype(np.float32, copy=False)


def encode(
    streams: Mapping[str, Stream], metadata: Mapping[str, str] | None = None, narrows: bool = False
) -> Iterator[bytes | memoryview]:
    """A file, piece by piece: float32, or if it `narrows`, bfloat16 wherever that is exact."""
    dtypes = {
        name: "I32" if one.dtype == "I32" else "BF16" if narrows and one.fits_bfloat16 else "F32"
        for name, one in streams.items()
    }
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name in sorted(streams):
        shape, dtype = streams[name].shape, dtypes[name]
        span = [end, end := end + prod(shape) * _READ_TYPES[dtype].itemsize]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _HEADER_LENGTH.size)
    yield _HEADER_LENGTH.pack(len(text)) + text
    for name in sorted(streams):
        stream, dtype = streams[name], dtypes[name]
        for block in stream.bfloat16_blocks() if dtype == "BF16" else stream.blocks():
            yield np.ascontiguousarray(block, _READ_TYPES[dtype]).data


def sole_home(streams: Mapping[str, Stream]) -> TensorFile | None:
    """The file that holds these very tensors under these names, and no others."""
    home = next((stream.home for stream in streams.values()), None)
    if home is None or len(home[0].entries) != len(streams):
        return None
    return home[0] if all(one.home == (home[0], name) for name, one in streams.items()) else None


def spill(streams: Mapping[str, Stream], folder: Path) -> None:
    """Give a home to those that have none, in a nameless file that goes when they do."""
    homeless = {name: stream for name, stream in streams.items() if stream.home is None}
    if not homeless:
        return
    size = sum(stream.bytes for stream in homeless.values())
    # The system's temporary folder is the second choice, because it is often in memory.
    place = folder if os.access(folder, os.W_OK) else None
    is_small = size <= _MOST_SPILLED_TO_MEMORY
    try:
        with (
            open(os.memfd_create("tvmnet"), "wb") if is_small else TemporaryFile(dir=place) as file
        ):
            file.writelines(encode(homeless))
            file.flush()
            TensorFile(os.dup(file.fileno()), folder).adopt(homeless)
    except OSError as error:
        raise ArtifactError(
            f"cannot set aside a copy of the model's state ({size / 2**20:,.1f} MiB) in "
            f"{place or 'the temporary folder'}: {error.strerror}"
        ) from error
