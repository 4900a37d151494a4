"""Adds up the table of starts, on one thread of any target."""

from __future__ import annotations

from functools import partial
from math import prod

from compiler.kernels.frame import Frame
from compiler.primitives.starts import Starts
from compiler.sizes import Length, evaluate
from compiler.tir.builder import Index, choose, let, loop, when
from compiler.tir.memory import Variable
from compiler.tir.vector import Vec


def write_starts(frame: Frame) -> None:
    op = frame.kernel.anchor
    assert op and isinstance(op.primitive, Starts)
    starts, table = op.primitive, frame.pointer(op.results[0])
    given = dict(zip(starts.lengths, map(frame.pointer, op.operands), strict=True))
    totals = [Variable(Vec.index(0), "total") for _ in starts.products]

    def length_of(sample: Index, length: Length) -> Index:
        longest = frame.longest(length.size)
        if length not in given:
            return longest
        own = let((given[length] + sample).load().expr)
        return choose(own > 0, own, longest)

    for sample in loop(starts.entries, "sample"):
        for number, total in enumerate(totals):
            (table + number * starts.entries + sample).store(total.current)
        for _ in when(sample < frame.size(starts.batch.size)):
            for product, total in zip(starts.products, totals, strict=True):
                sizes = (evaluate(size, partial(length_of, sample)) for size in product)
                total.add(Vec.index(prod(sizes)))
