"""Where a learning-rate schedule ends, which decides where runs start and stop."""

from __future__ import annotations

from collections.abc import Mapping
from math import ceil, inf, log
from typing import Any, NamedTuple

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
                return ScheduleEnd(steps, last_rate == 0)
            case {"every": every, "factor": factor} if factor < 1:
                drops = ceil(round(log(_VANISHED, factor), 6)) if factor else 1
                return ScheduleEnd(every * max(drops, 1), True)
        return ScheduleEnd()
