"""Runs a batch piece by piece, where the code's memory was planned for less than a whole one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import nan, prod
from typing import Any, NamedTuple

import numpy as np

from runtime.artifact import Meta
from runtime.data.ragged import Feed, empty, flat
from runtime.data.signature import Batch, axis_size
from runtime.data.terms import Output
from runtime.executors.base import FIRST_SAMPLE, Controls, Entry, Executor, half_for
from runtime.weighing import Weighing


class Piece(NamedTuple):
    entry: Entry  # that has room for it
    place: slice  # among the batch's samples
    batch: Batch


class _Room(NamedTuple):
    entry: Entry
    samples: int
    capacities: Sequence[tuple[Sequence[Any], int]]  # a product of sizes, and its greatest sum

    def holds(self, sizes: Mapping[str, Any], first: int) -> int:
        """How many samples, from that one on."""
        count = min(self.samples, sizes["batch"] - first)
        for product, capacity in self.capacities:
            each = np.broadcast_to(prod(axis_size(one, sizes) for one in product), sizes["batch"])
            sums = each[first : first + count].cumsum(dtype=np.int64)
            count = int(np.searchsorted(sums, capacity, side="right"))
        return count


class Pieces:
    """An entry may have several plans: the quickest first, and last one that holds any sample."""

    def __init__(self, program: Mapping[str, Any]) -> None:
        described = program["pieces"].items()
        self._rooms = {entry: [_Room(**one) for one in own] for entry, own in described}
        self._is_random = FIRST_SAMPLE in program["tensors"]

    @staticmethod
    def of(meta: Meta) -> Pieces | None:
        """None if whole batches fit."""
        return Pieces(meta["program"]) if meta["program"].get("pieces") else None

    def cut(self, entry: Entry, batch: Batch) -> Iterator[Piece]:
        """The samples stay in order. One that is too long for the quickest plan runs alone."""
        (quickest, *slower), first = self._rooms[entry], 0
        while first < batch.sizes["batch"]:
            room, count = quickest, quickest.holds(batch.sizes, first)
            if not count:
                room, count = next(one for one in slower if one.holds(batch.sizes, first)), 1
            place = slice(first, first + count)
            yield Piece(room.entry, place, batch.part(place))
            first += count

    def run(
        self,
        executor: Executor,
        weighing: Weighing,
        divisors: Mapping[str, float],
        entry: Entry,
        batch: Batch,
        controls: Controls,
        observe: Callable[[Batch, float | None], None],
    ) -> float:
        """Give the loss, and add the gradients, that the whole batch would.

        `divisors` stand in for those of its class terms. `observe` gets each piece and its loss,
        while its results are still in place, or None for one that did not run.
        """
        whole, total = weighing.of(batch), 0.0
        totals = weighing.own_divisors(batch) | dict(divisors)
        for piece in self.cut(entry, batch):
            weight = weighing.of(piece.batch)
            half = half_for(piece.entry, piece.batch.feeds)
            if not weight and entry == "backward":  # its mean would divide by zero
                if half == piece.entry:
                    self.run(
                        executor, weighing, divisors, "evaluate", piece.batch, controls, observe
                    )
                else:  # `evaluate` lacks its inputs, but no score counts an ignored target
                    observe(piece.batch, None)
                continue
            share = weight and weight / whole
            given = {name: divisor * share for name, divisor in totals.items()}
            given |= {FIRST_SAMPLE: piece.place.start} if self._is_random else {}
            for name, number in given.items():
                executor.write(name, np.array(number, np.float32))
            own = controls._replace(loss_weight=controls.loss_weight * share)
            loss = executor.run(half, piece.batch.feeds, piece.batch.sizes, own)
            observe(piece.batch, loss)
            total += loss * share if weight else 0
        return total if whole else nan


def joined(
    outputs: Sequence[Output],
    sizes: Mapping[str, Any],
    parts: Iterable[tuple[slice, Mapping[str, Feed]]],
) -> dict[str, Feed]:
    """All samples' outputs, from those of runs of them. Each is copied before the next is made."""
    whole = {output.name: empty(output.shape, sizes) for output in outputs}
    for place, part in parts:
        for name, own in part.items():
            flat(whole[name][place])[...] = flat(own)
    return whole
