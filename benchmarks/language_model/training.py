"""LoRA steps on prompts and answers. PEFT gets batches of like length, and we get them shuffled."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.command import Report
from benchmarks.contest import OURS, Conditions, Entry
from benchmarks.fine_tuning.subject import Subject, context_of
from benchmarks.rates import Entrant, Work, compare_rates, like_lengths
from runtime.artifact import read_meta

_IGNORED = -100
Sample = tuple[Any, Any]  # tokens, and the same with _IGNORED in place of the prompt's


def measure_training(
    subject: Subject, entry: Entry, options: Namespace, conditions: Conditions
) -> Report:
    entries = {OURS: entry}
    for settings in options.also:
        overrides = dict(setting.split("=", 1) for setting in settings.split(","))
        entries[f"{OURS}, {settings}"] = replace(entry, overrides={**entry.overrides, **overrides})
    builds = {title: one.build(subject.conditions) for title, one in entries.items()}
    meta = read_meta(entry.artifact(subject.conditions))
    samples = _samples(subject, context_of(meta))
    lengths = np.array([len(tokens) for tokens, _ in samples])
    chosen = like_lengths(lengths, meta["batch"], options.steps)
    shuffled = np.random.default_rng(0).permutation(chosen.ravel()).reshape(chosen.shape)

    ours = [_shifted([samples[number] for number in batch]) for batch in shuffled]
    entrants = {
        title: Entrant(OURS, ours, {}, one.artifact(subject.conditions), builds[title])
        for title, one in entries.items()
    }
    theirs = [_padded([samples[number] for number in batch]) for batch in chosen]
    settings = {"source": str(subject.folder), "is_bf16": subject.is_bf16, **meta["adapter"]}
    entrants |= {peer: Entrant(peer, theirs, settings) for peer in options.peers}
    work = Work(f"training, batch {meta['batch']}", int(lengths[chosen].sum()), "real tokens")
    return compare_rates(work, entrants, conditions)


def _samples(subject: Subject, context: int) -> list[Sample]:
    assert subject.data
    tokenizer, samples = subject.tokenizer, []
    for row in map(json.loads, subject.data.read_text().splitlines()):
        answer = row.pop(subject.label) + tokenizer.eos_token
        (prompt,) = row.values()
        if tokenizer.chat_template:
            turns = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, tokenize=False
            )
        first, second = tokenizer([prompt, answer], add_special_tokens=False)["input_ids"]
        both = np.array([first + second, [_IGNORED] * len(first) + second])[:, :context]
        samples.append((both[0], both[1]))
    return samples


def _shifted(batch: Sequence[Sample]) -> tuple[Any, Any]:
    return [tokens[:-1] for tokens, _ in batch], [labels[1:] for _, labels in batch]


def _padded(batch: Sequence[Sample]) -> tuple[Any, Any]:
    """On the right, where causal attention needs no mask."""
    longest = max(len(tokens) for tokens, _ in batch)
    tokens, labels = (
        np.stack([np.pad(one, (0, longest - len(one)), constant_values=filler) for one in part])
        for part, filler in zip(zip(*batch, strict=True), (0, _IGNORED), strict=True)
    )
    return tokens, labels
