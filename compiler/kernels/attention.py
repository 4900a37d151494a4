"""What attention's kernels share on every target: where heads lie, and which keys a query sees."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from compiler.kernels.frame import Frame
from compiler.kernels.samples import Sample
from compiler.optimise.graph import Value
from compiler.primitives.attention import Attention
from compiler.primitives.dropout import kept_factor
from compiler.scalar.expression import variable
from compiler.sizes import largest
from compiler.tir.builder import Index, Interval, divide, let, maximum, minimum
from compiler.tir.memory import Lanes, Pointer
from compiler.tir.scalars import compute
from compiler.tir.vector import Vec


class Part(NamedTuple):
    """The columns of a tensor [batch, length, columns] that hold some heads side by side."""

    value: Value
    first: int = 0

    @property
    def pitch(self) -> int:
        return largest(self.value.type.columns)


class Heads:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.op = frame, frame.kernel.anchor
        assert self.op and isinstance(self.op.primitive, Attention)
        self.attention = attention = self.op.primitive
        self.group, self.size = attention.heads // attention.kv_heads, attention.head_size
        self.operands, self.results = self.op.operands, self.op.results
        self.lengths = attention.lengths([operand.type for operand in self.operands])
        self.batch = self.operands[0].shape[0]
        self.most_queries, self.most_keys = map(largest, self.lengths)

    def turn_to(self, sample: Sample) -> None:
        """The methods that emit code are for this sample, from here on."""
        self.sample = sample
        self.queries, self.keys = (let(sample.size(length)) for length in self.lengths)
        self.offset = let(sample.size(self.attention.first_query), "offset")
        if self.attention.caches:  # only so much of them is filled
            self.keys = let(self.offset + self.queries, "keys")

    def parts(self, tensors: Sequence[Value]) -> list[Part]:
        """Of q, k and v among the operands, or of their adjoints among the results."""
        return [Part(tensors[tensor], first) for tensor, first in self.attention.columns]

    def is_wanted(self, result: Part) -> bool:
        return result.value in self.frame.kernel.writes

    def start(self, part: Part, head: Index) -> Pointer:
        offset = self.sample.start(part.value.shape) + part.first + head * self.size
        return (self.frame.pointer(part.value) + offset).shared()

    def keys_seen(self, first: Index, count: Index = 1, multiple: int = 1) -> Interval:
        """By any of `count` queries, starting early if need be so as to start at a multiple."""
        if not self.attention.causal:
            return Interval(0, self.keys)
        earliest: Index = 0
        first = first + self.offset
        if window := self.attention.window:
            earliest = divide(maximum(first - (window - 1), 0), multiple)[0] * multiple
        return Interval(let(earliest), let(minimum(first + count, self.keys)))

    def most_seen(self, count: int, multiple: int) -> int:
        """The greatest length of `keys_seen`."""
        is_triangle = self.attention.causal and not self.attention.caches
        most = min(self.most_keys, self.most_queries) if is_triangle else self.most_keys
        window = self.attention.window
        return min(most, window + count + multiple - 2) if window else most

    def queries_seeing(self, first: Index, count: int) -> Interval:
        """Any of `count` keys. There may be none."""
        if not self.attention.causal:
            return Interval(0, self.queries)
        last = self.queries
        if window := self.attention.window:
            last = minimum(last, first + (count + window - 1))
        return Interval(first, let(maximum(last, first)))

    def is_among(self, keys: Lanes, visible: Interval) -> Vec:
        is_early_enough = keys.columns < Vec.index(visible.last)
        if not self.attention.window:
            return is_early_enough
        return is_early_enough & (keys.columns >= Vec.index(visible.first))

    def dropout_factor(self, head: Index, query: Index, keys: Lanes) -> Vec:
        """For these probabilities, as dropout on [batch, heads, T, S] would draw it."""
        attention = self.attention
        # Scores may outnumber what an int32 can count, so this arithmetic must wrap around.
        pair, row, column = (
            index.astype("uint32")
            for index in (
                Vec.index(self.sample.number * attention.heads + head),
                Vec.index(query),
                keys.columns,
            )
        )
        position = (pair * self.most_queries + row) * self.most_keys + column
        random_keys = self.operands[attention.tensors : attention.tensors + 4]
        given = [position, *(self.frame.pointer(key).load() for key in random_keys)]
        arguments = (variable(number, one.dtype) for number, one in enumerate(given))
        stride = attention.heads * self.most_queries * self.most_keys
        return compute(kept_factor(*arguments, p=attention.dropout, stride=stride), given).shared()
