"""Scores over many batches, as if they had been one.

A NumPy call takes as long as a tiny model's step. So a batch's outputs are only set aside, and
measured with those of many others. Where a block ends depends on the batches alone, and a stored
tally includes what waits, so that a resumed run adds up the very same numbers.
"""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from io import BytesIO
from math import isnan, nan
from typing import Any, NamedTuple

import numpy as np

from runtime.data.ragged import edges_of
from runtime.data.reading import Reading
from runtime.data.signature import Array, Batch, Signature
from runtime.executors.base import OUTPUT
from runtime.parallel import Ranks
from runtime.scores import KINDS
from runtime.scores.confusion import Confusion
from runtime.scores.measures import Errors, Measure, ReadOutput, Sums, measures_of
from runtime.scores.ranking import Ranking

_BLOCK_BYTES = 1 << 17  # of an output
# The distinct scores up to which `auc` is exact. Those of a training epoch go into every save.
_BUCKETS, _TRAINING_BUCKETS = 1 << 19, 1 << 12


class Results(NamedTuple):
    scores: dict[str, float]
    confusions: list[Confusion]
    samples: int


class Scoring:
    """Which scores a model has, for data that has been through `reading`."""

    def __init__(self, signature: Signature, reading: Reading, is_training: bool = False) -> None:
        self.reading, self.measures = reading, measures_of(signature, reading.scales)
        self.buckets = _TRAINING_BUCKETS if is_training else _BUCKETS
        # Ranking every class of every sample would take a good part of a small model's epoch.
        self.ranked = [
            one for one in self.measures if one.curves == 1 or (one.curves and not is_training)
        ]
        self.names: dict[str, tuple[str, str]] = {}  # each one's output and kind
        for kind in KINDS:
            having = [m for m in self.measures if kind in m.kinds or (kind == "auc" and m.curves)]
            for measure in having if kind != "auc" else self.ranked:
                output = measure.output.name
                if measure is having[0]:
                    self.names[kind] = output, kind
                if len(having) > 1:
                    self.names[f"{kind}_{output}"] = output, kind
        self.loss_output = next(
            (m.output.name for m in self.measures if isinstance(m, Errors) and m.gives_loss), None
        )


class _Account:
    """What one process has seen of one output."""

    def __init__(self, measure: Measure, scoring: Scoring) -> None:
        self.measure = measure
        self.ranking = Ranking(scoring.buckets) if measure in scoring.ranked else None
        self.sums: Sums = {}
        self._values, self._targets = bytearray(), bytearray()  # that wait
        self._dtypes: tuple[np.dtype[Any], ...] = ()

    def add(self, values: Array, target: Array) -> None:
        if values.nbytes >= _BLOCK_BYTES:
            self._count(values.ravel(), target.ravel())
        else:
            self._set_aside(values, target)

    def add_each(self, values: Array, target: Array, edges: Array) -> None:
        """Joined batches, which start at `edges` in the target. Blocks end as they do in `add`."""
        values, target = values.reshape(target.size, -1), target.ravel()
        sizes, first = edges * values[0].nbytes, 0
        while first < len(edges) - 1:
            # Only the last of these can fill the block, or be one by itself.
            last = int(sizes[:-1].searchsorted(sizes[first] + _BLOCK_BYTES - len(self._values)))
            start, middle, stop = edges[[first, last - 1, last]]
            self._set_aside(values[start:middle], target[start:middle])
            self.add(values[middle:stop], target[middle:stop])
            first = last

    def _set_aside(self, values: Array, target: Array) -> None:
        if (dtypes := (values.dtype, target.dtype)) != self._dtypes:
            self.settle()
            self._dtypes = dtypes
        self._values += values.tobytes()
        self._targets += target.tobytes()
        if len(self._values) >= _BLOCK_BYTES:
            self.settle()

    def settle(self) -> None:
        if self._values:
            self._count(*self._block())
            self._values, self._targets = bytearray(), bytearray()

    @np.errstate(all="ignore")
    def sums_so_far(self) -> Sums:
        """Ends no block."""
        return _added([self.sums, self.measure.sums(*self._block()) if self._values else {}])

    def to_json(self) -> dict[str, Any]:
        stored: dict[str, Any] = {"sums": {name: _text(one) for name, one in self.sums.items()}}
        if self._values:
            stored["waiting"] = list(map(_text, self._block()))
        if ranking := self.ranking:
            ranking.settle()
            stored["ranking"] = [ranking.dropped_bits, _text(ranking.keys), _text(ranking.counts)]
        return stored

    def take_up(self, stored: Mapping[str, Any]) -> None:
        self.sums = _added([self.sums, {name: _array(one) for name, one in stored["sums"].items()}])
        if self.ranking and "ranking" in stored:
            bits, keys, counts = stored["ranking"]
            other = Ranking(self.ranking.most_buckets, bits, _array(keys), _array(counts))
            self.ranking.absorb(other)
        # A rebuild may have made a wide head of the output, or the reverse.
        if "waiting" in stored:
            values, target = map(_array, stored["waiting"])
            if (values.dtype.kind == "i") == self.measure.output.gives_best:
                self.add(values, target)

    @np.errstate(all="ignore")  # the loss tells of what is not finite
    def _count(self, values: Array, target: Array) -> None:
        self.sums = _added([self.sums, self.measure.sums(values, target)])
        if self.ranking:
            self.ranking.add(*self.measure.ranked(values, target))

    def _block(self) -> tuple[Array, Array]:
        of_values, of_targets = self._dtypes
        return np.frombuffer(self._values, of_values), np.frombuffer(self._targets, of_targets)


