"""A dense layer on a single row, as in generating a token: x [1, inputs] to [1, outputs].

Each weight is used once, so it is widened in registers, and the time is that of reading the words.
A block's codes are multiplied as they stand, and its scale and offset applied to their sum:

    sum(x * (code * scale + offset)) = scale * sum(x * code) + offset * sum(x)

Nor is a code shifted down. It is masked where it lies, and x is divided by that power of two.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from math import gcd

from compiler.kernels.cpu.epilogue import Epilogue
from compiler.kernels.cpu.prefetch import LINE_FLOATS
from compiler.kernels.cpu.stored import StoredWeights
from compiler.kernels.cpu.team import Worker
from compiler.kernels.cpu.tile import block_sizes
from compiler.kernels.geometry import Factors
from compiler.kernels.point import Operand, Point
from compiler.primitives.widening import halves
from compiler.tir.builder import Index, between, let, loop
from compiler.tir.memory import Lanes, Pointer, Variable, cover, vectors
from compiler.tir.vector import Vec
from runtime.executors.words import TERMS_IN_BLOCK

_SUMS_IN_FLIGHT = 6  # enough to hide the latency of a multiply-add behind the widening
_BYTES_AHEAD = 2048


def multiply_row(worker: Worker, epilogue: Epilogue) -> None:
    result, factors = worker.team.anchor.results[0], Factors.of(worker.team.anchor)
    filter = factors[0].filter
    columns = cover(filter.panel, worker.lanes)
    products = [_Product(worker, f"row{n}", one, columns) for n, one in enumerate(factors)]
    sums = worker.scratch("row_products", filter.panel)
    for panel in between(*worker.share(filter.panels), "panel"):
        column = let(panel * filter.panel, "column")
        for lanes, *terms in zip(columns, *(one.panel(column) for one in products), strict=True):
            sums.store(_total(terms), lanes)

        def locate(place: Sequence[Index], lanes: Lanes, column: Index = column) -> Point:
            known = {result: (sums - column).load(Lanes(lanes.start, lanes.width))}
            return Point(worker, worker.kernel.domain, 0, lanes, known)

        for width in block_sizes(panel, filter.panel, filter.outputs):
            epilogue.finish(cover(width, worker.lanes, column), [1], locate)


class _Product:
    def __init__(self, worker: Worker, name: str, factors: Factors, columns: list[Lanes]) -> None:
        self.worker, self.filter, self.columns = worker, factors.filter, columns
        self.words = self.filter.words
        self.stored = StoredWeights(worker, factors.weights, self.filter)
        self.ways = -(-_SUMS_IN_FLIGHT // len(columns))
        self.blocks = -(-self.filter.inputs // TERMS_IN_BLOCK)
        self.x = worker.scratch(name, self.blocks * TERMS_IN_BLOCK)
        self.x_sums = worker.scratch(f"{name}_sums", self.blocks)
        self._stage(Operand(worker, factors.source))

    def _stage(self, source: Operand) -> None:
        worker, words, inputs = self.worker, self.words, self.filter.inputs
        if inputs % TERMS_IN_BLOCK:
            (self.x + (self.blocks - 1) * TERMS_IN_BLOCK).clear(TERMS_IN_BLOCK, worker.lanes)
        for lanes in vectors(inputs, worker.lanes):
            self.x.store(source.row(0, lanes), lanes)
        if not words.is_quantised:
            return
        for block in loop(self.blocks, "block"):
            own, parts = self.x + block * TERMS_IN_BLOCK, cover(TERMS_IN_BLOCK, worker.lanes)
            loaded = [own.load(lanes) for lanes in parts]
            (self.x_sums + block).store(_total(loaded).fold(Vec.__add__))
            for lanes, x in zip(parts, loaded, strict=True):
                place = lanes.columns.masked_bits(words.terms_in_word - 1)
                shift = place.equals(words.terms_in_word - 1).select(0, place * words.bits)
                own.store(x * ((127 - shift) << 23).bits_as("float32"), lanes)

    def panel(self, column: Index) -> list[Vec]:
        words, filter = self.words, self.filter
        starts = self.stored.columns(0, column, self.columns)
        totals = [Variable(Vec.constant(0, width=one.width), "total") for one in self.columns]
        for block in loop(self.blocks, "block"):
            firsts = [one + block * words.words_in_block * filter.panel for one in starts]
            codes = [first + filter.panel * words.is_quantised for first in firsts]
            x = self.x + block * TERMS_IN_BLOCK
            self._prefetch(firsts[0], filter.panel * words.is_quantised)
            for terms in block_sizes(block, TERMS_IN_BLOCK, filter.inputs):
                sums = self._block(codes, x, -(-terms // words.terms_in_word))
                for first, lanes, total, own in zip(
                    firsts, self.columns, totals, sums, strict=True
                ):
                    if words.is_quantised:
                        scale, offset = halves(first.load(lanes))
                        own = own * scale + (self.x_sums + block).load() * offset
                    total.add(own)
        return [total.current for total in totals]

    def _block(self, codes: Sequence[Pointer], x: Pointer, count: int) -> list[Vec]:
        """The products with `count` words of each output."""
        panel, in_word = self.filter.panel, self.words.terms_in_word
        sums = [
            [Variable(Vec.constant(0, width=lanes.width), "sum") for _ in range(self.ways)]
            for lanes in self.columns
        ]
        unrolled = gcd(count, max(8 // in_word, 1))
        for step in loop(count // unrolled, "step"):
            self._prefetch(codes[0] + step * unrolled * panel, unrolled * panel)
            for word in range(unrolled):
                row = (step * unrolled + word) * panel
                loaded = [
                    (one + row).load(lanes) for one, lanes in zip(codes, self.columns, strict=True)
                ]
                for place, term in enumerate(range(word * in_word, (word + 1) * in_word)):
                    factor = (x + step * unrolled * in_word + term).load()
                    for ways, vector in zip(sums, loaded, strict=True):
                        ways[term % self.ways].add(self._term(vector, place) * factor)
        return [_total([way.current for way in ways]) for ways in sums]

    def _term(self, word: Vec, place: int) -> Vec:
        words = self.words
        if not words.is_quantised:
            return halves(word)[place] if words.storage == "bf16" else word
        shift = place * words.bits
        if place == words.terms_in_word - 1:  # where it lies, it would reach the sign
            return (word.astype("uint32") >> shift).astype("int32").astype("float32")
        return word.masked_bits(((1 << words.bits) - 1) << shift).astype("float32")

    def _prefetch(self, words: Pointer, count: int) -> None:
        for line in range(0, count, LINE_FLOATS) if self.worker.lanes > 1 else ():
            (words + (_BYTES_AHEAD // 4 + line)).prefetch()


def _total(terms: Sequence[Vec]) -> Vec:
    return reduce(Vec.__add__, terms)
