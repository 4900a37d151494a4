"""A model's outputs as the rows of a table, with the names of its classes and columns."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import cast

import numpy as np
import orjson

from runtime.data.dataset import Dataset
from runtime.data.ragged import Feed, Ragged, by_position, varying_axes
from runtime.data.reading import Reading
from runtime.data.signature import Array, Signature
from runtime.data.terms import Output, Term
from runtime.errors import UserError
from runtime.executors.base import OUTPUT

Table = tuple[list[str], list[str]]  # the header's cells, and each sample's row or rows as text

# What a spreadsheet would evaluate. A lone sign and a plain number are safe.
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)\s*[=+\-@].", re.DOTALL)


@dataclass(frozen=True)
class Rows:
    dataset: Dataset
    signature: Signature
    reading: Reading
    separator: str

    def __post_init__(self) -> None:
        for output in self.signature.outputs:
            is_listed = self._is_listed(output)
            if is_listed and len(varying_axes(output.shape)) > 1:
                raise UserError("an output varies along two axes; write a .jsonl file with -o")
            if output.name != OUTPUT and (is_listed or self._has_positions(output)):
                raise UserError(
                    f"output '{output.name}' has a {'value' if is_listed else 'class'} for each "
                    "position, which takes a table of its own; write all outputs to a .npz file "
                    "with -o"
                )

    def of(self, outputs: Mapping[str, Feed], first: int) -> Table:
        """`first` is the number of the batch's first sample."""
        described = self.signature.outputs
        if self._has_positions(described[0]) or self._is_listed(described[0]):
            return self._position_rows(described[0], outputs[OUTPUT], first)
        parts = [self._columns(one, cast(Array, outputs[one.name])) for one in described]
        if self.dataset.names:
            parts.insert(0, (["file"], [self._sample(first + i) for i in range(len(parts[0][1]))]))
        if self.dataset.ids:
            own = self.dataset.indices[first : first + len(parts[0][1])]
            cells = ([as_text(column[i]) for i in own] for column in self.dataset.ids.values())
            # A lone empty cell would be written as two quotes.
            ids = [self.joined([*row, ""])[:-1] for row in zip(*cells, strict=True)]
            parts.insert(0, (list(map(as_text, self.dataset.ids)), ids))
        headers, rows = zip(*parts, strict=True)
        return list(chain(*headers)), list(map(self.separator.join, zip(*rows, strict=True)))

    def joined(self, cells: Sequence[str]) -> str:
        return joined(cells, self.separator)

    def _has_positions(self, output: Output) -> bool:
        term = self.signature.term_of(output)
        return bool(term and term.chooses_class and len(output.shape) > 1)

    def _is_listed(self, output: Output) -> bool:
        return self.dataset.are_lists and bool(varying_axes(output.shape))

    def _columns(self, output: Output, values: Array) -> Table:
        term, flat = self.signature.term_of(output), values.reshape(len(values), -1)
        is_bce = bool(term and term.loss == "bce")
        if term and term.chooses_class:
            return self._class_columns(output, _probabilities(output, term, values))
        if is_bce and flat.shape[1] == 1:
            no = 1 - flat if output.activation == "sigmoid" else -flat
            return self._class_columns(output, _chances(output, np.hstack([no, flat])))
        names = self._value_names(output, flat.shape[1])
        if is_bce:
            names, flat = [f"p({name})" for name in names], _chances(output, flat)
        return [as_text(name) for name in names], formatted(flat, self.separator)

    def _class_columns(self, output: Output, probabilities: Array) -> Table:
        names = self._class_names(output, probabilities.shape[-1])
        title, prefix = (
            ("prediction", "") if output.name == OUTPUT else (output.name, f"{output.name}=")
        )
        cells = self._chosen(names, probabilities), formatted(probabilities, self.separator)
        rows = list(map(self.separator.join, zip(*cells, strict=True)))
        return [title, *(f"p({prefix}{name})" for name in names)], rows

    def _chosen(self, names: Sequence[str], probabilities: Array) -> list[str]:
        best = probabilities.argmax(-1).tolist()
        cells = {index: self.joined([as_text(names[index])]) for index in set(best)}
        return [cells[index] for index in best]

    def _value_names(self, output: Output, count: int) -> Sequence[str]:
        if output.name != OUTPUT:
            return [output.name] if count == 1 else [f"{output.name}_{i}" for i in range(count)]
        term = self.signature.term_of(output)
        # A model that only predicts keeps the names of its former target.
        former = () if self.signature.loss else self.reading.labels
        names = self.reading.names_of(term.target).columns if term else former
        return names if len(names) == count else [f"output_{index}" for index in range(count)]

    def _position_rows(self, output: Output, values: Feed, first: int) -> Table:
        """A row for each position of a sequence or pixel of an image."""
        term, positions = self.signature.term_of(output), by_position(values)
        if term and term.chooses_class:
            header, probabilities = (
                ["prediction", "probability"],
                _probabilities(output, term, positions),
            )
            probabilities = probabilities.reshape(-1, probabilities.shape[-1])
            names = self._class_names(output, probabilities.shape[-1])
            chances = formatted(probabilities.max(-1, keepdims=True), self.separator)
            cells = zip(self._chosen(names, probabilities), chances, strict=True)
            rows = list(map(self.separator.join, cells))
        else:
            header, rows = self._columns(output, positions)
        lengths = values.lengths.tolist() if isinstance(values, Ragged) else [1] * len(values)
        remaining, rows_each, samples = iter(rows), len(rows) // len(positions), []
        for index, length in enumerate(lengths):
            name, own = (
                self._sample(first + index),
                enumerate(islice(remaining, length * rows_each)),
            )
            samples.append("\n".join(self.separator.join((name, str(at), row)) for at, row in own))
        return ["sample", "position", *header], samples

    def _class_names(self, output: Output, count: int) -> list[str]:
        terms = (term for term in self.signature.terms if term.output == output.name)
        named = (self.reading.names_of(term.target).classes for term in terms)
        known = list(next(filter(None, named), self.reading.vocabulary))[:count]
        unnamed = "class {}" if known else "{}"
        return known + [unnamed.format(index) for index in range(len(known), count)]

    def _sample(self, position: int) -> str:
        index = self.dataset.indices[position]
        ids = list(self.dataset.ids.values())
        names = ids[0] if ids else self.dataset.names
        return self.joined([as_text(names[index])]) if names else str(index)


