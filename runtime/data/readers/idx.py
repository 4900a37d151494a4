"""A folder of IDX files, as MNIST and its relatives are published."""

from __future__ import annotations

import gzip
import io
import re
import shutil
import struct
import zlib
from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np

from runtime.data.arrays import checked_arrays, fitted_feeds
from runtime.data.request import Request, Samples, listed
from runtime.data.signature import Array
from runtime.errors import UserError

_NAME = re.compile(
    r"(?!\.)(?P<set>.*)(?P<pair>train|t10k|test)-(?P<role>images|labels)[-.]idx\d-ubyte(\.gz)?",
    re.IGNORECASE,
)
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"


def is_in(folder: Path) -> bool:
    return bool(_files(folder))


def read(folder: Path, request: Request) -> Samples:
    files = _files(folder)
    slot = request.lone_input("IDX files")
    target = request.lone_target("IDX files")
    pair = "train" if request.purpose == "train" else "t10k"

    def load(role: str) -> Array:
        if (pair, role) not in files:
            rank = 3 if role == "images" else 1
            raise UserError(f"there is no {pair}-{role}-idx{rank}-ubyte, gzipped or not")
        return _decode(files[pair, role])

    images = load("images")
    reconstruction = request.reconstruction(slot) if images.dtype == np.uint8 else None
    labels = load("labels") if target and not reconstruction else None
    dataset = checked_arrays(request.signature, fitted_feeds(request.signature, images, labels))
    dataset = replace(dataset, reconstruction=reconstruction)
    has_test = ("t10k", "images") in files
    return Samples(dataset, request.reading, "test" if has_test else None, f"the {pair} pair")


def _files(folder: Path) -> dict[tuple[str, str], Path]:
    files: dict[tuple[str, str], Path] = {}
    sets = set()
    # In this order an unpacked file comes before its archive.
    for file in sorted(folder.iterdir(), key=lambda file: len(file.name)):
        if (match := _NAME.fullmatch(file.name.lower())) and file.is_file():
            sets.add(match["set"])
            files.setdefault((match["pair"].replace("test", "t10k"), match["role"]), file)
    if len(sets) > 1:
        raise UserError(f"holds several sets of IDX files ({listed(sorted(sets))}); keep one")
    return files


def _unpacked(path: Path) -> memoryview:
    content = io.BytesIO()
    with path.open("rb") as file:
        # Browsers unpack a download and keep its name, so the suffix proves nothing.
        is_packed = file.peek().startswith(_GZIP_MAGIC)
        shutil.copyfileobj(gzip.GzipFile(fileobj=file) if is_packed else file, content)
    return content.getbuffer()


def _decode(path: Path) -> Array:
    try:
        content = _unpacked(path)
        zero, code, rank = struct.unpack_from(">HBB", content)
        shape = struct.unpack_from(f">{rank}I", content, 4)
    except (EOFError, gzip.BadGzipFile, struct.error, zlib.error) as error:
        raise UserError(f"{path.name} is cut short or damaged: {error}") from error
    if zero or code not in _DTYPES or not 1 <= rank <= 8:
        raise UserError(f"{path.name} is not an IDX file")
    dtype, start = np.dtype(_DTYPES[code]), 4 + 4 * rank
    expected = start + prod(shape) * dtype.itemsize
    if len(content) != expected:
        raise UserError(
            f"{path.name} is cut short or damaged: its header promises {expected} bytes, "
            f"and it has {len(content)}"
        )
    array = np.frombuffer(content, dtype, offset=start).reshape(shape)
    return array.astype(dtype.newbyteorder("="), copy=False)
