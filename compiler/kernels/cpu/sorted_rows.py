"""An embedding's gradient, which goes into the epilogue one row of the table at a time.

A thread owns a range of rows, and walks the sorted indices that fall in it. So a row's terms are
added in the batch's order, as PyTorch adds them, however many threads there are.

Whether a row rests is read from the optimizer's state each time. Nothing is kept that a write from
outside could make stale, and pages of state that were never written stay unmapped zeros.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce

from compiler.kernels.cpu.epilogue import Epilogue
from compiler.kernels.cpu.prefetch import is_distant, prefetch_row
from compiler.kernels.cpu.team import Team, Worker
from compiler.kernels.point import Point
from compiler.optimise.graph import Value
from compiler.optimise.resting import Rest, rest_of
from compiler.sizes import largest
from compiler.tir.builder import (
    Condition,
    Index,
    Interval,
    between,
    both,
    branch,
    choose,
    divide,
    equal,
    let,
    minimum,
    when,
    while_loop,
)
from compiler.tir.memory import SCALAR, Lanes, Variable, strips, vector_width, vectors
from compiler.tir.vector import Vec

_STRIP_VECTORS = 4  # that hide the latency of a sum
_RANKS_AHEAD = 8  # whose rows are prefetched. Empirical


def add_sorted_rows(team: Team) -> None:
    with team.subroutine() as worker:
        _Table(worker).run()


class _Terms:
    """One embedding's rows, and a cursor that moves through them in the order of their indices."""

    def __init__(self, worker: Worker, operands: Sequence[Value], table_rows: Index) -> None:
        self.rows, self.indices, self.order = map(worker.pointer, operands)
        self.count, self.table_rows = let(worker.count(operands[1].shape)), table_rows
        self.cursor = Variable(Vec.index(0), "cursor")
        self.upcoming = Variable(Vec.index(0), "upcoming")  # the index at the cursor

    def place(self, rank: Index) -> Index:
        return (self.order + rank).load().expr

    def index(self, rank: Index) -> Index:
        """Past the last, it is the table's end."""
        own = (self.indices + self.place(minimum(rank, self.count - 1))).load().expr
        return let(choose(rank < self.count, own, self.table_rows), "index")

    def seek(self, row: Index) -> None:
        """To the first index that is at least `row`, by bisection."""
        low, high = self.cursor, Variable(Vec.index(self.count), "high")
        for _ in while_loop(low.current.expr < high.current.expr):
            middle = divide(low.current.expr + high.current.expr, 2)[0]
            for is_before in branch(self.index(middle) < row):
                (low if is_before else high).set(Vec.index(middle + is_before))
        self.upcoming.set(Vec.index(self.index(low.current.expr)))

    def take(self, row: Index) -> Interval:
        """The ranks of that row's terms."""
        first = self.cursor.current.shared().expr
        for _ in while_loop(equal(self.upcoming.current.expr, row)):
            self.cursor.add(1)
            self.upcoming.set(Vec.index(self.index(self.cursor.current.expr)))
        return Interval(first, self.cursor.current.shared().expr)


