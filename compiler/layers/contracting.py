"""Lowers a product of two tensors with labelled axes to the cheapest primitive that computes it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

from compiler.layers.parameters import Parameter
from compiler.layers.site import Arranged, Site
from compiler.primitives.base import Tensor
from compiler.primitives.contraction import Convolve
from compiler.primitives.elementwise import Coordinate, Formula, broadcast_to, multiply
from compiler.primitives.matmul import BatchedProduct
from compiler.primitives.movement import reshape, transpose
from compiler.primitives.panels import Panels, pack
from compiler.primitives.reduction import sum_to
from compiler.scalar.expression import Scalar, where
from compiler.sizes import Shape, Size, Varying, most_elements

_SAMPLES = "#"  # the label of the batch axis


@dataclass(frozen=True)
class Labelled:
    """A tensor's elements, as axes in the order that they lie. It has no axis of size 1."""

    tensor: Tensor  # in any shape
    sizes: Mapping[str, Size]
    parameter: Parameter | None = None

    @staticmethod
    def of(x: Arranged, labels: str) -> Labelled:
        if len(set(labels)) < len(labels):
            return Labelled.of(*_diagonal(x, labels))
        own = zip([_SAMPLES, *(labels[axis] for axis in x.order)], x.tensor.shape, strict=True)
        return Labelled(x.tensor, {label: size for label, size in own if size != 1}, x.parameter)

    @property
    def labels(self) -> str:
        return "".join(self.sizes)

    def among(self, labels: Iterable[str]) -> str:
        return "".join(label for label in self.sizes if label in labels)

    def grouped(self, *groups: str) -> Tensor:
        """With one axis for each group of labels. Labels that it lacks have size 1."""
        order = [self.labels.index(label) for label in "".join(groups) if label in self.sizes]
        x = self.tensor
        if order != sorted(order):
            x = transpose(reshape(x, [*self.sizes.values()]), order)
        return reshape(x, [_merged(self.sizes.get(label, 1) for label in one) for one in groups])

    def summed_to(self, labels: str) -> Labelled:
        kept = {label: size for label, size in self.sizes.items() if label in labels}
        if len(kept) == len(self.sizes):
            return self
        shape = tuple(kept.get(label, 1) for label in self.sizes)
        return Labelled(sum_to(self.grouped(*self.sizes), shape), kept)

    def stretched(self, sizes: Mapping[str, Size]) -> Labelled:
        """With these axes too, in front of all but the samples."""
        added = {label: size for label, size in sizes.items() if label not in self.sizes}
        if not added:
            return self
        whole = dict(sorted((added | dict(self.sizes)).items(), key=lambda one: one[0] != _SAMPLES))
        return Labelled(broadcast_to(self.grouped(*whole), (*whole.values(),)), whole)

    def arranged(self, labels: str, shape: Shape) -> Arranged:
        order = [label for label in labels if label not in self.sizes] + [*self.among(labels)]
        return Arranged(self.grouped(_SAMPLES, *order), tuple(map(labels.index, order)))


def contract(site: Site, left: Labelled, right: Labelled, result: str) -> Labelled:
    result += _SAMPLES
    left, right = left.summed_to(right.labels + result), right.summed_to(left.labels + result)
    if _weightiness(left) > _weightiness(right):
        left, right = right, left
    shared = left.among(right.sizes)
    terms = _without(shared, result)
    rows, columns = _without(left.labels, shared), _without(right.labels, shared)
    # One axis can stand for several only if at most one of them varies.
    sizes = {**left.sizes, **right.sizes}
    unmerged = "".join(_varying(group, sizes)[:-1] for group in (rows, terms, columns))
    if terms and columns and terms == shared and not _varying(right.labels, sizes):
        return _by_weights(site, left, right, rows, terms, columns)
    if not (terms and rows and columns):
        return _by_elements(left, right).summed_to(result)
    batch = _without(shared, terms) + unmerged
    batch = "".join(sorted(batch, key=lambda label: label != _SAMPLES))
    rows, terms, columns = (_without(group, unmerged) for group in (rows, terms, columns))
    left, right = (x.stretched({label: sizes[label] for label in batch}) for x in (left, right))
    flips = left.labels[-1] in rows, right.labels[-1] in terms
    product = BatchedProduct(*flips)(
        left.grouped(*batch, *((terms, rows) if flips[0] else (rows, terms))),
        right.grouped(*batch, *((columns, terms) if flips[1] else (terms, columns))),
    )
    own = {label: sizes[label] for label in batch + rows + columns}
    return Labelled(product, own).summed_to(result)


def _weightiness(x: Labelled) -> tuple[bool, bool]:
    return _SAMPLES not in x.sizes, x.parameter is not None


def _by_weights(
    site: Site, x: Labelled, weights: Labelled, rows: str, terms: str, columns: str
) -> Labelled:
    """As a dense layer. A matrix that is a parameter is stored as the product reads it."""
    inputs, is_transposed = x.grouped(*rows or [""], terms), weights.labels[-1] in columns
    if weights.parameter and len(weights.parameter.shape) == len(weights.sizes) == 2:
        product = site.multiply(inputs, weights.parameter, is_transposed)
    else:
        sides = (most_elements(weights.sizes[one] for one in side) for side in (columns, terms))
        panels = Panels(site.filter(next(sides), next(sides)), is_transposed)
        matrix = weights.grouped(*((terms, columns) if is_transposed else (columns, terms)))
        product = Convolve(panels.filter)(inputs, pack(matrix, panels))
    sizes = {**x.sizes, **weights.sizes}
    return Labelled(product, {label: sizes[label] for label in rows + columns})


def _by_elements(left: Labelled, right: Labelled) -> Labelled:
    smaller, larger = sorted((left, right), key=lambda x: most_elements(x.sizes.values()))
    sizes = {**smaller.sizes, **larger.sizes}
    labels = _without(smaller.labels, larger.labels) + larger.labels
    order = sorted(labels, key=lambda label: label != _SAMPLES)
    product = multiply(left.grouped(*order), right.grouped(*order))
    return Labelled(product, {label: sizes[label] for label in order})


@Formula
def _on_diagonal(x: Scalar, row: Scalar, column: Scalar) -> Scalar:
    return where(row.equals(column), x, 0)


def _diagonal(x: Arranged, labels: str) -> tuple[Arranged, str]:
    """Without the second axis of the first label that comes twice."""
    second = next(axis for axis, label in enumerate(labels) if label in labels[:axis])
    axes = (x.place(axis) - len(x.tensor.shape) for axis in (labels.index(labels[second]), second))
    places = (x.tensor.beside(Coordinate(x.tensor.shape, axis)) for axis in axes)
    masked = x.holding(_on_diagonal(x.tensor, *places))
    return masked.reduced([second], sum_to), labels[:second] + labels[second + 1 :]


def _without(labels: str, others: str) -> str:
    return "".join(label for label in labels if label not in others)


def _varying(labels: str, sizes: Mapping[str, Size]) -> str:
    return "".join(label for label in labels if isinstance(sizes[label], Varying))


def _merged(sizes: Iterable[Any]) -> Size:
    merged: Size = prod(sizes)
    return merged
