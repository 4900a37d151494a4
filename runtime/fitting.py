"""From the data that a caller gives `fit`, to a run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from runtime.batches import Batches, are_two_batches
from runtime.data import Given, Options, Reading, Signature, TrainingData, open_training
from runtime.data.given import are_two_samples
from runtime.data.report import report
from runtime.engine import Engine
from runtime.errors import UserError
from runtime.training import Callback, Plan, Run
from runtime.training.iterated import IteratedRun, IteratedTraining


class Fitting(NamedTuple):
    run: Run
    reading: Reading  # to store
    lines: Iterable[str]  # to say before the first step


def prepare(
    engine: Engine, given: Given, valid: Any, plan: Plan, options: Options, resumable: bool
) -> Fitting:
    """The model does not change."""
    signature, reading = engine.signature, Reading.of(engine)
    options = plan.for_reading(options, engine.settings)
    batches, valid_batches = Batches.of(*given, signature), _valid_batches(valid, given, signature)
    if batches:
        options = _for_batches(options, plan, batches)
        train = batches.read_ahead(_needed_ahead(engine, reading, plan, batches), is_training=True)
    else:
        train = Given.for_loss(*given, signature)
    if valid_batches:
        held: Given | None = valid_batches.read_ahead(1)
    else:
        held = None if valid is None else _validation(valid, signature)
    data = open_training(train, signature, reading, options, held)

    run: Run
    if batches:
        run = IteratedTraining(engine, plan, data, batches, valid_batches)
    elif valid_batches:
        run = IteratedRun(engine, plan, data, valid_batches)
    else:
        run = Run(engine, plan, data, resumable)
    return Fitting(run, data.reading, _report(data, engine, plan, batches, valid_batches))


def checked_callbacks(callbacks: Any) -> list[Callback]:
    if not isinstance(callbacks, Iterable) or not all(map(callable, listed := list(callbacks))):
        raise UserError("callbacks must be a list of functions that take an epoch's record")
    return listed


def _valid_batches(valid: Any, given: Given, signature: Signature) -> Batches | None:
    is_two = isinstance(valid, list) and len(valid) == 2
    if isinstance(valid, tuple) or (is_two and not are_two_batches(valid, signature)):
        return None
    batches = Batches.of(valid, given.y if isinstance(given.y, str) else None, signature)
    if batches and batches.is_one_pass:
        raise UserError("valid is read after each epoch, and an iterator only once: give list(...)")
    return batches


def _validation(valid: Any, signature: Signature) -> Given:
    is_pair = isinstance(valid, tuple | list) and len(valid) == 2
    is_pair &= not are_two_samples(valid, signature)
    if is_pair and (signature.targets or valid[1] is None or isinstance(valid, tuple)):
        return Given.for_loss(valid[0], valid[1], signature)
    x = valid[0] if isinstance(valid, tuple) and len(valid) == 1 else valid
    try:
        return Given.for_loss(x, None, signature)
    except UserError:
        raise UserError("valid must be a pair (x, y)") from None


def _for_batches(options: Options, plan: Plan, batches: Batches) -> Options:
    """They are trained on as they come, whatever the spec's `data` section says."""
    for name in ("valid_fraction", "flip", "crop"):
        if getattr(options, name):
            raise UserError(f"{name} needs all of the samples at once, not an iterable of batches")
    if batches.is_one_pass and (plan.epochs or 1) > 1:
        raise UserError(
            f"an iterator gives its batches only once, not for {plan.epochs} epochs\n"
            "help: give a list or DataLoader, or an endless iterator with steps=N"
        )
    return replace(options, valid_fraction=0.0, flip=False, crop=0)


def _needed_ahead(engine: Engine, reading: Reading, plan: Plan, batches: Batches) -> int | None:
    """In batches, where None is as many as may be held. An iterator loses none to it."""
    signature, settings = engine.signature, engine.settings
    is_balanced = any(term.weights_tensor for term in signature.terms)
    if reading.stage == "made" and not (reading.redrawn or is_balanced):
        return 1
    if not (batches.is_one_pass and plan.steps):
        return None
    return plan.steps * settings.accumulate - engine.counters.accumulated


def _report(
    data: TrainingData, engine: Engine, plan: Plan, train: Batches | None, valid: Batches | None
) -> Iterator[str]:
    """Its first lines count samples, of which those read ahead are only some."""
    lines = report(data, engine.signature)
    for line, verb, batches in zip(
        islice(lines, 1 + bool(data.valid)),
        ("training", "validating"),
        (train, valid),
        strict=False,
    ):
        count = batches and batches.count
        yield f"{verb} on {f'{count:,} ' if count else ''}batches as they come" if batches else line
    yield from lines
    if (
        train
        and train.is_one_pass
        and not (plan.epochs or plan.steps or engine.settings.epochs < 2)
    ):
        yield "note: an iterator gives its batches only once, so the run has one epoch"
