"""Between a split parameter as users and files have it, and its two parts as a model holds them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from itertools import chain

import numpy as np

from runtime.artifact.streams import Blocks, Stream, recut
from runtime.executors.base import average_name
from runtime.executors.split import Split, frozen_name


def cut(whole: Stream, split: Split) -> tuple[Stream, Stream]:
    """The trained part and the frozen part. Both read `whole` when they are read."""
    shapes = split.shapes(whole.shape)

    def blocks(part: int) -> Blocks:
        row = 0
        for block in whole.blocks():
            edge = split.trained if split.axis else max(split.trained - row, 0)
            yield np.split(block, [edge], split.axis)[part]
            row += len(block)

    def stream(part: int) -> Stream:
        return Stream(shapes[part], lambda: recut(filter(len, blocks(part)), shapes[part]))

    return stream(0), stream(1)


def glued(trained: Stream, frozen: Stream, split: Split) -> Stream:
    parts, sizes = (trained, frozen), list(trained.shape)
    sizes[split.axis] += frozen.shape[split.axis]
    shape = tuple(sizes)

    def blocks() -> Blocks:
        if not split.axis:
            return recut(chain(trained.blocks(), frozen.blocks()), shape)
        pairs = zip(*(recut(part.blocks(), shape) for part in parts), strict=True)
        return map(partial(np.concatenate, axis=split.axis), pairs)

    return Stream(shape, blocks)


def in_parts(streams: Mapping[str, Stream], splits: Mapping[str, Split]) -> dict[str, Stream]:
    """An average has no frozen part of its own. Other tensors pass as they are."""
    held = dict(streams)
    for name, split in splits.items():
        if name in streams:
            held[name], held[frozen_name(name)] = cut(streams[name], split)
        if (average := average_name(name)) in streams:
            held[average] = cut(streams[average], split)[0]
    return held


def in_wholes(held: Mapping[str, Stream], splits: Mapping[str, Split]) -> dict[str, Stream]:
    """The reverse. Frozen parts are used up."""
    streams = dict(held)
    for name, split in splits.items():
        if frozen := streams.pop(frozen_name(name), None):
            for own in streams.keys() & {name, average_name(name)}:
                streams[own] = glued(streams[own], frozen, split)
    return streams
