"""What a run is asked to do, and how many batches that comes to. No compiled code is needed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from runtime.artifact import Counters
from runtime.data import Dataset, Options, Reading, Signature
from runtime.errors import UserError, require_amount, require_count
from runtime.scores.tally import Scoring
from runtime.settings import Settings

UNCOUNTED = 1 << 40  # stands for the batches in an epoch, where only its end will tell


class Extent(NamedTuple):
    batches: int
    epoch_batches: int
    restarts_schedule: bool = False
    dropped: int = 0  # batches that were asked for, but would come after the rate has reached 0
    run_length: int = 0  # in updates, if the schedule takes it
    skips_last_sample: bool = False  # of each epoch, as a batch norm cannot train on it alone


@dataclass(frozen=True)
class Plan:
    """What the user asked for. None leaves the choice to the spec."""

    epochs: int | None = None
    steps: int | None = None  # optimizer updates
    lr: float | None = None
    patience: int | None = None  # epochs without a better validation score before stopping
    monitor: str | None = None  # that score, by which the best epoch's weights are kept

    @staticmethod
    def checked(
        *, epochs: object, steps: object, lr: object, patience: object, monitor: str | None
    ) -> Plan:
        if epochs is not None and steps is not None:
            raise UserError("give epochs or steps, not both")
        return Plan(
            None if epochs is None else require_count("epochs", epochs),
            None if steps is None else require_count("steps", steps),
            None if lr is None else require_amount("lr", lr),
            None if patience is None else require_count("patience", patience),
            monitor,
        )

    @property
    def keeps_best(self) -> bool:
        return self.patience is not None or self.monitor is not None

    def following(self, settings: Settings, can_validate: bool = True) -> Plan:
        """With the spec's early stopping, which is for any data and so gives way."""
        if not can_validate:
            return self
        monitor = settings.monitor if self.monitor is None else self.monitor
        return replace(self, patience=self.patience or settings.patience, monitor=monitor)

    def for_reading(self, options: Options, settings: Settings) -> Options:
        keeps_best = self.following(settings).keeps_best
        return replace(options, patience=self.patience, keeps_best=keeps_best)

    def require_validation(self, valid: Dataset | None) -> None:
        if self.keeps_best and valid is None:
            asked_by = "patience" if self.patience else "monitor"
            raise UserError(f"early stopping ({asked_by}) needs validation data")

    def require_score(self, signature: Signature) -> None:
        names = ["loss", *Scoring(signature, Reading()).names]
        if self.monitor is not None and self.monitor not in names:
            raise UserError(
                f"this model has no score {self.monitor!r} to monitor; it has {', '.join(names)}"
            )

    def extent(
        self, settings: Settings, counters: Counters | None, train: Dataset, valid: Dataset | None
    ) -> Extent:
        """Of a run from `counters`, or a refusal. With None, only the data is held against it."""
        self.require_validation(valid)
        lengths, batch = train.source.lengths, settings.batch
        if len(train) == 1 or batch == 1:
            settings.refuse_single_sample(lengths)
        skips = len(train) % batch == 1 and settings.needs_two_samples(lengths) is not None
        epoch_batches = train.batch_count(batch) - skips
        if counters is None:
            return Extent(0, epoch_batches, skips_last_sample=skips)
        extent = self.spanning(settings, counters, epoch_batches, self.epochs or settings.epochs)
        return extent._replace(skips_last_sample=skips)

    def spanning(
        self, settings: Settings, counters: Counters, epoch_batches: int, epochs: int
    ) -> Extent:
        """Its steps, or else that many epochs."""
        waiting, end, accumulate = counters.accumulated, settings.schedule_end, settings.accumulate
        if self.steps:
            asked = self.steps * accumulate - waiting
        else:
            asked = epoch_batches * require_count("epochs", epochs)
        if waiting + asked < accumulate:
            raise UserError(
                f"this run would make no update: it has {asked} batches, and `accumulate` is "
                f"{accumulate}\nhelp: train for longer, or build with --set accumulate={asked}"
            )
        if settings.takes_run_length:
            updates = (waiting + asked) // accumulate
            return Extent(asked, epoch_batches, counters.updates > 0, 0, updates)
        restarts = counters.updates >= end.updates
        batches = asked
        if end.is_zero:
            updates_left = int(end.updates) - (0 if restarts else counters.updates)
            batches = min(asked, updates_left * accumulate - waiting)
        return Extent(batches, epoch_batches, restarts, asked - batches)
