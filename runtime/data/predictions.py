"""Writing a model's outputs as a table, as arrays or as masks."""

from __future__ import annotations

import shutil
import sys
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO
from zipfile import ZipFile

import numpy as np

from runtime.data.conversion import in_target_units
from runtime.data.dataset import Dataset
from runtime.data.ragged import Feed, Ragged, varying_axes
from runtime.data.reading import Reading
from runtime.data.request import listed
from runtime.data.signature import Array, Signature
from runtime.data.slots import Axis
from runtime.errors import UserError
from runtime.executors.base import OUTPUT
from runtime.files import replacing

Outputs = Mapping[str, Feed]  # of one batch, by name

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_LENGTHS = ".lengths"  # after an output's name, which cannot end so itself


def write_predictions(
    batches: Iterable[Outputs],
    dataset: Dataset,
    signature: Signature,
    reading: Reading,
    destination: str | PathLike[str] | None,
) -> None:
    """Write a file of the kind that its name says, or else CSV to standard output.

    `batches` yields the outputs for runs of the samples, in order. Each is written before the next
    is asked for, and a bad destination is refused before the first.
    """
    listed_axes = {one.name: one.shape for one in signature.outputs if varying_axes(one.shape)}
    listed_axes = listed_axes if dataset.are_lists else {}
    batches = (_as_lists(in_target_units(outputs, reading), listed_axes) for outputs in batches)
    signature = reading.as_trained(signature)
    if destination is None:
        if dataset.root and _draws_masks(signature):
            print("note: this prints every pixel; `-o FOLDER` writes PNG masks", file=sys.stderr)
        sys.stdout.flush()
        sys.stdout.buffer.writelines(_table_chunks(batches, dataset, signature, reading, ","))
        sys.stdout.buffer.flush()
        return
    path, names = Path(destination), [output.name for output in signature.outputs]
    if dataset.path and path.exists() and path.samefile(dataset.path):
        raise UserError(f"{path} is the data itself; write the predictions to another file")
    suffix = path.suffix.lower()
    if dataset.root and (suffix in ("", ".png") or path.is_dir()):
        from runtime.data.prediction_masks import write_masks

        write_masks(batches, dataset, signature, reading, path)
        return
    if suffix not in (*_SEPARATORS, ".jsonl", ".npy", ".npz"):
        raise UserError(f"{path}: predictions are written as .csv, .tsv, .npy or .npz, or .jsonl")
    if dataset.ids and suffix in (".npy", ".npz"):
        raise UserError(f"{path}: --id copies columns to a .csv, .tsv or .jsonl file")
    if suffix == ".npy" and listed_axes:
        raise UserError(
            f"{path}: a .npy file holds samples of one length; write a .npz, .jsonl or .csv file"
        )
    if suffix == ".npz" and any(len(varying_axes(axes)) > 1 for axes in listed_axes.values()):
        raise UserError(f"{path}: an output varies along two axes; write a .jsonl file")
    if suffix == ".npy" and len(names) > 1:
        raise UserError(
            f"{path}: a .npy file holds one array, and the model has the outputs {listed(names)}; "
            "write a .npz or .csv file"
        )
    with replacing(path) as file:
        if suffix == ".npy":
            _write_arrays(batches, dataset, {_key(names[0]): file})
        elif suffix == ".npz":
            keys = [*map(_key, names), *(_key(name) + _LENGTHS for name in listed_axes)]
            _write_archive(batches, dataset, keys, file, path.parent)
        elif suffix == ".jsonl":
            file.writelines(_json_lines(batches, dataset))
        else:
            file.writelines(
                _table_chunks(batches, dataset, signature, reading, _SEPARATORS[suffix])
            )


def _draws_masks(signature: Signature) -> bool:
    """Whether an output has a class for each place on a plane, and that is the whole image's."""
    terms = [(output, signature.term_of(output)) for output in signature.outputs]
    return not signature.data.resize and any(
        len(output.shape) >= 2 + term.chooses_class
        for output, term in terms
        if term and (term.chooses_class or term.loss == "bce")
    )