class _Table:
    def __init__(self, worker: Worker) -> None:
        self.worker, self.kernel, self.epilogue = worker, worker.kernel, Epilogue(worker)
        operands, (self.gradient,) = worker.team.anchor.operands, worker.team.anchor.results
        self.rows = let(worker.size(self.gradient.shape[0]))
        self.columns = largest(self.gradient.shape[1])
        self.terms = [
            _Terms(worker, operands[first : first + 3], self.rows)
            for first in range(0, len(operands), 3)
        ]
        self.rest = rest_of(self.kernel, worker.slots)
        self.skips = bool(self.rest and self.rest.is_free)
        # The row's gradient. It is zeros but for a touched row.
        self.sums = worker.scratch("sums", self.columns)

    def run(self) -> None:
        (first, last), rest = self._share(), self.rest
        may_rest = self._may_rest() if rest else False
        self.sums.clear(self.columns, self.worker.lanes)
        for terms in self.terms:
            terms.seek(first)
        following = Variable(Vec.index(first), "following")
        for _ in while_loop(following.current.expr < last):
            row = following.current.shared().expr
            self._visit(row, may_rest)
            following.set(Vec.index(choose(both(self.skips, may_rest), self._upcoming(), row + 1)))

    def _visit(self, row: Index, may_rest: Condition) -> None:
        rest, is_touched = self.rest, equal(self._upcoming(), row)
        moves = Variable(Vec.index(1), "moves")
        for has_terms in branch(is_touched):
            if has_terms:
                self._add_up(row)
            elif rest:
                for _ in when(both(may_rest, self._is_zero(rest.watched, row))):
                    moves.set(Vec.index(0))
                    self._finish_resting(rest, row)
        for _ in when(moves.current.expr > 0):
            self._finish(row)
        for _ in when(is_touched):
            self.sums.clear(self.columns, self.worker.lanes)

    def _share(self) -> Interval:
        """If only touched rows are work, each thread gets about as many of the terms."""
        worker, terms = self.worker, self.terms[0]
        if not self.skips:
            return worker.share(self.rows)
        first, last = map(terms.index, worker.share(terms.count))
        return Interval(let(choose(worker.is_first, 0, first), "first"), last)

    def _upcoming(self) -> Index:
        """The next row that the batch touches."""
        return let(minimum(*(terms.upcoming.current.expr for terms in self.terms)), "touched")

    def _may_rest(self) -> Condition:
        """Not if zeros lead to a NaN, as they do with an `eps` of 0 or a norm that is NaN."""
        tensors = (value for value in self.kernel.reads if value.shape == self.gradient.shape)
        point = self._point(0, SCALAR, zeros=tensors)
        terms = (op.operands[0] for op in self.kernel.column_reductions)
        total = sum((point[one] for one in (*self.kernel.element_writes, *terms)), Vec.constant(0))
        return equal(let(choose(total.shared().is_nan().expr, 1, 0), "spoiled"), 0)

    def _add_up(self, row: Index) -> None:
        for terms in self.terms:
            ranks = terms.take(row)
            if self.skips and is_distant(self.worker, self.gradient):
                ahead = terms.index(ranks.last + _RANKS_AHEAD)
                for table in self.kernel.element_writes:
                    prefetch_row(self.worker, table, ahead)
            for strip in strips(self.columns, self.worker.lanes, _STRIP_VECTORS):
                totals = [Variable(Vec.constant(0, width=lanes.width), "total") for lanes in strip]
                for rank in between(*ranks, "rank"):
                    term = (terms.rows + terms.place(rank) * self.columns).shared()
                    for lanes, total in zip(strip, totals, strict=True):
                        total.add(term.load(lanes))
                for lanes, total in zip(strip, totals, strict=True):
                    self.sums.add(total.current, lanes)

    def _is_zero(self, tensors: Sequence[Value], row: Index) -> Condition:
        """By their bits, whose maximum takes one quick instruction and misses no NaN."""
        if not tensors:
            return True
        width = vector_width(self.columns, self.worker.lanes)
        starts = [(self.worker.pointer(value) + row * self.columns).shared() for value in tensors]
        highest = Variable(Vec.constant(0, "uint32", width), "highest")
        for strip in strips(self.columns, width, _STRIP_VECTORS):
            loaded = (start.load(lanes.widened(width)) for start in starts for lanes in strip)
            bits = [vector.bits_as("uint32").shared() for vector in loaded]
            highest.set(reduce(Vec.at_least, [*bits, highest.current]))
        return highest.current.fold(Vec.at_least).equals(0).expr

    def _finish(self, row: Index) -> None:
        def locate(place: Sequence[Index], lanes: Lanes) -> Point:
            known = {self.gradient: self.sums.load(lanes)}
            return Point(self.worker, self.kernel.domain, row, lanes, known)

        length = _STRIP_VECTORS if self.kernel.column_reductions else 1
        for strip in strips(self.columns, self.worker.lanes, length):
            self.epilogue.finish(strip, [1], locate)

    def _finish_resting(self, rest: Rest, row: Index) -> None:
        for lanes in vectors(self.columns, self.worker.lanes) if rest.changed else ():
            self._point(row, lanes, zeros=rest.watched).store(rest.changed)

    def _point(self, row: Index, lanes: Lanes, zeros: Iterable[Value]) -> Point:
        """With a gradient of zero."""
        known = dict.fromkeys([self.gradient, *zeros], Vec.constant(0))
        return Point(self.worker, self.kernel.domain, row, lanes, known)