class Tally:
    """All ranks have the same counts and loss, and each keeps the accounts of its own samples."""

    __slots__ = ("_accounts", "_ranks", "_scoring", "loss_sum", "samples", "weight")

    def __init__(self, scoring: Scoring, ranks: Ranks) -> None:
        self._scoring, self._ranks = scoring, ranks
        self._accounts = {one.output.name: _Account(one, scoring) for one in scoring.measures}
        self.samples = 0
        self.weight = 0.0  # of the batches, as `Weighing` gives it
        self.loss_sum = 0.0  # as the compiled code has it

    def add(self, batch: Batch, loss: float, weight: float, read: ReadOutput) -> None:
        for account in self._accounts.values():
            account.add(*account.measure.read(batch, read))
        self.samples += batch.sizes["batch"]
        # The mean of no targets is NaN, and says nothing about the model.
        if weight:
            self.weight += weight
            self.loss_sum += loss * weight

    def add_each(self, joined: Batch, losses: Array, weights: Array, read: ReadOutput) -> None:
        """As `add` does with each batch in turn, to the bit. A loss of no weight is 0."""
        for account in self._accounts.values():
            edges = edges_of(account.measure.target.shape, joined.sizes, joined.calls)
            account.add_each(*account.measure.read(joined, read), edges)
        self.samples += joined.sizes["batch"]
        self.weight = _sum_in_turn(self.weight, weights)
        self.loss_sum = _sum_in_turn(self.loss_sum, np.multiply(losses, weights, dtype=np.float64))

    @contextmanager
    def shared(self) -> Iterator[None]:
        """What each rank adds within the block counts for all."""
        before = self.samples, self.weight, self.loss_sum
        self.samples, self.weight, self.loss_sum = 0, 0.0, 0.0
        yield
        own = np.array([self.samples, self.weight, self.loss_sum], np.float64)
        self._ranks.add_up(own)
        samples, self.weight, self.loss_sum = (own + before).tolist()
        self.samples = int(samples)

    @property
    def loss(self) -> float:
        """So far, and without asking other ranks."""
        if name := self._scoring.loss_output:
            account = self._accounts[name]
            sums = account.sums_so_far()
            return account.measure.scores(sums).get("loss", nan) if sums else nan
        return self.loss_sum / self.weight if self.weight else nan

    def finish(self) -> Results:
        """Over all ranks. Nothing may be added after it."""
        each: dict[str, dict[str, float]] = {}
        scoring, confusions = self._scoring, []
        for name, account in self._accounts.items():
            account.settle()
            parts = self._ranks.gather((account.sums, account.ranking))
            sums = _added(one for one, _ in parts)
            each[name] = account.measure.scores(sums) if sums else {}
            if rankings := [one for _, one in parts if one]:
                for other in rankings[1:]:
                    rankings[0].absorb(other)
                each[name]["auc"] = rankings[0].area()
            if "matrix" in sums and not scoring.reading.vocabulary:
                classes = scoring.reading.names_of(account.measure.target.name).classes
                confusions.append(Confusion.of(name, classes, sums["matrix"]))
        loss = each[scoring.loss_output].get("loss", nan) if scoring.loss_output else self.loss
        named = {
            name: each[own].get(kind, nan)
            for name, (own, kind) in scoring.names.items()
            if kind != "auc" or not isnan(each[own][kind])  # it takes targets of two classes
        }
        return Results({"loss": loss, **named}, confusions, self.samples)

    def to_json(self) -> dict[str, Any]:
        """With every rank's accounts."""
        own = {name: account.to_json() for name, account in self._accounts.items()}
        totals = {"samples": self.samples, "weight": self.weight, "loss_sum": self.loss_sum}
        return {**totals, "accounts": self._ranks.gather(own)}

    def take_up(self, stored: Mapping[str, Any]) -> None:
        """From `to_json`, by any number of ranks."""
        self.samples, self.loss_sum = stored["samples"], stored["loss_sum"]
        if "targets" in stored:  # format 1
            self.weight, right = stored["targets"], np.array([stored["correct"], stored["targets"]])
            stored = {"accounts": [{OUTPUT: {"sums": {"right": _text(right)}}}]}
        else:
            self.weight = stored["weight"]
        for accounts in stored["accounts"][self._ranks.rank :: self._ranks.size]:
            for name in accounts.keys() & self._accounts.keys():
                self._accounts[name].take_up(accounts[name])


@np.errstate(invalid="ignore")
def _sum_in_turn(start: float, terms: Array) -> float:
    """`sum` would add them in pairs."""
    return float(np.concatenate(([start], terms)).cumsum()[-1])


def _added(parts: Iterable[Sums]) -> Sums:
    total: Sums = {}
    for part in parts:
        for name, one in part.items():
            total[name] = total[name] + one if name in total else one
    return total


def _text(array: Array) -> str:
    np.save(file := BytesIO(), array)
    return b64encode(file.getvalue()).decode()


def _array(text: str) -> Array:
    array: Array = np.load(BytesIO(b64decode(text)))
    return array
