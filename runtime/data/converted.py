"""Small data sets in the model's own numbers, so that no epoch encodes and scales them again."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from runtime.data.arrays import ArraySource
from runtime.data.conversion import Conversion
from runtime.data.dataset import Dataset

_MOST_BYTES = 1 << 25  # of the copy, which no budget counts


def converted_once(dataset: Dataset) -> Dataset:
    """One that gives the same batches. It is the same one, if nothing would be gained."""
    source, conversion, count = dataset.source, dataset.conversion, len(dataset)
    converted = {*conversion.scales, *conversion.divisors}
    altered = dataset.augmentation.feeds if dataset.augmentation else ()
    is_fixed = dataset.jitter == 1 and converted.isdisjoint(altered) and not dataset.reconstruction
    if not is_fixed or source.lengths or (isinstance(source, ArraySource) and not converted):
        return dataset
    feeds: dict[str, np.ndarray] = {}
    first = 0
    for block in map(conversion.feeds, dataset.blocks()):
        if not feeds and count * sum(one[:1].nbytes for one in block.values()) > _MOST_BYTES:
            return dataset
        for name, own in block.items():
            if name not in feeds:
                feeds[name] = np.empty((count, *own.shape[1:]), own.dtype)
            feeds[name][first : first + len(own)] = own
        first += len(own)
    done = Conversion({}, {}, conversion.target_scale)
    return replace(dataset, source=ArraySource(feeds, {}), indices=range(count), conversion=done)
