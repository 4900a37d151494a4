"""A run on a caller's own batches, which may be of unknown number, and may never come again."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import islice

from runtime.artifact import Counters
from runtime.batches import Batches
from runtime.data import Batch, TrainingData
from runtime.engine import Engine
from runtime.errors import NonFiniteError, UserError
from runtime.training.plan import UNCOUNTED, Extent, Plan
from runtime.training.run import CallerError, Record, Run


class IteratedRun(Run):
    """It has batches to validate on. `data.valid` holds the first of them."""

    is_repeatable = False

    def __init__(self, engine: Engine, plan: Plan, data: TrainingData, valid: Batches | None):
        self._valid_batches = valid
        super().__init__(engine, plan, data, resumable=False)

    def work(self, limit: Callable[[], float]) -> Iterator[Record | None]:
        try:
            yield from super().work(limit)
        except NonFiniteError:
            raise
        except Exception as error:
            raise CallerError(error) from None

    def validation_batches(self) -> Iterator[Batch]:
        if self._valid_batches is None:
            return super().validation_batches()
        return self._valid_batches.for_scoring(self.scoring.reading, "validation batch")


class IteratedTraining(IteratedRun):
    """It has batches to train on too. An epoch is one pass over them."""

    def __init__(
        self, engine: Engine, plan: Plan, data: TrainingData, train: Batches, valid: Batches | None
    ) -> None:
        self._batches = train
        self._passes = 1 if train.is_one_pass else plan.epochs or engine.settings.epochs
        self._epoch_starts: list[int] = []
        super().__init__(engine, plan, data, valid)

    @property
    def epochs(self) -> int:
        """Where batches are uncounted, a run of some steps knows only of the current one."""
        position = self.position
        if position.done == position.batches:
            return self.epochs_done + bool(self.tally.samples)
        if self.plan.steps and not self._batches.is_one_pass:
            return max(super().epochs, self.epochs_done + 1)
        return self._passes

    def rest_of_epoch(self) -> Iterator[Batch]:
        position, settings = self.position, self.engine.settings
        self._epoch_starts.append(position.done)
        batches = (
            batch
            for batch in self._batches.for_training(self.scoring.reading)
            if batch.sizes["batch"] > 1 or settings.needs_two_samples(batch.sizes) is None
        )
        yield from islice(batches, position.batches - position.done)
        if position.done == self._epoch_starts[-1]:
            settings.refuse_single_sample(self.train.source.lengths)

    def place_of(self, batch: int) -> tuple[int, int]:
        epoch = max(bisect_left(self._epoch_starts, batch), 1)
        return epoch, batch - self._epoch_starts[epoch - 1]

    def _extent(self, counters: Counters | None) -> Extent:
        assert counters
        settings, count = self.engine.settings, self._batches.count
        self.plan.require_validation(self.valid)
        if count is None and settings.takes_run_length and not self.plan.steps:
            raise UserError(
                "the schedule spans the run, and these batches do not say how many they are\n"
                "help: give steps=N, or a list or DataLoader"
            )
        return self.plan.spanning(settings, counters, count or UNCOUNTED, self._passes)
