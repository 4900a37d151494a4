"""Reads weights that other tools saved, as safetensors or npz, a block at a time."""

from __future__ import annotations

import json
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

import numpy as np

from runtime.artifact import PARAMS, is_artifact
from runtime.artifact.learned import FROZEN, READING_KEY
from runtime.artifact.reader import open_learned, reading
from runtime.artifact.streams import Blocks, Shape, Stream, block_shapes, split, streams_of
from runtime.artifact.tensor_file import BFLOAT16, FLOAT_TYPES, TensorFile, as_float32
from runtime.errors import UserError

_ZIP_MAGIC = b"PK\x03\x04"
_ADVICE = "--params takes safetensors or npz; save a PyTorch model with safetensors.torch.save_file"
_SAFETENSORS_INTEGERS = ("I", "U", "BOOL")  # how their types' names start


@dataclass(frozen=True)
class WeightFile:
    streams: Mapping[str, Stream]
    integers: Mapping[str, str] = field(default_factory=dict)  # counters and the like, by type
    # For tensors that shared their memory, the name that was stored in place of each other one.
    ties: Mapping[str, str] = field(default_factory=dict)
    reading: Mapping[str, Any] | None = None  # of the artifact that wrote it, if that scales data

    def named_for(self, wanted: Collection[str]) -> WeightFile:
        """Without the prefixes of PyTorch's wrappers, unless a model that has `wanted` has them."""
        names = {name: _unwrapped(name, wanted) for name in (*self.streams, *self.integers)}
        if len(set(names.values())) < len(names):
            return self
        ties = {_unwrapped(name, wanted): names[kept] for name, kept in self.ties.items()}
        return WeightFile(
            {names[name]: stream for name, stream in self.streams.items()},
            {names[name]: dtype for name, dtype in self.integers.items()},
            ties,
            self.reading,
        )


def _unwrapped(name: str, wanted: Collection[str]) -> str:
    """torch.compile may wrap any module, and DataParallel wraps the whole."""
    if name not in wanted:
        name = ".".join(part for part in name.split(".") if part != "_orig_mod")
    while name not in wanted and name.startswith("module."):
        name = name.removeprefix("module.")
    return name


def artifact_of(path: Path) -> Path | None:
    """An artifact's own file stands for all its parameters, some of which may lie beside it."""
    folder = path.parent if path.name == PARAMS else path
    return folder if is_artifact(folder) else None


def read_weights(path: Path) -> WeightFile:
    if artifact := artifact_of(path):
        with reading(artifact) as meta:
            if FROZEN in meta["checksums"] or path == artifact:
                streams = streams_of(open_learned(artifact, meta).for_prediction)
                return replace(_read_file(artifact / PARAMS), streams=streams)
    return _read_file(path)


def _read_file(path: Path) -> WeightFile:
    with _reading(path):
        with path.open("rb") as file:
            is_npz = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
        return _read_npz(path) if is_npz else _read_safetensors(path)


def read_safetensors(path: Path) -> WeightFile:
    with _reading(path, "download or save it again"):
        return _read_safetensors(path)


@contextmanager
def _reading(path: Path, advice: str = _ADVICE) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise UserError(f"cannot read weights from {path}: {error}\nhelp: {advice}") from error


def _read_safetensors(path: Path) -> WeightFile:
    file, streams, integers = TensorFile.open(path), {}, {}
    for name, entry in file.entries.items():
        if entry.dtype in FLOAT_TYPES:
            streams[name] = Stream(entry.shape, partial(file.blocks, name), entry.block_dtype)
        elif entry.dtype.startswith(_SAFETENSORS_INTEGERS):
            integers[name] = entry.dtype
        else:
            raise ValueError(wrong_type(name, entry.dtype))
    ties = {
        name: kept
        for name, kept in file.metadata.items()
        if kept in streams and name not in file.entries
    }
    return WeightFile(streams, integers, ties, json.loads(file.metadata.get(READING_KEY, "null")))


def _read_npz(path: Path) -> WeightFile:
    streams, integers = {}, {}
    archive = ZipFile(path)  # closed with the last stream that reads from it
    for member in archive.namelist():
        name = member.removesuffix(".npy")
        if name == member:
            raise ValueError("it holds files that are not NumPy arrays")
        with archive.open(member) as file:
            shape, _, dtype = _read_array_header(file)
        if dtype.kind == "f" or dtype == BFLOAT16:
            streams[name] = Stream(shape, partial(_array_blocks, path, archive, member))
        elif dtype.kind in "iub":
            integers[name] = str(dtype)
        else:
            raise ValueError(wrong_type(name, dtype))
    return WeightFile(streams, integers)


def _read_array_header(file: IO[bytes]) -> tuple[Shape, bool, np.dtype[Any]]:
    formats = np.lib.format
    is_short = formats.read_magic(file) == (1, 0)
    return (formats.read_array_header_1_0 if is_short else formats.read_array_header_2_0)(file)


def _array_blocks(path: Path, archive: ZipFile, member: str) -> Blocks:
    with _reading(path), archive.open(member) as file:
        shape, is_column_major, dtype = _read_array_header(file)

        def take(part: Shape) -> Any:
            return np.frombuffer(file.read(prod(part) * dtype.itemsize), dtype).reshape(part)

        # No row of a transposed array is whole until all of it has been read.
        blocks = split(take(shape[::-1]).T) if is_column_major else map(take, block_shapes(shape))
        yield from map(as_float32, blocks)


def wrong_type(name: str, dtype: object) -> str:
    return f"{name} is {dtype}, not float64, float32, float16 or bfloat16"
