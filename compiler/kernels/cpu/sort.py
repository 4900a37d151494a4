"""A pass of a radix sort. Each task counts its share's digits, and then deals that share out."""

from __future__ import annotations

from collections.abc import Iterator

from compiler.kernels.cpu.team import Team, Worker
from compiler.tir.builder import Index, between, divide, let, loop
from compiler.tir.memory import Pointer, Variable, vectors
from compiler.tir.vector import Vec


def sort_by_digit(team: Team) -> None:
    buckets, one = 1 << team.primitive.bits, Vec.index(1)
    with team.subroutine() as worker:
        counts = worker.partial("counts", buckets, "int32")
        counts.clear(buckets, worker.lanes)
        for _, digit in _own_share(worker):
            (counts + digit).add(one)
    with team.subroutine() as worker:
        free, order = _first_places(worker, buckets), worker.pointer(team.anchor.results[0])
        for place, digit in _own_share(worker):
            (order + (free + digit).load().expr).store(Vec.index(place))
            (free + digit).add(one)


def _own_share(worker: Worker) -> Iterator[tuple[Index, Index]]:
    """Loop over places in the last pass's order, each with the digit of its index."""
    (indices, *order), sort = worker.team.anchor.operands, worker.team.primitive
    for rank in between(*worker.share(worker.count(indices.shape)), "rank"):
        place = (worker.pointer(order[0]) + rank).load().expr if order else rank
        index = (worker.pointer(indices) + place).load()
        yield place, let(divide((index >> sort.shift).expr, 1 << sort.bits)[1], "digit")


def _first_places(worker: Worker, buckets: int) -> Pointer:
    """Where this task's first of each digit goes: after lower digits, and earlier tasks'."""
    counts = worker.partial("counts", buckets, "int32")
    totals, firsts = (worker.scratch(name, buckets, "int32") for name in ("totals", "firsts"))
    for sums in (totals, firsts):
        sums.clear(buckets, worker.lanes)
        for theirs in worker.each_tasks(counts, only_earlier=sums is firsts):
            for lanes in vectors(buckets, worker.lanes):
                sums.add(theirs.load(lanes), lanes)
    lower = Variable(Vec.index(0), "lower")
    for digit in loop(buckets, "digit"):
        (firsts + digit).add(lower.current)
        lower.add((totals + digit).load())
    return firsts
