"""Finds samples in tensors where they lie end to end, each as large as its own lengths make it."""

from __future__ import annotations

from math import prod
from typing import Protocol

from compiler.primitives.starts import Starts
from compiler.sizes import Length, Shape, Size, evaluate, is_ragged, ragged_sizes
from compiler.tir.builder import Index, choose, divide, let
from compiler.tir.memory import Pointer


class Call(Protocol):
    """The sizes that hold for a whole call, and its table of starts."""

    def size(self, size: Size) -> Index: ...

    def starts(self) -> tuple[Pointer, Starts]: ...


def start_of(call: Call, shape: Shape, sample: Index | None) -> Index:
    """The elements before a sample in a tensor [batch, ...], or with None all its elements."""
    even = prod(call.size(size) for size in shape[1:] if not is_ragged(size))
    if not is_ragged(*shape):
        return (call.size(shape[0]) if sample is None else sample) * even
    assert shape[0] == call.starts()[1].batch.size, "samples must lie outermost"
    return _start(call, ragged_sizes(shape), sample) * even


def _start(call: Call, product: Shape, sample: Index | None) -> Index:
    table, starts = call.starts()
    entry = starts.entries - 1 if sample is None else sample
    return let((table + starts.products.index(product) * starts.entries + entry).load().expr)


class Sample:
    """One of a call's samples. It emits loads where it is asked, so it can be kept anywhere."""

    def __init__(self, call: Call, number: Index) -> None:
        self.call, self.number = call, number

    @staticmethod
    def holding(call: Call, shape: Shape, element: Index) -> Sample:
        """The one with that element of a tensor [batch, ...]."""
        even = prod(call.size(size) for size in shape[1:] if not is_ragged(size))
        place = divide(element, even)[0]
        if not is_ragged(*shape):
            return Sample(call, place)
        number, step = 0, call.starts()[1].entries - 1
        while step := step // 2:
            is_later = _start(call, ragged_sizes(shape), number + step) <= place
            number = let(choose(is_later, number + step, number), "sample")
        return Sample(call, number)

    def size(self, size: Size) -> Index:
        return let(evaluate(size, self._length)) if is_ragged(size) else self.call.size(size)

    def count(self, shape: Shape) -> Index:
        """Of a shape without the batch axis."""
        return prod(map(self.size, shape))

    def start(self, shape: Shape) -> Index:
        """The elements before it in a tensor [batch, ...]."""
        return start_of(self.call, shape, self.number)

    def _length(self, length: Length) -> Index:
        alone = length.size
        if not length.is_per_sample:
            return self.call.size(alone)
        first, last = (_start(self.call, (alone,), self.number + edge) for edge in range(2))
        return last - first
