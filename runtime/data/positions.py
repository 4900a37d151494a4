"""Class names at each position of a sample, as a tagger's are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from runtime.data import classes
from runtime.data.lengths import is_list
from runtime.data.reading import Reading
from runtime.data.request import Request


def encoded(y: Any, request: Request, place: Callable[[int], str]) -> tuple[Any, Reading]:
    """A lone target's samples with indices for their names. Others stay as they are."""
    target = request.target
    is_words = is_list(y) or (isinstance(y, np.ndarray) and y.ndim > 1 and y.dtype.kind in "OUT")
    if not (target.is_integer and target.class_count and target.shape and is_words):
        return y, request.reading
    if request.takes_one_class or not any(map(_has_names, y)):
        return y, request.reading
    samples = [np.array(one, object) for one in y]
    cells = [cell for one in samples for cell in one.ravel().tolist()]
    labels = ["" if cell is None else str(cell) for cell in cells]
    ends, ignored = np.cumsum([one.size for one in samples]), str(target.ignored)
    named = [i for i, label in enumerate(labels) if label != ignored]
    index, names = classes.numbering(
        [labels[i] for i in named],
        request,
        lambda i: place(int(np.searchsorted(ends, named[i], side="right"))),
    )
    numbers = np.array([index.get(label, target.ignored) for label in labels], np.int32)
    parts = zip(np.split(numbers, ends[:-1]), samples, strict=True)
    reading = request.reading.with_names(target.name, classes=names)
    return [part.reshape(one.shape) for part, one in parts], reading


def _has_names(sample: Any) -> bool:
    if isinstance(sample, np.ndarray) and sample.dtype.kind in "OUT":
        return _has_names(sample.tolist())
    if isinstance(sample, list | tuple):
        return any(
            isinstance(one, str) or (type(one) is not int and _has_names(one)) for one in sample
        )
    return False
