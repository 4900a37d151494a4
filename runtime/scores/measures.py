"""For each kind of output: the sums that a block of samples adds, and the scores that they give."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from math import nan, prod
from typing import TypeAlias

import numpy as np

from runtime.data.ragged import Ragged, varying_axes
from runtime.data.scaling import Scale
from runtime.data.signature import Array, Batch, Signature
from runtime.data.slots import Axis
from runtime.data.terms import REGRESSION_LOSSES, Output, Term
from runtime.executors.base import best_name

ReadOutput = Callable[[str], Array]
Sums: TypeAlias = dict[str, Array]

MOST_CLASSES = 256  # with a confusion matrix, or a curve for each
_LONG_ROW = 64  # numbers
_FEW_COLUMNS = 12  # measured: three take 0.3 of the time of `argmax`, and sixteen 0.7


class Measure(ABC):
    """It sees an output as [rows, columns, inner], where the columns are classes or quantities."""

    kinds: tuple[str, ...]  # of its scores
    curves = 0  # that `ranked` gives scores for

    def __init__(
        self, signature: Signature, output: Output, term: Term, shape: tuple[Axis, ...], axis: int
    ) -> None:
        """`axis` is that of the columns in `shape`. There is one column if it is past the end."""
        assert term.target
        self.output, self.term, self.target = output, term, signature.slots[term.target]
        self.columns = prod(one for one in shape[axis : axis + 1] if isinstance(one, int))
        later = shape[axis + 1 :] if self.columns > 1 else ()
        self._inner = prod(one for one in later if isinstance(one, int))
        self._is_regular = not varying_axes(later)
        self._source = best_name(output.name) if output.gives_best else output.name
        self._position_axes = sum(one != 1 for at, one in enumerate(shape) if at != axis)

    def read(self, batch: Batch, read: ReadOutput) -> tuple[Array, Array]:
        """The output and its target, in an order in which batches can be laid end to end."""
        values, target = read(self._source), batch.feeds[self.target.name]
        if self._is_regular:
            return values, target
        return (
            Ragged.of(values, self.output.shape, batch.sizes).by_position(),
            Ragged.of(target, self.target.shape, batch.sizes).by_position(),
        )

    @abstractmethod
    def sums(self, values: Array, target: Array) -> Sums:
        """Of what `read` gives, flattened."""

    @abstractmethod
    def scores(self, sums: Sums) -> dict[str, float]:
        """By kind, but for `auc`."""

    def ranked(self, values: Array, target: Array) -> tuple[Array, Array]:
        """Scores [rows, curves], and which of them are of positives."""
        raise NotImplementedError

    def _shaped(self, values: Array) -> Array:
        return values.reshape(-1, self.columns, self._inner)

    def _rows(self, values: Array) -> Array:
        return self._shaped(values).swapaxes(1, 2).reshape(-1, self.columns)


class _Choices(Measure):
    """Its sum `right` counts the right choices and all of them.

    Beside it stands the confusion `matrix`, or in `classes` just what `_overlaps` needs.
    """

    def _choose_kinds(self, curves: int, is_language: bool) -> None:
        is_mask = self._position_axes > 1
        self.curves = 0 if is_mask or is_language or curves > MOST_CLASSES else curves
        self.kinds = ("accuracy", *["f1"] * (not is_language), *["iou"] * is_mask)

    def scores(self, sums: Sums) -> dict[str, float]:
        right, judged = sums["right"].tolist()
        scores = {"accuracy": right / judged if judged else nan}
        if judged and sums.keys() != {"right"}:
            hits, both = self._overlaps(sums)
            scores["f1"] = 2 * _mean(hits / both)
            if "iou" in self.kinds:
                scores["iou"] = _mean(hits / (both - hits))
        return scores

    def _overlaps(self, sums: Sums) -> tuple[Array, Array]:
        """For each class that occurs or is chosen: the right choices, and both counts together."""
        if "matrix" in sums:
            matrix = sums["matrix"]
            hits, both = matrix.diagonal(), (matrix + matrix.T).sum(axis=1)
        else:
            hits, both = sums["classes"]
        return hits[both > 0], both[both > 0]


class Classes(_Choices):
    """One class of several, for a sample or for each of its positions."""

    def __init__(self, signature: Signature, output: Output, term: Term) -> None:
        super().__init__(signature, output, term, output.shape, term.axis % len(output.shape))
        curves = 1 if self.columns == 2 else 0 if self._position_axes else self.columns
        self._choose_kinds(0 if output.gives_best else curves, signature.language is not None)

    def sums(self, values: Array, target: Array) -> Sums:
        actual, is_kept = self._actual(target)
        chosen, count = self._chosen(values)[is_kept], self.columns
        is_right = chosen == actual
        sums = {"right": np.array([np.count_nonzero(is_right), len(actual)])}
        if "f1" not in self.kinds:
            return sums
        if count <= MOST_CLASSES:
            cells = np.bincount(actual * count + chosen, minlength=count**2)
            return sums | {"matrix": cells.reshape(count, count)}
        counted = actual[is_right], np.append(actual, chosen)
        return sums | {"classes": np.array([np.bincount(one, minlength=count) for one in counted])}

    def ranked(self, values: Array, target: Array) -> tuple[Array, Array]:
        actual, is_kept = self._actual(target)
        rows, are_probabilities = self._rows(values)[is_kept], self.output.activation == "softmax"
        if self.curves == 1:
            return rows[:, 1:] if are_probabilities else np.diff(rows), actual[:, None] == 1
        is_positive = actual[:, None] == np.arange(self.columns)
        return rows if are_probabilities else _log_softmax(rows), is_positive

    def _chosen(self, values: Array) -> Array:
        if self.output.gives_best:
            return values
        scores = self._shaped(values)
        # `argmax` pays for each row, which for two classes is many times the comparison.
        best: Array = scores[:, 1] > scores[:, 0] if self.columns == 2 else _first_best(scores)
        return best.astype(np.intp, copy=False).ravel()

    def _actual(self, target: Array) -> tuple[Array, Array | slice]:
        """The classes that are not ignored, and where they were."""
        if self.term.is_soft:
            return self._shaped(target).argmax(1).ravel(), slice(None)
        classes = target.astype(np.intp, copy=False)
        is_kept = classes != self.term.ignored
        return (classes, slice(None)) if is_kept.all() else (classes[is_kept], is_kept)


class Labels(_Choices):
    """Yes or no for each column. One column is two classes, and several are several labels."""

    def __init__(self, signature: Signature, output: Output, term: Term) -> None:
        super().__init__(signature, output, term, output.shape, _label_axis(output))
        self._threshold = 0.5 if output.activation == "sigmoid" else 0.0
        self._choose_kinds(self.columns, is_language=False)

    def sums(self, values: Array, target: Array) -> Sums:
        is_chosen, is_actual = values > self._threshold, target > 0.5
        hits, chosen, actual = map(self._count, (is_chosen & is_actual, is_chosen, is_actual))
        right = len(values) - int((chosen + actual - 2 * hits).sum())
        sums = {"right": np.array([right, len(values)])}
        if self.columns > 1:
            return sums | {"classes": np.array([hits, chosen + actual])}
        cells = np.concatenate([right - hits, chosen - hits, actual - hits, hits])
        return sums | {"matrix": cells.reshape(2, 2)}

    def ranked(self, values: Array, target: Array) -> tuple[Array, Array]:
        return self._rows(values), self._rows(target) > 0.5

    def _overlaps(self, sums: Sums) -> tuple[Array, Array]:
        if self.columns == 1:
            return super()._overlaps(sums)
        hits, both = sums["classes"]
        return hits, np.maximum(both, 1)  # a label that never comes up scores 0, as in scikit-learn

    def _count(self, flags: Array) -> Array:
        if self.columns == 1:
            return np.array([np.count_nonzero(flags)])
        counts: Array = self._shaped(flags.view(np.uint8)).sum(axis=(0, 2), dtype=np.uint32)
        return counts.astype(np.int64)


class Errors(Measure):
    """Numbers, in the target's own units."""

    kinds = ("rmse", "mae")

    def __init__(self, signature: Signature, output: Output, term: Term, scale: Scale | None):
        shape = signature.slots[term.target or ""].shape
        self._is_row = len(shape) == 1 and not varying_axes(shape)
        axis = scale.axis if scale and len(scale.std) > 1 else 0 if self._is_row else len(shape)
        super().__init__(signature, output, term, shape, axis)
        self._std = np.array(scale.std)[:, None] if scale else None
        # Where the compiled loss is that of the scaled target, this gives the one to report.
        self.gives_loss = scale is not None and term is signature.regression
        # A block of long rows has so few that float32 adds them up well, in half the time.
        is_long = prod(one for one in shape if isinstance(one, int)) >= _LONG_ROW
        self._dtype = np.float32 if is_long and not scale else np.float64

    def sums(self, values: Array, target: Array) -> Sums:
        errors = self._errors(values, target)
        totals = errors.size, errors.sum(), self._loss_sum(errors) if self.gives_loss else 0
        squares = np.square(errors, out=errors).sum(axis=(0, 2) if self._is_row else None)
        return {"totals": np.array(totals, np.float64), "squares": np.array(squares, np.float64)}

    def scores(self, sums: Sums) -> dict[str, float]:
        if "totals" not in sums:  # as in an epoch that format 1 has counted to its end
            return {}
        (count, distance, loss), squares = sums["totals"].tolist(), sums["squares"]
        # Of several columns, scikit-learn takes each one's root before their mean.
        rmse = _mean(np.sqrt(squares * (squares.size / count)))
        own_loss = {"loss": loss / count} if self.gives_loss else {}
        return {"rmse": rmse, "mae": distance / count, **own_loss}

    def summed_loss(self, values: Array, target: Array) -> float:
        return self._loss_sum(self._errors(values.ravel(), target.ravel()))

    def _errors(self, values: Array, target: Array) -> Array:
        errors = self._shaped(np.subtract(values, target, dtype=self._dtype))
        np.abs(errors, out=errors)
        return errors if self._std is None else np.multiply(errors, self._std, out=errors)

    def _loss_sum(self, errors: Array) -> float:
        if self.term.loss == "mse":
            return float(np.square(errors).sum())
        if self.term.loss == "huber":
            near = np.minimum(errors, self.term.huber_delta)
            return float((near * (errors - near / 2)).sum())
        return float(errors.sum())


