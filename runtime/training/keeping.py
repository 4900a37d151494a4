"""Decides what a run of several epochs works out only once for each sample, and tells of it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cached_property
from math import inf
from typing import cast

from runtime.data import Dataset
from runtime.data.converted import converted_once
from runtime.engine import Engine
from runtime.executors.base import Entry
from runtime.executors.static import StaticExecutor
from runtime.training.front import Front
from runtime.training.kept import KeptSource
from runtime.training.shelves import Shelf, shelves

_MIB = 2**20
_CROWDED = "the memory budget is too tight to run it apart from the trained layers"
_STATES_ON_DISK = 3  # that a run may add: a save in the making, the earlier one, the best weights


class Keeping:
    """It holds for one `edition` of an engine's frozen weights."""

    def __init__(self, engine: Engine, is_worthwhile: bool) -> None:
        self._engine, self._is_worthwhile, self.edition = engine, is_worthwhile, engine.edition
        self._datasets: dict[Entry, Dataset] = {}
        self._sources: dict[str, KeptSource] = {}  # by the kind of their samples
        self._obstacle: str | None = None
        self._has_told = False

    def dataset(self, entry: Entry, given: Dataset) -> Dataset:
        """One with which the entry gives the same results."""
        if entry not in self._datasets:
            self._datasets[entry] = self._choose(entry, given) if self._is_worthwhile else given
        return self._datasets[entry]

    def news(self) -> Iterator[str]:
        """After an epoch. A rank may go on adding to what it keeps, so amounts are told once."""
        if self._obstacle:
            yield f"note: the frozen front runs in every epoch, since {self._obstacle}"
        counts = [f"{one.kept:,} {kind}" for kind, one in self._sources.items() if one.kept]
        if counts and not self._has_told:
            samples, self._has_told = f"{' and '.join(counts)} samples", True
            places = (f"{_size(one)} {_place(one)}" for one in self._shelves if one.used)
            yield f"keeping the frozen front's results for {samples}: {', '.join(places)}"
        for last in (source.shelves[-1] for source in self._sources.values()):
            if last.failure:
                yield (
                    f"note: {'for the others, ' * bool(counts)}the frozen front runs in every "
                    f"epoch, since its results cannot be kept {_place(last)}: {last.failure}"
                )

    def _choose(self, entry: Entry, given: Dataset) -> Dataset:
        engine, is_training = self._engine, entry != "evaluate"
        program = engine.meta["program"]
        if is_training and entry in program.get("crowded_fronts", ()):
            self._obstacle = self._obstacle_to_training(given) or _CROWDED
        if entry not in program.get("fronts", ()):
            return converted_once(given)
        if is_training and (obstacle := self._obstacle_to_training(given)):
            self._obstacle = obstacle
            return converted_once(given)
        front = Front(engine, entry)
        source = KeptSource(given, front, engine.signature, self._shelves[: 1 + front.suits_disk])
        self._sources["training" if is_training else "validation"] = source
        return source.as_dataset()

    def _obstacle_to_training(self, given: Dataset) -> str | None:
        if given.augmentation or given.jitter > 1:
            return "the training samples are altered at random"
        # A piece that weighs nothing is only scored, by an entry that has another front.
        has_pieces, terms = self._engine.meta["program"]["pieces"], self._engine.weighing.terms
        if has_pieces and any(0 in (term.weights or ()) for term in terms):
            return "the batch is cut into pieces and a class weighs 0"
        return None

    @cached_property
    def _shelves(self) -> tuple[Shelf, Shelf]:
        engine, memory = self._engine, self._engine.meta["memory"]
        for_saves = _STATES_ON_DISK * (memory["params"] + memory["optimizer"])
        program = engine.meta["program"]
        scratch = (
            len(cast(StaticExecutor, engine.executor).pool.memory) - program["threads"]["offset"]
        )
        spare = program.get("spare", inf) - scratch
        return shelves(spare, engine.directory, for_saves, engine.ranks.size)


def _size(shelf: Shelf) -> str:
    return f"{shelf.used / _MIB:,.1f} MiB" if shelf.used >= _MIB else f"{shelf.used / 1024:.1f} KiB"


def _place(shelf: Shelf) -> str:
    return f"on disk in {os.path.relpath(shelf.folder)}" if shelf.folder else "in memory"