def _probabilities(output: Output, term: Term, values: Array) -> Array:
    """With the classes on the last axis."""
    scores = np.moveaxis(values, term.batch_axis, -1)
    if output.activation == "softmax":
        return scores
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    probabilities: Array = weights / weights.sum(-1, keepdims=True)
    return probabilities


def _chances(output: Output, values: Array) -> Array:
    """The probabilities that the output of a `bce` term stands for."""
    return values if output.activation == "sigmoid" else np.exp(-np.logaddexp(0, -values))


def joined(cells: Sequence[str], separator: str) -> str:
    """With quotes where they are needed."""
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerow(cells)
    return text.getvalue().removesuffix("\n")


def formatted(values: Array, separator: str) -> list[str]:
    """Each row, with the shortest numbers that read back as the same float32.

    NumPy takes about as long to write a vector as a small transformer takes to compute it.
    """
    text = orjson.dumps(np.ascontiguousarray(values), option=orjson.OPT_SERIALIZE_NUMPY).decode()
    rows = text[2:-2].split("],[")
    for index in np.flatnonzero(~np.isfinite(values).all(axis=1)):  # for which JSON has no words
        rows[index] = ",".join(map(str, values[index]))
    return [row.replace(",", separator) for row in rows]


def as_text(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) else cell
