"""Training steps. Each turn goes once through the same samples, batched as suits the contender."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks.command import Report
from benchmarks.contest import OURS, Conditions
from benchmarks.fine_tuning.subject import Subject, context_of
from benchmarks.rates import Entrant, Work, compare_rates, like_lengths
from runtime.artifact import Meta, read_meta
from runtime.errors import UserError


class _Batches(NamedTuple):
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

    ours, theirs = ([*zip(inputs, labels, strict=True)] for inputs in (work.ours, work.theirs))
    entrants = {OURS: Entrant(OURS, ours, {}, artifact, build_seconds)}
    entrants |= {peer: Entrant(peer, theirs, settings) for peer in peers}
    title = f"training, batch {meta['batch']}"
    return compare_rates(Work(title, work.amount, work.unit), entrants, conditions)


def _texts(subject: Subject, meta: Meta, steps: int, rng: np.random.Generator) -> _Batches:
    """Transformers gets batches of like length, tokenised already. We get their texts, shuffled."""
    batch, context = meta["batch"], context_of(meta)

    def encode(samples: Sequence[int], **options: Any) -> dict[str, Any]:
        columns = ([cells[sample] for sample in samples] for cells in subject.texts)
        return dict(subject.tokenizer(*columns, truncation=True, max_length=context, **options))

    lengths = np.array([*map(len, encode(range(len(subject.texts[0])))["input_ids"])])
    chosen = like_lengths(lengths, batch, steps)
    samples = subject.texts[0] if len(subject.texts) == 1 else [*zip(*subject.texts, strict=True)]
    shuffled = rng.permutation(chosen.ravel()).reshape(chosen.shape)
    return _Batches(
        [[samples[sample] for sample in own] for own in shuffled],
        [encode(own, padding=True, return_tensors="np") for own in chosen],
        int(lengths[chosen].sum()),
        "real tokens",
    )


def _images(subject: Subject, meta: Meta, steps: int, rng: np.random.Generator) -> _Batches:
    """One batch of noise stands for all, so that the data adds little to anyone's memory."""
    (fed, *_) = meta["inputs"]
    if fed["dtype"] != "float32":
        raise UserError(f"{subject.source} reads text: give a table of labelled texts too")
    pixels = rng.random((meta["batch"], *fed["shape"]), np.float32)
    return _Batches(
        [pixels] * steps, [{"pixel_values": pixels}] * steps, steps * len(pixels), "images"
    )
