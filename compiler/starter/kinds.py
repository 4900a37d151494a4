"""Chooses the kind of network for data that comes with no published model."""

from __future__ import annotations

from collections.abc import Callable

from compiler.starter.network import Written
from compiler.starter.pictures import write_pictures
from compiler.starter.request import Request
from compiler.starter.series import is_series, likeness, write_series
from compiler.starter.sounds import write_sounds
from compiler.starter.tables import write_table
from runtime.data.readers.folders import is_mostly_sounds, is_sound
from runtime.errors import UserError

# Each kind of data, with the tasks that its network can do.
_WRITERS: dict[str, tuple[Callable[[Request], Written], tuple[str, ...]]] = {
    "tables": (write_table, ("classify", "regress")),
    "series": (write_series, ("forecast",)),
    "images": (write_pictures, ("classify", "segment")),
    "sounds": (write_sounds, ("classify",)),
}


def write_for_data(request: Request) -> Written:
    if request.data is None:
        raise UserError(
            "`new` needs data, or a published model to start from\n"
            "help: give --data, or --from with a name on the Hugging Face Hub or a folder"
        )
    kind = _kind(request)
    write, tasks = _WRITERS[kind]
    if request.task not in (None, *tasks):
        raise UserError(
            f"no network that starts from nothing can {request.task} with {kind}\n"
            f"help: give --task {' or '.join(tasks)}, or start from a published model with --from"
        )
    if kind in ("images", "sounds") and (request.label or request.ignore or request.columns):
        raise UserError(f"--label, --ignore and --columns are for tables, not {request.data}")
    text, choices = write(request)
    if kind == "tables" and likeness(request):
        choices["task"] += (
            "\nthe dates come at even steps: --task forecast predicts the rows to come"
        )
    return text, choices


def _kind(request: Request) -> str:
    assert request.data
    if request.data.is_dir():
        return "sounds" if is_mostly_sounds(request.data) else "images"
    if is_sound(request.data):
        return "sounds"
    return "series" if is_series(request) else "tables"
