"""All that a model has learned, as it is read, replaced, set aside and restored."""

from __future__ import annotations

from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any

import numpy as np

from runtime.artifact import Counters, Learned, Meta
from runtime.artifact.streams import Stream, Streamed, Tensors, streams_of
from runtime.artifact.tensor_file import spill
from runtime.data.reading import Reading
from runtime.data.signature import Array, Signature
from runtime.data.tokens import Tokenizer
from runtime.executors.base import (
    RUN_LENGTH,
    Executor,
    average_name,
    gradient_name,
)
from runtime.executors.split import splits_of
from runtime.settings import Settings
from runtime.state import State
from runtime.weighing import Weighing


class Learner:
    """Its tensors lie in an executor, which it never runs."""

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
        self.shapes = {one["name"]: tuple(one["shape"]) for one in meta["parameters"]}
        self._trained = [one["name"] for one in meta["parameters"] if one["trained"]]
        self.frozen = [
            one["name"] for one in meta["parameters"] if not (one["trained"] or one["is_statistic"])
        ]
        self._statistics = [one["name"] for one in meta["parameters"] if one["is_statistic"]]
        self._slots = list(meta["optimizer_state"])
        self._gradients = [gradient_name(name) for name in self._trained]
        self._averages = {name: average_name(name) for name in meta.get("averages", ())}
        self._wholly_trained = set(self._trained).difference(splits_of(meta))
        self.settings = Settings.from_meta(meta)
        self.restore(learned)

    @property
    def executor(self) -> Executor:
        return self._state.executor

    @executor.setter
    def executor(self, executor: Executor) -> None:
        self._state.abandon(executor)

    def parameters(self, averaged: bool = False) -> dict[str, Array]:
        stored = self._averages if averaged else {}
        return {name: self._state.read(stored.get(name, name)) for name in self.shapes}

    def write(self, parameters: Tensors) -> None:
        """Replace some parameters and their averages, also for an unfinished run that goes on."""
        streams = self._with_averages(streams_of(parameters))
        self.edition += not parameters.keys() <= self._wholly_trained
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

    def _begin_changing(self) -> None:
        if not self._state.is_changing:
            self._state.begin_changing()
            # An unfinished run cannot go on after other training.
            self.note(latest={}, best={})
