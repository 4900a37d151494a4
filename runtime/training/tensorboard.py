"""A run's scores, as events for TensorBoard."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from time import time, time_ns
from typing import Self

from runtime.errors import UserError
from runtime.scores import VALID, is_score, without_repeat
from runtime.training.run import Record

try:
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.proto.summary_pb2 import Summary
except ModuleNotFoundError as missing:
    raise UserError(
        "logging to TensorBoard needs tensorboardX, which is not installed\n"
        "help: pip install tensorboardX"
    ) from missing

_SECONDS_BETWEEN_FLUSHES = 1.0  # each waits for the disk


class TensorBoard:
    """A callback. It writes in the run's own thread, so a failure is the run's to report."""

    def __init__(self, directory: str | PathLike[str]) -> None:
        # The library would take a path that starts like `s3:` for an address.
        self._directory = Path(directory).absolute()
        self._due = 0.0

    def __enter__(self) -> list[Self]:
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            self._writer = EventsWriter(str(self._directory / "events"), f".{time_ns()}")
        except OSError as error:
            raise UserError(f"cannot log to {self._directory}: {error.strerror}") from error
        return [self]

    def __exit__(self, *exception: object) -> None:
        self._writer.close()

    def __call__(self, record: Record) -> None:
        event = {"wall_time": (now := time()), "step": record["epoch"]}
        if not self._due:
            # TensorBoard then drops what a killed or reverted run has logged from this epoch on.
            self._writer.write_event(Event(**event, session_log={"status": SessionLog.START}))
        summary = Summary()
        for key in without_repeat(record):
            if is_score(name := key.removeprefix(VALID)) and record[key] is not None:
                tag = f"{name}/{'training' if name == key else 'validation'}"
                summary.value.add(tag=tag, simple_value=record[key])
        self._writer.write_event(Event(**event, summary=summary))
        if now >= self._due:
            self._writer.flush()
            self._due = now + _SECONDS_BETWEEN_FLUSHES
