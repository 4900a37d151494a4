"""What the specs of all networks that start from nothing share: a course, and a template."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from compiler.families.design import render
from compiler.starter.request import Request
from compiler.starter.settings import choose_holdout, describe_course

Written = tuple[str, dict[str, str]]  # a spec, and each choice by its title


class Course(NamedTuple):
    batch: int
    epochs: int
    rate: float
    holdout: float = 0  # none, as for data that has its own part to validate on
    decay: float = 0.01


def usual_holdout(samples: int, has_validation_part: bool = False) -> float:
    return 0 if has_validation_part else choose_holdout(samples)


def write_network(
    kind: str, request: Request, choices: dict[str, str], course: Course, loss: str, **values: Any
) -> Written:
    """Fill in KIND.tvmnet.jinja, which extends network.tvmnet.jinja."""
    template = Path(__file__).with_name(f"{kind}.tvmnet.jinja")
    training = describe_course(course.epochs, course.rate, course.batch)
    text = render(template, request=request, course=course, loss=loss, **values)
    return text, {**choices, "training": training, "next": request.train_command}