def measures_of(signature: Signature, scales: Mapping[str, Scale]) -> list[Measure]:
    """One for each output that a call in the loss holds against a target."""
    measures: dict[str, Measure] = {
        output.name: (Classes if term.chooses_class else Labels)(signature, output, term)
        for output, term in signature.choices
    }
    outputs = {output.name: output for output in signature.outputs}
    for term in signature.terms:
        is_held = term.loss in REGRESSION_LOSSES and term.output not in measures
        if is_held and term.output and term.target and signature.slots[term.target].is_target:
            scale = scales.get(term.target)
            measures[term.output] = Errors(signature, outputs[term.output], term, scale)
    return list(measures.values())


class LossInTargetUnits:
    """Of a regression whose compiled code sees only scaled targets, over a batch's pieces."""

    def __init__(self, signature: Signature, scale: Scale) -> None:
        term = signature.regression
        assert term
        output = next(output for output in signature.outputs if output.name == term.output)
        self._errors, self._total, self._count = Errors(signature, output, term, scale), 0.0, 0

    def add(self, batch: Batch, loss: float, weight: float, read: ReadOutput, /) -> None:
        values, target = self._errors.read(batch, read)
        with np.errstate(invalid="ignore"):
            self._total += self._errors.summed_loss(values, target)
        self._count += values.size

    @property
    def mean(self) -> float:
        return self._total / self._count


