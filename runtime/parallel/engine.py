"""An engine whose batches are this rank's shares of larger ones.

Between batches every rank holds the same parameters, optimizer state and accumulated gradients, so
the leader's save is all that a run needs to go on. Batch norm's running statistics are the
leader's: training never reads them, so the others fetch them only to score or take a snapshot.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from runtime.artifact import Learned, Meta
from runtime.data.dataset import Dataset, Share
from runtime.data.signature import Batch
from runtime.data.tokens import Tokenizer
from runtime.engine import Engine
from runtime.errors import UserError
from runtime.executors.base import Controls, Executor
from runtime.parallel import Ranks
from runtime.scores.tally import Tally
from runtime.store import MakeEngine

_SEED_STRIDE = 0x9E3779B9  # between ranks, so that each draws its own dropout masks


def engine_for(ranks: Ranks) -> MakeEngine:
    """One process keeps the fused step, which never stores a gradient."""
    return Engine if ranks.size == 1 else partial(ParallelEngine, ranks=ranks)


class ParallelEngine(Engine):
    def __init__(
        self,
        executor: Executor,
        meta: Meta,
        learned: Learned,
        directory: Path,
        tokenizer: Tokenizer | None,
        ranks: Ranks,
    ) -> None:
        if meta["executor"] == "debug":
            raise UserError("the debug executor runs in one process: start it without mpiexec")
        super().__init__(executor, meta, learned, directory, tokenizer)
        self.ranks = ranks
        self._has_own_statistics = False
        self.pace.forbid()  # the ranks meet after each batch

    def own_part(self, dataset: Dataset) -> Dataset:
        least = 2 if self.settings.needs_two_samples(dataset.source.lengths) else 1
        return replace(dataset, share=Share(self.ranks.rank, self.ranks.size, least))

    def learn(self, batch: Batch, lr: float, tally: Tally) -> int:
        self._begin_changing()
        # Each rank's loss is a mean over its own targets, so it counts in proportion to them.
        weight = self.weighing.of(batch)
        everyones = np.array([weight], np.float64)
        self.ranks.add_up(everyones)
        self._give_divisors(batch)

        # Gradients that wait from earlier batches must enter the sum only once.
        if self.counters.accumulated and not self.ranks.is_leader:
            self.executor.combine_gradients(lambda gradients: gradients.fill(0))
        with tally.shared():
            self._backward(batch, weight, everyones.item(), tally)
        self._has_own_statistics = True
        self.executor.combine_gradients(self.ranks.add_up)
        self._apply_if_due(batch, lr)
        return 1

    def score(self, batch: Batch, tally: Tally) -> None:
        self._fetch_statistics()
        with tally.shared():
            super().score(batch, tally)

    def snapshot(self) -> Learned:
        self._fetch_statistics()
        return super().snapshot()

    def _fetch_statistics(self) -> None:
        for name in self._statistics if self._has_own_statistics else ():
            statistic = self.executor.read(name)
            self.ranks.follow_leader(statistic)
            self.executor.write(name, statistic)
        self._has_own_statistics = False

    def _controls(self, lr: float, weight: float) -> Controls:
        seed = self.settings.seed + self.ranks.rank * _SEED_STRIDE
        return super()._controls(lr, weight)._replace(seed=seed)
