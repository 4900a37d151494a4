"""The head that a published model was trained with."""

from __future__ import annotations

from typing import NamedTuple

from compiler.families.family import Family
from compiler.families.files import CONFIG, Files, setting

# By Transformers' `problem_type`.
LOSSES = {
    "single_label_classification": "cross_entropy",
    "multi_label_classification": "bce",
    "regression": "mse",
}
# These mark a cross-encoder of sentence-transformers.
PAIR_KEYS = ("sbert_ce_default_activation_function", "sentence_transformers")


class Head(NamedTuple):
    outputs: int
    classes: tuple[str, ...]  # empty if they have no names
    loss: str
    reads_pairs: bool


def read_head(files: Files, family: Family) -> Head | None:
    """None unless it was saved by the family's class for classifying."""
    config = files.json(CONFIG)
    if family.generates or config.get("architectures") != [family.head_class]:
        return None
    labels = config.get("id2label") or {}
    count = len(labels) if labels and isinstance(labels, dict) else config.get("num_labels", 2)
    faults = []
    if not isinstance(count, int) or count < 1:
        faults.append(f"{setting('num_labels', count)}: it must be at least 1")
    elif labels and (not isinstance(labels, dict) or set(labels) != set(map(str, range(count)))):
        faults.append(f"{setting('id2label', labels)}: it must number the classes from 0")
    usual = "regression" if count == 1 else "single_label_classification"
    if (problem := config.get("problem_type") or usual) not in tuple(LOSSES):
        faults.append(f"{setting('problem_type', problem)}: it must be one of {', '.join(LOSSES)}")
    files.refuse(CONFIG, faults)
    classes = tuple(str(labels[str(number)]) for number in range(len(labels)))
    is_nameless = all(name in (f"LABEL_{n}", str(n)) for n, name in enumerate(classes))
    reads_pairs = any(key in config for key in PAIR_KEYS) or "entailment" in map(str.lower, classes)
    return Head(count, () if is_nameless else classes, LOSSES[problem], reads_pairs)
