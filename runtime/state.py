"""The tensors in an executor's memory, and which of them a file already holds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np

from runtime.artifact import Meta
from runtime.artifact.learned import frozen_parameters
from runtime.artifact.streams import Blocks, Shape, Stream, Streamed, block_shapes
from runtime.data.slots import Array
from runtime.executors.base import Executor, average_name
from runtime.executors.layout import pytorch_shapes


class State:
    """A tensor keeps its stream until it changes. So a save skips what is saved already.

    What only training reads is loaded when training starts, so predicting never pays for it.
    """

    def __init__(self, executor: Executor, meta: Meta) -> None:
        self.executor = executor
        self._shapes = pytorch_shapes(meta)
        averaged = set(meta.get("averages", ()))
        names = (one["name"] for one in meta["parameters"])
        self._for_prediction = {average_name(n) if n in averaged else n for n in names}
        self._frozen = frozen_parameters(meta)
        # None stands for zeros, as which all state starts. A tensor that has changed is absent.
        self._values: dict[str, Stream | None] = dict.fromkeys(self._shapes)
        self._unloaded: set[str] = set()
        self.is_changing = False

    def set(self, values: Mapping[str, Stream | None]) -> None:
        """The streams must stay readable: they have a home, or are never looked at again."""
        self.is_changing = False
        for name, value in values.items():
            if name not in self._values or self._values[name] is not value:
                self._values[name] = value
                self._unloaded.add(name)
        self._load(self._unloaded & self._for_prediction)

    def write(self, streams: Mapping[str, Stream]) -> None:
        """Set parameters from a source that may change afterwards."""
        for name, stream in streams.items():
            self._values.pop(name, None)
            self._unloaded.discard(name)
            self.executor.fill(name, stream.blocks())

    def read(self, name: str) -> Array:
        self._load(self._unloaded & {name})
        return self.executor.read(name)

    def abandon(self, stand_in: Executor) -> None:
        """Let go of the memory and every file."""
        self.executor, self._values, self._unloaded = stand_in, {}, set()

    def load_all(self) -> None:
        self._load(self._unloaded)

    def begin_changing(self) -> None:
        """Call before compiled code trains, unless `is_changing`."""
        self.load_all()
        self._values = {name: one for name, one in self._values.items() if name in self._frozen}
        self.is_changing = True

    def streams(self, names: Iterable[str]) -> Streamed:
        """Those that are not zeros. One with no home yet is valid only until the next change."""
        self.is_changing = False
        return Streamed({name: stream for name in names if (stream := self._stream(name))})

    def _stream(self, name: str) -> Stream | None:
        known = self._values.get(name)
        is_spoiled = known and known.home and not known.home[0].is_untouched
        if name not in self._values or (is_spoiled and name not in self._unloaded):
            self._values[name] = Stream(self._shapes[name], partial(self.executor.blocks, name))
        return self._values[name]

    def _load(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            value = self._values[name]
            self.executor.fill(name, value.blocks() if value else _zeros(self._shapes[name]))
            self._unloaded.remove(name)


def _zeros(shape: Shape) -> Blocks:
    return (np.zeros(part, np.float32) for part in block_shapes(shape))
