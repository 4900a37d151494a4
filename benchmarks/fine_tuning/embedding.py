"""Embedding a file of texts. Each contender is a command, timed from its start to its end."""

from __future__ import annotations

import csv
from itertools import cycle, islice
from statistics import median

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.command import Report, print_table
from benchmarks.contest import OURS
from benchmarks.fine_tuning.subject import TVMNET, Subject, context_of
from runtime.artifact import read_meta


def measure_embedding(subject: Subject, count: int, onnx: str | None) -> Report:
    conditions, entry = subject.conditions, subject.new("embed")
    build_seconds, artifact = entry.build(conditions), entry.artifact(conditions)
    data = conditions.cache / "texts.csv"
    with data.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(zip(["text", *islice(cycle(subject.texts[0]), count)]))

    tokenizer = conditions.cache / "tokenizer"
    subject.tokenizer.save_pretrained(tokenizer)
    context = context_of(read_meta(artifact))
    peer = "-m", "benchmarks.fine_tuning.embedding_peers", data, tokenizer, context
    commands = {
        OURS: (*TVMNET, "predict", artifact, "--data", data),
        "transformers": (*peer, subject.folder, *["--bf16"] * subject.is_bf16),
    }
    if onnx:
        commands["onnxruntime"] = *peer, hf_hub_download(onnx, "onnx/model.onnx")
    outputs = {name: conditions.cache / f"{name}.npy" for name in commands}
    _warm_up, *rounds = (
        {name: conditions.run(name, *own, "-o", outputs[name]) for name, own in commands.items()}
        for _ in range(1 + conditions.rounds)
    )

    vectors = {name: np.load(path) for name, path in outputs.items()}
    units = {name: one / np.linalg.norm(one, axis=1)[:, None] for name, one in vectors.items()}
    results = {
        name: {
            "seconds": median(times[name] for times in rounds),
            "least_cosine": float((units[name] * units[OURS]).sum(axis=1).min()),
        }
        for name in commands
    }
    print_table(
        [
            {f"embedding {count:,} texts": name, "s": f"{own['seconds']:.2f}"}
            | (
                {"build s": f"{build_seconds:.1f}"}
                if name == OURS
                else {
                    "speed-up": f"{own['seconds'] / results[OURS]['seconds']:.2f}x",
                    "least cosine with ours": f"{own['least_cosine']:.6f}",
                }
            )
            for name, own in results.items()
        ]
    )
    return {"texts": count, "build_seconds": build_seconds, **results}
