"""Training steps. Each turn goes once through the same samples, batched as suits the contender."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import ExitStack
from statistics import median
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from benchmarks.command import MIB, Report, print_table
from benchmarks.contest import OURS, Conditions, started
from benchmarks.fine_tuning.subject import Subject, context_of
from benchmarks.job import Job, write_batches
from runtime.artifact import Meta, read_meta
from runtime.errors import UserError


class _Work(NamedTuple):
    """The inputs of one turn's batches."""

    ours: list[Any]
    theirs: list[dict[str, Any]]
    amount: int
    unit: str


def measure_training(
    subject: Subject, peers: Sequence[str], steps: int, conditions: Conditions
) -> Report:
    entry = subject.new("classify")
    build_seconds = entry.build(subject.conditions)
    artifact = entry.artifact(subject.conditions)
    meta, rng = read_meta(artifact), np.random.default_rng(0)
    work = (_texts if subject.texts else _images)(subject, meta, steps, rng)
    # No label changes the time that a step takes.
    classes = meta["training"]["target"]["classes"]
    labels = rng.integers(classes, size=(steps, meta["batch"]))
    settings = {"source": str(subject.folder), "classes": classes, "is_bf16": subject.is_bf16}

    with ExitStack() as stack:
        workers, starts = [], {}
        for name in (OURS, *peers):
            (folder := subject.conditions.cache / f"{name}-job").mkdir()
            write_batches(
                folder, zip(work.ours if name == OURS else work.theirs, labels, strict=True)
            )
            (folder / "settings.json").write_text(json.dumps(settings))
            job, began = Job("", {}, "step", conditions.threads, folder, artifact), monotonic()
            workers.append(stack.enter_context(started(name, job, conditions)))
            starts[name] = workers[-1].first["done"] - began
        _warm_up, *rounds = (
            {worker.name: worker.time(0, steps) for worker in workers}
            for _ in range(1 + conditions.rounds)
        )

    results = {
        name: {
            "rate": work.amount / median(turns[name]["total_seconds"] for turns in rounds),
            "peak_resident": rounds[-1][name]["peak_resident"],
            "start_seconds": start_seconds,
        }
        for name, start_seconds in starts.items()
    }
    print_table(
        [
            {
                f"training, batch {meta['batch']}": name,
                f"{work.unit} a second": f"{own['rate']:,.{0 if own['rate'] >= 100 else 2}f}",
                "speed-up": "" if name == OURS else f"{results[OURS]['rate'] / own['rate']:.2f}x",
                "peak MiB": f"{own['peak_resident'] / MIB:,.0f}",
                "to first step, s": f"{own['start_seconds']:.2f}",
                "build s": f"{build_seconds:.1f}" if name == OURS else "",
            }
            for name, own in results.items()
        ]
    )
    return {"unit": work.unit, "build_seconds": build_seconds, **results}


def _texts(subject: Subject, meta: Meta, steps: int, rng: np.random.Generator) -> _Work:
    """Transformers gets batches of like length, tokenised already. We get their texts, shuffled."""
    batch, context = meta["batch"], context_of(meta)

    def encode(samples: Sequence[int], **options: Any) -> dict[str, Any]:
        columns = ([cells[sample] for sample in samples] for cells in subject.texts)
        return dict(subject.tokenizer(*columns, truncation=True, max_length=context, **options))

    lengths = np.array([*map(len, encode(range(len(subject.texts[0])))["input_ids"])])
    if (whole := len(lengths) // batch) == 0:
        raise UserError(f"{subject.data} has fewer texts than a batch of {batch}")
    by_length = np.argsort(lengths, kind="stable")[: whole * batch].reshape(whole, batch)
    chosen = by_length[(2 * np.arange(steps) + 1) * whole // (2 * steps)]
    samples = subject.texts[0] if len(subject.texts) == 1 else [*zip(*subject.texts, strict=True)]
    shuffled = rng.permutation(chosen.ravel()).reshape(chosen.shape)
    return _Work(
        [[samples[sample] for sample in own] for own in shuffled],
        [encode(own, padding=True, return_tensors="np") for own in chosen],
        int(lengths[chosen].sum()),
        "real tokens",
    )


def _images(subject: Subject, meta: Meta, steps: int, rng: np.random.Generator) -> _Work:
    """One batch of noise stands for all, so that the data adds little to anyone's memory."""
    (fed, *_) = meta["inputs"]
    if fed["dtype"] != "float32":
        raise UserError(f"{subject.source} reads text: give a table of labelled texts too")
    pixels = rng.random((meta["batch"], *fed["shape"]), np.float32)
    return _Work(
        [pixels] * steps, [{"pixel_values": pixels}] * steps, steps * len(pixels), "images"
    )
