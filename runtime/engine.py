"""The calls into compiled code that use and change a model's state."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from math import inf, isfinite
from pathlib import Path

import numpy as np

from runtime.artifact import Learned, Meta
from runtime.data.dataset import Dataset
from runtime.data.ragged import Feed, shaped
from runtime.data.reading import Reading
from runtime.data.signature import Array, Batch
from runtime.data.tokens import Tokenizer
from runtime.executors.base import (
    LOSS,
    Controls,
    Entry,
    Executor,
    half_for,
    output_name,
)
from runtime.learner import Learner
from runtime.pace import Pace
from runtime.parallel import Ranks
from runtime.pieces import Pieces, joined
from runtime.scores.measures import LossInTargetUnits
from runtime.scores.tally import Results, Scoring, Tally
from runtime.settings import warn_of_schedule

_NO_CONTROLS = Controls()
Tallies = Tally | LossInTargetUnits  # each reads a piece's outputs before the next replaces them


class Engine(Learner):
    """It takes checked batches, from one thread at a time."""

    ranks = Ranks()

    def __init__(
        self,
        executor: Executor,
        meta: Meta,
        learned: Learned,
        directory: Path,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        super().__init__(executor, meta, learned, directory, tokenizer)
        self._divisors: dict[str, float] = {}  # those that are not 0, as last written
        self._pieces, self._has_fronts = Pieces.of(meta), bool(meta["program"].get("fronts"))
        self.pace = Pace(meta)  # only what it has cut may be given as joined batches

    @property
    def training_entry(self) -> Entry:
        """The one to which `learn` gives its batches."""
        is_apart = self._pieces or self.settings.accumulate > 1 or self.ranks.size > 1
        return "backward" if is_apart else "step"

    def own_part(self, dataset: Dataset) -> Dataset:
        """The data set whose batches this engine takes, out of those that all ranks take."""
        return dataset

    def learn(self, batch: Batch, lr: float, tally: Tally) -> int:
        """Train on a batch or on joined ones, and add their results to `tally`.

        It gives how many they were, up to the first whose loss is not finite.
        """
        if batch.calls == 1:
            self._give_divisors(batch)
            self.train(batch, lr, tally)
            return 1
        self._begin_changing()
        controls = self._controls(lr, 1.0)
        self.counters.updates += batch.calls
        self.counters.batches += batch.calls
        losses = self._repeat("step", batch, controls, tally)
        if isfinite(tally.loss_sum):
            return batch.calls
        first = int(np.isfinite(losses).argmin())
        tally.loss_sum = float(losses[first])
        return first + 1

    def step(self, batch: Batch, lr: float, tally: Tallies | None = None) -> float:
        """Train on a batch outside a run, and return its loss."""
        if self._divisors:
            self._write_divisors({})
        if self.counters.updates >= self._warning_due:
            warn_of_schedule(self._warning_due)
            self._warning_due = inf
        return self.train(batch, lr, tally)

    def train(self, batch: Batch, lr: float, tally: Tallies | None = None) -> float:
        """What `learn` and `step` share. Every `accumulate`-th batch ends in an update."""
        self._begin_changing()
        if self.settings.accumulate > 1:
            weight = self.weighing.of(batch)
            loss = self._backward(batch, weight, weight, tally)
            self._apply_if_due(batch, lr)
            return loss
        counters = self.counters
        controls = Controls(lr, counters.updates, counters.batches, self.settings.seed)
        if self._pieces:
            return self._step_in_pieces(batch, controls, tally)
        # Counted first: Ctrl-C during the compiled call takes effect just after it.
        counters.updates += 1
        counters.batches += 1
        return self._run("step", batch, controls, tally)

    def _step_in_pieces(self, batch: Batch, controls: Controls, tally: Tallies | None) -> float:
        try:
            loss = self._run("backward", batch, controls, tally)
        except BaseException:  # after Ctrl-C, the pieces so far must not enter the next step
            self._clear_gradients()
            raise
        self.counters.updates += 1
        self.counters.batches += 1
        self.executor.run("apply", {}, batch.sizes, controls)
        return loss

    def _run(self, entry: Entry, batch: Batch, controls: Controls, tally: Tallies | None) -> float:
        """An entry that has a loss."""
        if self._pieces:
            observe = partial(self._add, tally)
            given = self.executor, self.weighing, self._divisors
            return self._pieces.run(*given, entry, batch, controls, observe)
        entry = half_for(entry, batch.feeds) if self._has_fronts else entry
        loss = self.executor.run(entry, batch.feeds, batch.sizes, controls)
        self._add(tally, batch, loss)
        return loss

    def _repeat(self, entry: Entry, joined: Batch, controls: Controls, tally: Tally) -> Array:
        """`_run` for each of the batches, in one foreign call."""
        weights, divisors = self.weighing.of_each(joined), self.weighing.divisors_of_each(joined)
        self._divisors = dict.fromkeys(divisors, 1.0)
        given = joined.feeds, joined.sizes, controls, joined.calls, divisors
        results = self.executor.repeat(half_for(entry, joined.feeds), *given)
        losses = np.where(weights, results[LOSS], 0)
        tally.add_each(joined, losses, weights, lambda name: results[output_name(name)])
        return losses

    def _backward(
        self, batch: Batch, weight: float, all_weight: float, tally: Tallies | None
    ) -> float:
        """Add a batch's gradients to those that wait. `all_weight` counts other ranks' too.

        Each target weighs as it would if every batch of the update were full.
        """
        most = self.weighing.most
        controls = self._controls(0.0, weight / most / self.settings.accumulate)
        self.counters.batches += 1
        self.counters.accumulated += 1
        self.counters.targets_lacking += most - all_weight
        return self._run("backward", batch, controls, tally) if batch.sizes["batch"] else 0.0

    def _apply_if_due(self, last: Batch, lr: float) -> None:
        counters, controls = self.counters, self._controls(lr, 1.0)
        if counters.accumulated < self.settings.accumulate:
            return
        if lacking := counters.targets_lacking:
            most = self.weighing.most * counters.accumulated
            factor = most / (most - lacking) if most > lacking else 1
            self.executor.combine_gradients(lambda sums: np.multiply(sums, factor, out=sums))
        counters.updates += 1
        counters.accumulated = counters.targets_lacking = 0
        self.executor.run("apply", {}, last.sizes, controls)

    def gradients(self, batch: Batch) -> dict[str, Array]:
        """The gradients that the next step would compute, with all state left as it was."""
        self.weighing.require_class_weights()
        self._write_divisors({})
        self._state.load_all()
        touched = [*self._statistics, *(self._gradients if self.counters.accumulated else ())]
        before = {name: self.executor.read(name) for name in touched}
        try:
            if self.counters.accumulated:
                self._clear_gradients()
            self._run("backward", batch, self._controls(0.0, 1.0), None)
            return {name: self._state.gradient(name) for name in self._trained}
        finally:
            self._clear_gradients()
            for name, tensor in before.items():
                self.executor.write(name, tensor)

    def predict(self, batch: Batch) -> dict[str, Feed]:
        """The outputs by name, which are valid until the next call."""
        if self._pieces:
            pieces = self._pieces.cut("predict", batch)
            parts = ((piece.place, self._predict(piece.batch)) for piece in pieces)
            return joined(self.signature.outputs, batch.sizes, parts)
        return self._predict(batch)

    def _predict(self, batch: Batch) -> dict[str, Feed]:
        executor, outputs, given = self.executor, {}, (batch.feeds, batch.sizes, _NO_CONTROLS)
        if batch.calls == 1:
            executor.run("predict", *given)
            results = None
        else:
            results = executor.repeat("predict", *given, batch.calls, {})
        for output in self.signature.outputs:
            values = results[output_name(output.name)] if results else executor.output(output.name)
            outputs[output.name] = (
                shaped(values, output.shape, batch.sizes) if batch.ragged else values
            )
        return outputs

    def predictions(self, dataset: Dataset) -> Iterator[dict[str, Feed]]:
        return map(self.predict, self.pace.cut("predict", dataset.joined(self.signature.batch)))

    def score(self, batch: Batch, tally: Tally) -> None:
        """Add a batch's results in evaluation mode to `tally`."""
        if batch.calls > 1:
            self._repeat("evaluate", batch, _NO_CONTROLS, tally)
            return
        self._give_divisors(batch)
        if batch.sizes["batch"]:
            self._run("evaluate", batch, _NO_CONTROLS, tally)

    def evaluate(self, batches: Iterable[Batch], reading: Reading) -> Results:
        self.weighing.require_class_weights()
        tally = Tally(Scoring(self.signature, reading), self.ranks)
        for batch in self.pace.cut("evaluate", batches):
            self.score(batch, tally)
        return tally.finish()

    def _add(self, tally: Tallies | None, batch: Batch, loss: float | None) -> None:
        if isinstance(tally, Tally) and loss is None:
            tally.samples += batch.sizes["batch"]
        elif tally and loss is not None:
            tally.add(batch, loss, self.weighing.of(batch), self.executor.output)

    def _give_divisors(self, batch: Batch) -> None:
        if self.weighing.divided:
            self._write_divisors(self.weighing.divisors(batch, self.ranks))

    def _write_divisors(self, divisors: dict[str, float]) -> None:
        for name in {*divisors, *self._divisors}:
            self.executor.write(name, np.array(divisors.get(name, 0), np.float32))
        self._divisors = divisors

    def _clear_gradients(self) -> None:
        self.executor.combine_gradients(lambda gradients: gradients.fill(0))

    def _controls(self, lr: float, weight: float) -> Controls:
        return Controls(
            lr, self.counters.updates, self.counters.batches, self.settings.seed, weight
        )
