"""A model's outputs as the rows of a table, with the names of its classes and columns."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from runtime.data.dataset import Dataset
from runtime.data.reading import Reading
from runtime.data.signature import Array, Signature
from runtime.data.terms import Output, Term
from runtime.errors import UserError
from runtime.executors.base import OUTPUT

Table = tuple[list[str], list[list[str]]]  # a header and rows

# What a spreadsheet would evaluate. A lone sign and a plain number are safe.
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)\s*[=+\-@].", re.DOTALL)


@dataclass(frozen=True)
class Rows:
    dataset: Dataset
    signature: Signature
    reading: Reading

    def __post_init__(self) -> None:
        for output in self.signature.outputs:
            if output.name != OUTPUT and self._has_positions(output):
                raise UserError(
                    f"output '{output.name}' has a class for each position, which takes a table "
                    "of its own; write all outputs to a .npz file with -o"
                )

    def of(self, outputs: Mapping[str, Array], first: int) -> Table:
        """`first` is the number of the batch's first sample."""
        described = self.signature.outputs
        if self._has_positions(described[0]):
            return self._position_rows(described[0], outputs[OUTPUT], first)
        parts = [self._columns(output, outputs[output.name]) for output in described]
        if self.dataset.names:
            files = [[self._sample(first + i)] for i in range(len(parts[0][1]))]
            parts.insert(0, (["file"], files))
        headers, rows = zip(*parts, strict=True)
        return list(chain(*headers)), [list(chain(*cells)) for cells in zip(*rows, strict=True)]

    def _has_positions(self, output: Output) -> bool:
        term = self.signature.term_of(output)
        return bool(term and term.chooses_class and len(output.shape) > 1)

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
        return [_as_text(name) for name in names], [_formatted(row) for row in flat]

    def _class_columns(self, output: Output, probabilities: Array) -> Table:
        names = self._class_names(output, probabilities.shape[-1])
        title, prefix = (
            ("prediction", "") if output.name == OUTPUT else (output.name, f"{output.name}=")
        )
        rows = [[_as_text(names[row.argmax()]), *_formatted(row)] for row in probabilities]
        return [title, *(f"p({prefix}{name})" for name in names)], rows

    def _value_names(self, output: Output, count: int) -> Sequence[str]:
        if output.name != OUTPUT:
            return [output.name] if count == 1 else [f"{output.name}_{i}" for i in range(count)]
        term = self.signature.term_of(output)
        # A model that only predicts keeps the names of its former target.
        former = () if self.signature.loss else self.reading.labels
        names = self.reading.names_of(term.target).columns if term else former
        return names if len(names) == count else [f"output_{index}" for index in range(count)]

    def _position_rows(self, output: Output, values: Array, first: int) -> Table:
        """A row for each position of a sequence or pixel of an image, with its likeliest class."""
        term = self.signature.term_of(output)
        assert term
        probabilities = _probabilities(output, term, values)
        names = [_as_text(name) for name in self._class_names(output, probabilities.shape[-1])]
        rows = []
        for index, sample in enumerate(probabilities.reshape(len(probabilities), -1, len(names))):
            name = self._sample(first + index)
            best = zip(sample.argmax(-1), _formatted(sample.max(-1)), strict=True)
            rows += [[name, str(at), names[c], chance] for at, (c, chance) in enumerate(best)]
        return ["sample", "position", "prediction", "probability"], rows

    def _class_names(self, output: Output, count: int) -> list[str]:
        terms = (term for term in self.signature.terms if term.output == output.name)
        named = (self.reading.names_of(term.target).classes for term in terms)
        known = list(next(filter(None, named), self.reading.vocabulary))[:count]
        unnamed = "class {}" if known else "{}"
        return known + [unnamed.format(index) for index in range(len(known), count)]

    def _sample(self, position: int) -> str:
        index = self.dataset.indices[position]
        return _as_text(self.dataset.names[index]) if self.dataset.names else str(index)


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


def _formatted(values: Array) -> list[str]:
    """The shortest text that reads back as the same float32."""
    return [str(value) for value in values]


def _as_text(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) else cell
