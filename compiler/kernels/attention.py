"""What attention's kernels share on every target: where heads lie, and which keys a query sees."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from compiler.kernels.frame import Frame
from compiler.kernels.samples import Sample
from compiler.optimise.graph import Value
from compiler.primitives.attention import Attend, Attention
from compiler.primitives.dropout import kept_factor
from compiler.scalar.expression import variable
from compiler.sizes import largest
from compiler.tir.builder import Index, Interval, choose, divide, equal, let, maximum, minimum
from compiler.tir.memory import Pointer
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

    @property
    def saves_softmax(self) -> bool:
        return isinstance(self.attention, Attend) and self.results[1] in self.frame.kernel.writes

    def softmax_of(self, head: Index, query: Index) -> tuple[Pointer, Pointer]:
        """The highest scores and the reciprocal totals that `Attend` saves, from that query on."""
        saved = self.results[1] if isinstance(self.attention, Attend) else self.operands[-3]
        offset = self.sample.start(saved.shape) + 2 * head * self.queries + query
        peaks = (self.frame.pointer(saved) + offset).shared()
        return peaks, peaks + self.queries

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

    def queries_seeing(self, first: Index, count: Index) -> Interval:
        """Any of `count` keys. There may be none."""
        if not self.attention.causal:
            return Interval(0, self.queries)
        last = self.queries
        if window := self.attention.window:
            last = minimum(last, first + (count + window - 1))
        return Interval(first, let(maximum(last, first)))

    def unless_keys_are_lone(self, factor: float) -> Vec:
        """0 if no query sees two keys: the scores then have no adjoint, not even rounding's."""
        most = minimum(self.keys, self.queries) if self.attention.causal else self.keys
        counts = choose(self.attention.window == 1 or equal(most, 1), 0, 1)
        return Vec.index(counts).astype("float32") * factor

    def sees(self, query: Vec, key: Vec) -> Vec:
        is_seen = key < Vec.index(self.keys)
        if self.attention.causal:
            is_seen &= key <= query + Vec.index(self.offset)
        if window := self.attention.window:
            is_seen &= key > query + Vec.index(self.offset - window)
        return is_seen

    def dropout_factor(self, head: Index, query: Vec, key: Vec) -> Vec:
        """For these probabilities, as dropout on [batch, heads, T, S] would draw it."""
        attention = self.attention
        # Scores may outnumber what an int32 can count, so this arithmetic must wrap around.
        number = Vec.index(self.sample.number * attention.heads + head)
        pair, row, column = (index.astype("uint32") for index in (number, query, key))
        position = (pair * self.most_queries + row) * self.most_keys + column
        random_keys = self.operands[attention.tensors : attention.tensors + 4]
        given = [position, *(self.frame.pointer(key).load() for key in random_keys)]
        arguments = (variable(number, one.dtype) for number, one in enumerate(given))
        stride = attention.heads * self.most_queries * self.most_keys
        return compute(kept_factor(*arguments, p=attention.dropout, stride=stride), given).shared()