def _first_best(scores: Array) -> Array:
    """`argmax(1)` of [rows, columns, inner]. Few columns are quicker to compare whole."""
    columns = scores.shape[1]
    if columns > _FEW_COLUMNS:
        return np.asarray(scores.argmax(1))
    by_class = np.ascontiguousarray(scores.swapaxes(0, 1)).reshape(columns, -1)
    from_end = np.arange(columns, 0, -1, dtype=np.uint8)[:, None]
    # With a NaN, no score is less than the greatest.
    first: Array = columns - (~(by_class < by_class.max(axis=0)) * from_end).max(axis=0)
    return first


def _mean(scores: Array) -> float:
    return float(scores.sum()) / scores.size if scores.size else nan


def _label_axis(output: Output) -> int:
    """An image's channels, else the axis that its last layer makes, else none."""
    rank = len(output.shape)
    if rank != 2 or "conv1d" in output.ending:
        axis = 0
    else:
        axis = 1 if "dense" in output.ending and "reshape" not in output.ending else rank
    return rank if axis in varying_axes(output.shape) else axis


def _log_softmax(rows: Array) -> Array:
    """In float64, so that probabilities near 1 keep their order."""
    by_class = np.array(rows.T, np.float64, order="C")  # NumPy is slow along a short last axis
    by_class -= by_class.max(axis=0)
    by_class -= np.log(np.exp(by_class).sum(axis=0))
    return by_class.T
