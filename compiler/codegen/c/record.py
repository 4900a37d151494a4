"""The state that a device saves in a slot. templates/model/slots.jinja writes it."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

MAGIC = b"tvmnet\x00\x01"  # ends with the layout's version
MAGIC_WORDS = struct.unpack("<2I", MAGIC)

_HEADER = struct.Struct("<8s8sI")  # the magic, the fingerprint and the save's number
_CONTROLS = struct.Struct("<f4I4xd")
_CHECKSUM = struct.Struct("<I")
_WORD_BYTES = 4
_HEADER_BYTES = _HEADER.size + _CHECKSUM.size
CONTROL_WORDS = _CONTROLS.size // _WORD_BYTES


class Controls(NamedTuple):
    lr: float
    seed: int
    updates: int
    batches: int
    accumulated: int
    targets: float


class Record(NamedTuple):
    number: int
    controls: Controls
    values: bytes  # of every tensor that training changes


def record_words(values: int) -> int:
    return (_HEADER_BYTES + _CONTROLS.size + _CHECKSUM.size) // _WORD_BYTES + values


def fingerprints(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Where each sound header starts, and the fingerprint in it."""
    start = -1
    while (start := data.find(MAGIC, start + 1)) >= 0:
        if _checked(data, start, _HEADER_BYTES):
            yield start, _HEADER.unpack_from(data, start)[1]


def read_record(data: bytes, start: int, values: int) -> Record | None:
    """None if it is damaged or cut short."""
    if not (body := _checked(data, start, _WORD_BYTES * record_words(values))):
        return None
    controls = Controls(*_CONTROLS.unpack_from(body, _HEADER_BYTES))
    return Record(_HEADER.unpack_from(body)[2], controls, body[_HEADER_BYTES + _CONTROLS.size :])


def _checked(data: bytes, start: int, size: int) -> bytes | None:
    """So many bytes, less the checksum that they end with."""
    end = start + size - _CHECKSUM.size
    body, checksum = data[start:end], data[end : start + size]
    return body if checksum == _CHECKSUM.pack(zlib.crc32(body)) else None
