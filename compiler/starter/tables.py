"""The spec for a table: embeddings of its columns, under a small ensemble that shares its weights.

The embeddings of numbers follow RealMLP (Holzmüller et al., 2024), and the ensemble TabM (Gorishniy
et al., 2025). The constants are empirical: `python -m benchmarks.tables` holds them against trees.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import ceil, sqrt
from typing import NamedTuple

from compiler.families.design import literal
from compiler.starter.network import Course, Written, usual_holdout, write_network
from compiler.starter.request import Request
from compiler.starter.settings import choose_epochs, rounded
from compiler.starter.tasks import supervised_task
from compiler.starter.texts import write_texts
from runtime.data import Options
from runtime.data.request import listed
from runtime.data.tables.survey import TableSurvey, survey_table

_MOST_NUMBERED_CLASSES = 20  # in a table, a longer run of whole numbers is an age or a count
_ROWS_TRAINED_ON = 600_000  # over all epochs, which sets the time that it takes
_LEAST_EPOCHS, _MOST_EPOCHS = 3, 100
_AVERAGED_SHARE = 1 / 25  # of the updates
# Evidence against noise grows as the root of the rows, so the penalty on waves falls as that.
_SMOOTHING_TIMES_ROOT_ROWS = 0.015
_MOST_FEATURES = 256  # that each member reads; more are first brought down to this, once for all
_LINE = 80


class Sizes(NamedTuple):
    vector: int  # for each column
    waves: int  # for each number
    is_narrowed: bool


def write_table(request: Request) -> Written:
    assert request.data
    if request.columns:
        return write_texts(request)
    found = survey_table(request.data, request.label, request.ignore, Options(**request.table))
    if len(found.layout.texts) == len(found.columns) <= 2:
        texts = ",".join(found.layout.texts)
        return write_texts(replace(request, label=found.label, columns=texts))
    task = supervised_task(request, found, _MOST_NUMBERED_CLASSES)
    course, rows = _course(found.samples), found.samples
    updates = course.epochs * ceil(rows / course.batch)
    choices = {
        "task": f"{task.name}: {task.reason}",
        "data": f"{rows:,} rows, labelled by {found.label!r}",
        **_describe_columns(found),
        "network": "an embedding of each column, under 8 small networks that share most weights",
    }
    if notes := [*found.notes, *_text_advice(found)]:
        choices["note"] = "\n".join(notes)
    return write_network(
        "tables",
        request,
        choices,
        course,
        f"{task.loss} + penalty - detach(penalty)",
        found=found,
        task=task,
        lists={name: wrapped(columns) for name, columns in found.layout.settings().items()},
        sizes=_sizes(found),
        smoothing=rounded(_SMOOTHING_TIMES_ROOT_ROWS / sqrt(rows)),
        ema=1 - rounded(min(0.5, 1 / (_AVERAGED_SHARE * updates))),
    )


def _text_advice(found: TableSurvey) -> list[str]:
    layout = found.layout
    if len(layout.texts) != 1 or layout.numbers or layout.categories:
        return []
    return [
        f"{layout.texts[0]!r} is read as a bag of words; if the text alone decides, name it with "
        "--columns for a network that reads it in order"
    ]


def _course(rows: int) -> Course:
    batch, rate = (32, 4e-3) if rows < 1500 else (128, 5e-3) if rows < 8000 else (256, 0.01)
    epochs = choose_epochs(_ROWS_TRAINED_ON / rows, _LEAST_EPOCHS, _MOST_EPOCHS)
    return Course(batch, epochs, rate, usual_holdout(rows), decay=0.1)


def _sizes(found: TableSurvey) -> Sizes:
    layout = found.layout
    columns = layout.width + len(layout.categories)
    vector, waves = (8, 32) if columns <= 64 else (4, 16) if columns <= 256 else (2, 4)
    return Sizes(vector, waves, vector * (columns + 4 * len(layout.texts)) > _MOST_FEATURES)


def _describe_columns(found: TableSurvey) -> dict[str, str]:
    kinds = dict.fromkeys(column.kind for column in found.columns)
    lines = [
        f"{kind}: {listed(one.name for one in found.columns if one.kind == kind)}" for kind in kinds
    ]
    if lacking := [column.name for column in found.columns if column.missing]:
        lines.append(f"with missing cells: {listed(lacking)}")
    described = {"columns": "\n".join(lines)}
    if found.reasons:
        reasons = found.reasons
        described["left out"] = "\n".join(
            f"{listed(name for name in reasons if reasons[name] == reason)}: {reason}"
            for reason in dict.fromkeys(reasons.values())
        )
    return described


def wrapped(names: Sequence[str]) -> str:
    """A list as a spec has it, on several lines if it is long."""
    if len(whole := literal(names)) <= _LINE:
        return whole
    lines = [""]
    for item in (f" {literal(name)}," for name in names):
        if lines[-1] and len(lines[-1] + item) > _LINE:
            lines.append("")
        lines[-1] += item
    return "".join(["[\n", *(f"   {line}\n" for line in lines), "  ]"])
