"""Writing a model's outputs as a table or as arrays."""

from __future__ import annotations

import csv
import io
import shutil
import sys
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO
from zipfile import ZipFile

import numpy as np

from runtime.data.conversion import in_target_units
from runtime.data.dataset import Dataset
from runtime.data.prediction_rows import Rows
from runtime.data.reading import Reading
from runtime.data.request import listed
from runtime.data.signature import Array, Signature
from runtime.errors import UserError
from runtime.executors.base import OUTPUT
from runtime.files import replacing

Outputs = Mapping[str, Array]  # of one batch, by name

_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def write_predictions(
    batches: Iterable[Outputs],
    dataset: Dataset,
    signature: Signature,
    reading: Reading,
    destination: str | PathLike[str] | None,
) -> None:
    """Write .csv, .tsv, .npy or .npz, or CSV to standard output when there is no destination.

    `batches` yields the outputs for each of `dataset.batches(...)`. Each is written before the next
    is asked for, and a bad destination is refused before the first.
    """
    batches = (in_target_units(outputs, reading) for outputs in batches)
    signature = reading.as_trained(signature)
    if destination is None:
        rows = Rows(dataset, signature, reading)
        sys.stdout.flush()
        sys.stdout.buffer.writelines(_table_chunks(batches, rows, ","))
        sys.stdout.buffer.flush()
        return
    path, names = Path(destination), [output.name for output in signature.outputs]
    if dataset.path and path.exists() and path.samefile(dataset.path):
        raise UserError(f"{path} is the data itself; write the predictions to another file")
    suffix = path.suffix.lower()
    if suffix not in (*_SEPARATORS, ".npy", ".npz"):
        raise UserError(f"{path}: predictions are written as .csv, .tsv, .npy or .npz")
    if suffix == ".npy" and len(names) > 1:
        raise UserError(
            f"{path}: a .npy file holds one array, and the model has the outputs {listed(names)}; "
            "write a .npz or .csv file"
        )
    with replacing(path) as file:
        if suffix == ".npy":
            _write_arrays(batches, dataset, {names[0]: file})
        elif suffix == ".npz":
            _write_archive(batches, dataset, names, file, path.parent)
        else:
            rows = Rows(dataset, signature, reading)
            file.writelines(_table_chunks(batches, rows, _SEPARATORS[suffix]))


def _write_archive(
    batches: Iterable[Outputs], dataset: Dataset, names: list[str], file: BinaryIO, folder: Path
) -> None:
    """An archive takes one member at a time, so each waits on disk and not in memory."""
    with ExitStack() as files:
        members = {name: files.enter_context(TemporaryFile(dir=folder)) for name in names}
        _write_arrays(batches, dataset, members)
        archive = files.enter_context(ZipFile(file, "w"))
        for name, member in members.items():
            member.seek(0)
            key = "output" if name == OUTPUT else name
            with archive.open(f"{key}.npy", "w", force_zip64=True) as stored:
                shutil.copyfileobj(member, stored)


def _write_arrays(
    batches: Iterable[Outputs], dataset: Dataset, files: Mapping[str, BinaryIO]
) -> None:
    for first, gaps, outputs in _placed(batches, dataset):
        for name, output in outputs.items():
            if first == 0:
                shape = (len(dataset) + len(dataset.gaps), *output.shape[1:])
                fields = {"descr": output.dtype.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(files[name], fields)
            files[name].write((np.insert(output, gaps, np.nan, 0) if gaps else output).tobytes())


def _table_chunks(batches: Iterable[Outputs], table: Rows, separator: str) -> Iterator[bytes]:
    for first, gaps, outputs in _placed(batches, table.dataset):
        header, rows = table.of(outputs, first)
        rows_each = len(rows) // _samples(outputs)
        for gap in reversed(gaps):
            rows.insert(gap * rows_each, [""] * len(header))
        text = io.StringIO()
        writer = csv.writer(text, delimiter=separator, lineterminator="\n")
        writer.writerows([header, *rows] if first == 0 else rows)
        yield text.getvalue().encode(errors="backslashreplace")


def _placed(
    batches: Iterable[Outputs], dataset: Dataset
) -> Iterator[tuple[int, list[int], Outputs]]:
    """Each batch after its first sample's number, and those of its samples that follow a gap.

    A table's empty row gets an empty prediction.
    """
    first = 0
    for outputs in batches:
        last = first + _samples(outputs)
        low, high = (bisect_left(dataset.gaps, sample) for sample in (first, last))
        yield first, [sample - first for sample in dataset.gaps[low:high]], outputs
        first = last


def _samples(outputs: Outputs) -> int:
    return len(next(iter(outputs.values())))
