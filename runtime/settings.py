"""A spec's `train` section, as far as the runtime rather than the compiled code follows it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil, inf, log, prod
from typing import Any, NamedTuple

from runtime.artifact import Meta
from runtime.data.signature import Slot
from runtime.errors import UserError

_log = logging.getLogger(__name__)

# A rate that has fallen by this factor no longer moves a float32 weight.
_VANISHED = 1e-8


class ScheduleEnd(NamedTuple):
    updates: float = inf  # after which the rate stays as it is
    is_zero: bool = False  # whether that last rate learns nothing

    @staticmethod
    def of(schedule: Mapping[str, Any] | None) -> ScheduleEnd:
        """`schedule` is as in meta.json."""
        match schedule:
            case {"steps": steps, "min_lr": last_rate}:
                return ScheduleEnd(steps or inf, last_rate == 0)
            case {"every": every, "factor": factor} if factor < 1:
                drops = ceil(round(log(_VANISHED, factor), 6)) if factor else 1
                return ScheduleEnd(every * max(drops, 1), True)
        return ScheduleEnd()


@dataclass(frozen=True)
class Settings:
    batch: int
    lr: float
    seed: int
    epochs: int
    accumulate: int
    schedule_end: ScheduleEnd
    takes_run_length: bool  # whether the schedule lasts as long as each run does
    warmup: float  # in updates, or below 1 as a share
    batch_norms: tuple[Slot, ...]  # that train, each with its input's shape less the channels
    ema: float | None = None
    patience: int | None = None
    monitor: str | None = None

    @staticmethod
    def from_meta(meta: Meta) -> Settings:
        training = meta["training"] or {}
        shapes, schedule = training.get("batch_norm_shapes", {}), training.get("schedule") or {}
        return Settings(
            meta["batch"],
            training["optimizer"]["lr"] if training else 0.0,
            meta.get("seed", training.get("seed", 0)),
            training.get("epochs", 0),
            training.get("accumulate", 1),
            ScheduleEnd.of(schedule),
            schedule.get("steps", 0) is None,
            schedule.get("warmup", 0),
            tuple(Slot(path, False, tuple(shape)) for path, shape in shapes.items()),
            training.get("ema"),
            training.get("patience"),
            training.get("monitor"),
        )

    def needs_two_samples(self, lengths: Mapping[str, int]) -> str | None:
        """The path of a batch norm to which one sample gives one value per channel, if any."""
        single = (norm.name for norm in self.batch_norms if prod(norm.sized(lengths)) == 1)
        return next(single, None)

    def refuse_single_sample(self, lengths: Mapping[str, int]) -> None:
        if (path := self.needs_two_samples(lengths)) is not None:
            raise UserError(
                f"batch_norm '{path}' needs more than 1 value per channel when training: "
                "give it batches of at least 2 samples"
            )


def warn_of_schedule(ended: float) -> None:
    """For steps outside a run. It ended after so many updates, or with 0 has no length yet."""
    if not ended:
        _log.warning(
            "warning: the schedule takes its length from a run, and there has been none, so "
            "steps keep one rate; train with `fit`, or give the schedule its `steps`"
        )
        return
    _log.warning(
        "warning: the schedule's learning rate reached 0 after %d updates, so steps now learn "
        "nothing; `fit` starts the schedule again, and a build can lengthen it",
        ended,
    )
