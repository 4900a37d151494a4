"""A model's state, and the calls into compiled code that use and change it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from math import inf, isfinite
from pathlib import Path
from typing import Any

import numpy as np

from runtime.artifact import Counters, Learned, Meta
from runtime.artifact.streams import Stream, Streamed, Tensors, streams_of
from runtime.artifact.tensor_file import spill
from runtime.data.dataset import Dataset
from runtime.data.ragged import Feed, shaped
from runtime.data.reading import Reading
from runtime.data.signature import Array, Batch, Signature
from runtime.data.tokens import Tokenizer
from runtime.executors.base import (
    LOSS,
    RUN_LENGTH,
    Controls,
    Entry,
    Executor,
    average_name,
    gradient_name,
    half_for,
    output_name,
)
from runtime.pace import Pace
from runtime.parallel import Ranks
from runtime.pieces import Pieces, joined
from runtime.scores.measures import LossInTargetUnits
from runtime.scores.tally import Results, Scoring, Tally
from runtime.settings import Settings, warn_of_schedule
from runtime.state import State
from runtime.weighing import Weighing

_NO_CONTROLS = Controls()
Tallies = Tally | LossInTargetUnits  # each reads a piece's outputs before the next replaces them


class Engine:
    """It takes checked batches, from one thread at a time."""

    ranks = Ranks()
    counters: Counters
    _warning_due: float  # the update from which the schedule is of no use
    records: Learned  # the state that compiled code never sees; its other fields are not kept up

    def __init__(
        self,
        executor: Executor,
        meta: Meta,
        learned: Learned,
        directory: Path,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        """Large copies of the state are set aside in `directory`."""
        self._state, self.directory = State(executor, meta, directory), directory
        self.meta, self.signature = meta, Signature.from_meta(meta, tokenizer)
        self.edition = 0  # grows whenever weights that no step trains may have been replaced
        self._has_fronts = bool(meta["program"].get("fronts"))
        self.shapes = {one["name"]: tuple(one["shape"]) for one in meta["parameters"]}
        self._trained = [one["name"] for one in meta["parameters"] if one["trained"]]
        self.frozen = [
            one["name"] for one in meta["parameters"] if not (one["trained"] or one["is_statistic"])
        ]
        self._statistics = [one["name"] for one in meta["parameters"] if one["is_statistic"]]
        self._slots = list(meta["optimizer_state"])
        self._gradients = [gradient_name(name) for name in self._trained]
        self._averages = {name: average_name(name) for name in meta.get("averages", ())}
        self._divisors: dict[str, float] = {}  # those that are not 0, as last written

        self.settings, self._pieces = Settings.from_meta(meta), Pieces.of(meta)
        self.pace = Pace(meta)  # only what it has cut may be given as joined batches
        self.restore(learned)

    @property
    def executor(self) -> Executor:
        return self._state.executor

    @executor.setter
    def executor(self, executor: Executor) -> None:
        self._state.abandon(executor)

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

    def parameters(self, averaged: bool = False) -> dict[str, Array]:
        stored = self._averages if averaged else {}
        return {name: self._state.read(stored.get(name, name)) for name in self.shapes}

    def write(self, parameters: Tensors) -> None:
        """Replace some parameters and their averages, also for an unfinished run that goes on."""
        streams = self._with_averages(streams_of(parameters))
        self.edition += not parameters.keys() <= set(self._trained)
        self._state.write(streams)
        latest, best = (
            Streamed({n: one for n, one in kept.items() if n.partition("/")[2] not in streams})
            for kept in map(streams_of, (self.records.latest, self.records.best))
        )
        self.note(latest=latest, best=best)

    def take(self, weights: Tensors) -> None:
        """Replace some parameters and averages by those of a kept snapshot."""
        self.edition += 1
        self._state.set(streams_of(weights))

    def restart_optimizer(self) -> None:
        """The compiled code has one count for the schedule and the bias correction."""
        self._state.set(dict.fromkeys(self._slots))
        self.counters.earlier_updates += self.counters.updates
        self.counters.updates = 0

    def set_run_length(self, updates: int) -> None:
        self.counters.run_length = updates
        self._give()

    def adopt(self, reading: Reading) -> None:
        self.note(data=reading.to_json(), data_files=reading.files)
        self._give()

    def note(self, **changes: Any) -> None:
        """Change fields of `records`."""
        self.records = replace(self.records, **changes)

    @property
    def is_trained(self) -> bool:
        return self.records.is_trained or self.counters.batches > 0

    def snapshot(self) -> Learned:
        """All state, with nothing copied: save it or `keep` it before the next change."""
        return replace(
            self.records,
            parameters=self._state.streams(self.shapes),
            averages=self._state.streams(self._averages.values()),
            is_trained=self.is_trained,
            optimizer=self._state.streams(self._slots),
            gradients=self._state.streams(self._gradients if self.counters.accumulated else ()),
            counters=replace(self.counters),
        )

    def keep(self, *groups: Tensors) -> None:
        """Make a snapshot's tensors outlast changes. Those that are saved cost nothing."""
        spill(streams_of(*groups), self.directory)

    def restore(self, snapshot: Learned) -> None:
        """From a snapshot that was saved or kept."""
        self.edition += 1
        held = self._with_averages(snapshot.weights)
        held |= streams_of(snapshot.optimizer, snapshot.gradients)
        self._state.set(dict.fromkeys((*self._slots, *self._gradients)) | held)
        self.counters = replace(snapshot.counters)
        self.records = replace(snapshot, parameters={}, averages={}, optimizer={}, gradients={})
        self._give()

    def _with_averages(self, weights: dict[str, Stream]) -> dict[str, Stream]:
        """A parameter that comes with no average is its own."""
        pairs = self._averages.items()
        return {average: weights[name] for name, average in pairs if name in weights} | weights

    def _add(self, tally: Tallies | None, batch: Batch, loss: float | None) -> None:
        if isinstance(tally, Tally) and loss is None:
            tally.samples += batch.sizes["batch"]
        elif tally and loss is not None:
            tally.add(batch, loss, self.weighing.of(batch), self.executor.output)

    def _give(self) -> None:
        """Follow the run's length and the class weights, and pass them to the compiled code."""
        self.weighing = Weighing(self.signature, self.records)
        tensors, (updates, is_zero) = self.weighing.tensors, self.settings.schedule_end
        if self.settings.takes_run_length:
            updates = self.counters.run_length
            tensors[RUN_LENGTH] = np.array(updates, np.float32)
        self._warning_due = updates if is_zero or not updates else inf
        for name, tensor in tensors.items():
            self.executor.write(name, tensor)

    def _give_divisors(self, batch: Batch) -> None:
        if self.weighing.divided:
            self._write_divisors(self.weighing.divisors(batch, self.ranks))

    def _write_divisors(self, divisors: dict[str, float]) -> None:
        for name in {*divisors, *self._divisors}:
            self.executor.write(name, np.array(divisors.get(name, 0), np.float32))
        self._divisors = divisors

    def _begin_changing(self) -> None:
        if not self._state.is_changing:
            self._state.begin_changing()
            # An unfinished run cannot go on after other training.
            self.note(latest={}, best={})

    def _clear_gradients(self) -> None:
        self.executor.combine_gradients(lambda gradients: gradients.fill(0))

    def _controls(self, lr: float, weight: float) -> Controls:
        return Controls(
            lr, self.counters.updates, self.counters.batches, self.settings.seed, weight
        )