def _as_lists(outputs: Outputs, listed_axes: Mapping[str, Sequence[Axis]]) -> Outputs:
    """So that a file has one form, also where a batch's samples happen to be of one length."""
    return {
        name: Ragged.of_rectangle(output, listed_axes[name])
        if name in listed_axes and not isinstance(output, Ragged)
        else output
        for name, output in outputs.items()
    }


def _key(output: str) -> str:
    return "output" if output == OUTPUT else output


def _write_archive(
    batches: Iterable[Outputs], dataset: Dataset, keys: list[str], file: BinaryIO, folder: Path
) -> None:
    """An archive takes one member at a time, so each waits on disk and not in memory."""
    with ExitStack() as files:
        members = {key: files.enter_context(TemporaryFile(dir=folder)) for key in keys}
        _write_arrays(batches, dataset, members)
        archive = files.enter_context(ZipFile(file, "w"))
        for key, member in members.items():
            member.seek(0)
            with archive.open(f"{key}.npy", "w", force_zip64=True) as stored:
                shutil.copyfileobj(member, stored)


def _write_arrays(
    batches: Iterable[Outputs], dataset: Dataset, files: Mapping[str, BinaryIO]
) -> None:
    """NumPy leaves room in a header for its count of rows to grow, so each is written again."""
    headers: dict[str, dict[str, Any]] = {}
    for _, gaps, outputs in _placed(batches, dataset):
        for key, rows in _arrays(outputs, gaps):
            if key not in headers:
                shape = (0, *rows.shape[1:])
                headers[key] = {"descr": rows.dtype.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(files[key], headers[key])
            headers[key]["shape"] = (headers[key]["shape"][0] + len(rows), *rows.shape[1:])
            files[key].write(rows.tobytes())
    for key, header in headers.items():
        files[key].seek(0)
        np.lib.format.write_array_header_1_0(files[key], header)


def _arrays(outputs: Outputs, gaps: list[int]) -> Iterator[tuple[str, Array]]:
    """Samples of different lengths become a row for each position, beside their lengths."""
    for name, output in outputs.items():
        if isinstance(output, Ragged):
            yield _key(name), output.by_position().squeeze(output.axis + 1)
            yield _key(name) + _LENGTHS, np.insert(output.lengths, np.array(gaps, int), 0)
        else:
            yield _key(name), np.insert(output, gaps, np.nan, 0) if gaps else output


def _json_lines(batches: Iterable[Outputs], dataset: Dataset) -> Iterator[bytes]:
    import orjson

    if dataset.forecast:
        from runtime.data.series import forecasts

        yield from forecasts.json_lines(dataset.forecast, _only(batches))
        return
    for first, gaps, outputs in _placed(batches, dataset):
        for index, values in enumerate(zip(*outputs.values(), strict=True)):
            yield b"{}\n" * gaps.count(index)
            own: dict[str, Any] = dict(zip(map(_key, outputs), values, strict=True))
            if dataset.names:
                name = dataset.names[dataset.indices[first + index]]
                own = {"file": name.encode(errors="backslashreplace").decode(), **own}
            own = {n: ids[dataset.indices[first + index]] for n, ids in dataset.ids.items()} | own
            yield orjson.dumps(own, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)


def _table_chunks(
    batches: Iterable[Outputs],
    dataset: Dataset,
    signature: Signature,
    reading: Reading,
    separator: str,
) -> Iterator[bytes]:
    from runtime.data.prediction_rows import Rows

    if dataset.forecast:
        from runtime.data.series import forecasts

        yield from forecasts.table_lines(dataset.forecast, _only(batches), separator)
        return
    table = Rows(dataset, signature, reading, separator)
    for first, gaps, outputs in _placed(batches, dataset):
        header, rows = table.of(outputs, first)
        for gap in reversed(gaps):
            rows.insert(gap, table.joined([""] * len(header)))
        lines = [table.joined(header), *rows] if first == 0 else rows
        yield "\n".join([*lines, ""]).encode(errors="backslashreplace")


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


def _only(batches: Iterable[Outputs]) -> Array:
    """The first output, for the one window that a series has to predict from."""
    (outputs,) = batches
    return np.asarray(next(iter(outputs.values())))


def _samples(outputs: Outputs) -> int:
    return len(next(iter(outputs.values())))
