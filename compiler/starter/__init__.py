"""`tvmnet new`: writes a first spec."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from itertools import starmap
from os import PathLike
from pathlib import Path

from compiler import limits
from compiler.diagnostics import SpecError, suggest
from compiler.elaborate import read_network
from compiler.families.family import definition, model_types
from compiler.package.source import Location
from compiler.starter.fine_tuning import write_fine_tuning
from compiler.starter.generation import write_generation
from compiler.starter.kinds import write_for_data
from compiler.starter.network import Written
from compiler.starter.published import Published
from compiler.starter.request import TASKS, Request
from runtime.errors import UserError
from runtime.files import replacing

_log = logging.getLogger(__name__)


def new(
    out: Location,
    *,
    source: Location | None = None,
    data: Location | None = None,
    task: str | None = None,
    label: str | None = None,
    ignore: str | Sequence[str] | None = None,
    columns: str | Sequence[str] | None = None,
    force: bool = False,
    **table: str | bool | None,
) -> Path:
    """Write a spec that trains as it is, and return its path.

    source  a model's name on the Hugging Face Hub, or a folder as `save_pretrained` writes it;
            without one, the spec is a network that suits `data`
    data    what it will be trained on, which gives its columns, classes and sizes
    task    "classify", "regress", "embed", "generate", "forecast" or "segment"; by default, what
            suits source and data
    label   the target's column, or that of the answers
    ignore  columns to leave out
    columns the column of texts, or two for pairs
    force   replace another file at `out`
    table   `separator`, `decimal`, `header`, `encoding`, `sheet` and `day_first`, as in `train`
    """
    path = Path(out)
    if not isinstance(data, str | PathLike | None):
        raise UserError(
            f"`new` takes the path of its data, not a {type(data).__name__}\nhelp: save a frame "
            'with frame.to_csv("data.csv", index=False), and give data="data.csv". '
            "`fit` then takes the frame itself"
        )
    if task is not None and task not in TASKS:
        raise UserError(f"unknown task '{task}'\nhelp: {suggest(task, TASKS, 'tasks')}")
    if data is None and (label or ignore or columns):
        raise UserError("--label, --ignore and --columns are about --data, which is not given")
    if path.is_dir():
        raise UserError(f"{path} is a folder\nhelp: give the spec's own name, as in model.tvmnet")
    given = {name: value for name, value in table.items() if value is not None}
    data = None if data is None else Path(data)
    request = Request(
        path, _model_name(path), data, task, label, _joined(ignore), _joined(columns), given
    )
    text, choices = write_for_data(request) if source is None else _from(str(source), request)
    _check(text, f"{data} makes" if source is None else f"{source} and the data make", path)
    if path.exists() and not force and path.read_bytes() != text.encode():
        raise UserError(f"{path} exists\nhelp: choose another name, or replace it with --force")
    with replacing(path) as file:
        file.write(text.encode())
    _log.info("wrote %s\n%s", path, "\n".join(starmap(_line, choices.items())))
    return path


def _line(title: str, choice: str) -> str:
    return f"{title:9} " + choice.replace("\n", "\n" + " " * 10)


def _from(source: str, request: Request) -> Written:
    if request.task in ("forecast", "segment"):
        raise UserError(f"no published model here can {request.task}\nhelp: leave out --from")
    published = Published(source)
    _check_task(request.task, published)
    write = write_generation if published.family.generates else write_fine_tuning
    return write(published, request)


def _check_task(task: str | None, published: Published) -> None:
    family = published.family
    if task is None or (task == "generate") == family.generates:
        return
    tables = map(definition, model_types())
    others = [one["title"] for one in tables if one.get("generates", False) != family.generates]
    serves = "only generates text" if family.generates else "does not generate text"
    raise UserError(
        f"cannot {task} with {published.source}: here a {family.title} {serves}\n"
        f"help: leave out --task, or start from another family: {', '.join(others)}"
    )


def _joined(names: str | Sequence[str] | None) -> str | None:
    return names if names is None or isinstance(names, str) else ",".join(names)


def _model_name(path: Path) -> str:
    """It also names the artifact's directory."""
    name = re.sub(r"\W+", "_", path.stem, flags=re.ASCII).strip("_")
    return (name if name.isidentifier() else f"model_{name}".rstrip("_"))[: limits.NAME_LENGTH]


def _check(text: str, origin: str, path: Path) -> None:
    try:
        read_network(text, str(path))
    except SpecError as error:
        raise UserError(f"{origin} no valid spec:\n{error}") from error
