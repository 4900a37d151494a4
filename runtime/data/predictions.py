"""Writing a model's outputs as a table or an array."""

from __future__ import annotations

import csv
import io
import re
import sys
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np

from runtime.data.conversion import in_target_units
from runtime.data.dataset import Dataset
from runtime.data.reading import Reading
from runtime.data.signature import Array, Signature
from runtime.errors import UserError
from runtime.files import replacing

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
# What a spreadsheet would evaluate. A lone sign and a plain number are safe.
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)\s*[=+\-@].", re.DOTALL)


def write_predictions(
    outputs: Iterable[Array],
    dataset: Dataset,
    signature: Signature,
    reading: Reading,
    destination: str | PathLike[str] | None,
) -> None:
    """Write .csv, .tsv or .npy, or CSV to standard output when there is no destination.

    `outputs` yields one array for each of `dataset.batches(...)`. Each is written before the next
    is asked for, and a bad destination is refused before the first.
    """
    table = _Table(dataset, signature, reading)
    outputs = (in_target_units(output, reading) for output in outputs)
    if destination is None:
        sys.stdout.flush()
        sys.stdout.buffer.writelines(table.chunks(outputs, ","))
        sys.stdout.buffer.flush()
        return
    path = Path(destination)
    if dataset.path and path.exists() and path.samefile(dataset.path):
        raise UserError(f"{path} is the data itself; write the predictions to another file")
    suffix = path.suffix.lower()
    if suffix == ".npy":
        chunks = _array_chunks(outputs, dataset)
    elif suffix in _SEPARATORS:
        chunks = table.chunks(outputs, _SEPARATORS[suffix])
    else:
        raise UserError(f"{path}: predictions are written as .csv, .tsv or .npy")
    with replacing(path) as file:
        file.writelines(chunks)


def _array_chunks(outputs: Iterable[Array], dataset: Dataset) -> Iterator[bytes]:
    first = 0
    for output in outputs:
        if first == 0:
            header = io.BytesIO()
            shape = (len(dataset) + len(dataset.gaps), *output.shape[1:])
            fields = {"descr": output.dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(header, fields)
            yield header.getvalue()
        gaps = _gaps_among(dataset, first, len(output))
        yield (np.insert(output, gaps, np.nan, axis=0) if gaps else output).tobytes()
        first += len(output)


def _gaps_among(dataset: Dataset, first: int, count: int) -> list[int]:
    """Before which of these samples the table has an empty row, which gets an empty prediction."""
    low, high = (bisect_left(dataset.gaps, sample) for sample in (first, first + count))
    return [sample - first for sample in dataset.gaps[low:high]]


@dataclass(frozen=True)
class _Table:
    dataset: Dataset
    signature: Signature
    reading: Reading

    def chunks(self, outputs: Iterable[Array], separator: str) -> Iterator[bytes]:
        first = 0
        for output in outputs:
            header, rows = self._rows(output, first)
            rows_each = len(rows) // len(output)
            for gap in reversed(_gaps_among(self.dataset, first, len(output))):
                rows.insert(gap * rows_each, [""] * len(header))
            text = io.StringIO()
            writer = csv.writer(text, delimiter=separator, lineterminator="\n")
            writer.writerows([header, *rows] if first == 0 else rows)
            yield text.getvalue().encode(errors="backslashreplace")
            first += len(output)

    def _rows(self, output: Array, first: int) -> tuple[list[str], list[list[str]]]:
        probabilities = self._probabilities(output)
        if probabilities is not None and probabilities.ndim > 2:
            return self._position_rows(probabilities, first)
        if probabilities is None:
            header, rows = self._value_rows(output.reshape(len(output), -1))
        else:
            names = self._class_names(probabilities.shape[-1])
            header = ["prediction", *(f"p({name})" for name in names)]
            rows = [[_as_text(names[row.argmax()]), *_formatted(row)] for row in probabilities]
        if not self.dataset.names:
            return header, rows
        return ["file", *header], [[self._sample(first + i), *row] for i, row in enumerate(rows)]

    def _value_rows(self, values: Array) -> tuple[list[str], list[list[str]]]:
        names: Sequence[str] = self.reading.labels
        if len(names) != values.shape[1]:
            names = [f"output_{index}" for index in range(values.shape[1])]
        if self.signature.loss == "bce":
            names, values = [f"p({name})" for name in names], self._chances(values)
        return [_as_text(name) for name in names], [_formatted(row) for row in values]

    def _position_rows(self, probabilities: Array, first: int) -> tuple[list[str], list[list[str]]]:
        """A row for each position of a sequence or pixel of an image, with its likeliest class."""
        names = [_as_text(name) for name in self._class_names(probabilities.shape[-1])]
        rows = []
        for index, sample in enumerate(probabilities.reshape(len(probabilities), -1, len(names))):
            name = self._sample(first + index)
            best = zip(sample.argmax(-1), _formatted(sample.max(-1)), strict=True)
            rows += [[name, str(at), names[c], chance] for at, (c, chance) in enumerate(best)]
        return ["sample", "position", "prediction", "probability"], rows

    def _probabilities(self, output: Array) -> Array | None:
        """With the classes on the last axis, if the model chooses between classes."""
        target, axis = self.signature.target, self.signature.class_axis
        if target and target.is_integer:
            scores = np.moveaxis(output, axis if axis < 0 else axis + 1, -1)
            if self.signature.activation == "softmax":
                return scores
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            probabilities: Array = weights / weights.sum(-1, keepdims=True)
            return probabilities
        if self.signature.loss == "bce" and output[0].size == 1:
            yes = output.reshape(-1, 1)
            no = 1 - yes if self.signature.activation == "sigmoid" else -yes
            return self._chances(np.hstack([no, yes]))
        return None

    def _chances(self, output: Array) -> Array:
        """The probabilities that a `bce` model's output stands for."""
        is_squashed = self.signature.activation == "sigmoid"
        return output if is_squashed else np.exp(-np.logaddexp(0, -output))

    def _class_names(self, count: int) -> list[str]:
        known = list(self.reading.classes or self.reading.vocabulary)[:count]
        unnamed = "class {}" if known else "{}"
        return known + [unnamed.format(index) for index in range(len(known), count)]

    def _sample(self, position: int) -> str:
        index = self.dataset.indices[position]
        return _as_text(self.dataset.names[index]) if self.dataset.names else str(index)


def _formatted(values: Array) -> list[str]:
    """The shortest text that reads back as the same float32."""
    return [str(value) for value in values]


def _as_text(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) else cell
