"""The tensors in an executor's memory, and which of them a file already holds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from runtime.artifact import Meta
from runtime.artifact.encoding import encodings_of
from runtime.artifact.learned import frozen_parameters
from runtime.artifact.parts import in_parts, in_wholes
from runtime.artifact.streams import Blocks, Shape, Stream, Streamed, block_shapes, join
from runtime.artifact.tensor_file import spill
from runtime.data.slots import Array
from runtime.errors import UserError
from runtime.executors.base import Executor, average_name, gradient_name
from runtime.executors.layout import pytorch_shapes
from runtime.executors.split import frozen_name, held_parameters, splits_of


class State:
    """A tensor keeps its stream until it changes. So a save skips what is saved already.

    What only training reads is loaded when training starts, so predicting never pays for it.

    Of a weight in a narrow storage, memory has only the words. Its stream has the full precision,
    and so always lies in a file.

    A split parameter comes and goes whole, and is two tensors in here.
    """

    def __init__(self, executor: Executor, meta: Meta, directory: Path) -> None:
        self.executor, self._directory = executor, directory
        self._encodings, self._may_round = encodings_of(meta), bool(meta.get("frozen"))
        self._shapes = pytorch_shapes(meta)
        averaged = set(meta.get("averages", ()))
        names = (one["name"] for one in held_parameters(meta))
        self._for_prediction = {average_name(n) if n in averaged else n for n in names}
        self._frozen, self._splits = frozen_parameters(meta), splits_of(meta)
        # What a name is short of being whole.
        self._rests = {own: frozen_name(n) for n in self._splits for own in (n, average_name(n))}
        self._parts = {*self._rests, *self._rests.values()}
        # None stands for zeros, as which all state starts. A tensor that has changed is absent.
        self._values: dict[str, Stream | None] = dict.fromkeys(self._shapes)
        self._unloaded: set[str] = set()
        self.is_changing = False

    def set(self, values: Mapping[str, Stream | None]) -> None:
        """The streams must stay readable: they have a home, or are never looked at again."""
        self.is_changing = False
        given = {name: value for name, value in values.items() if value}
        for name, value in {**values, **in_parts(given, self._splits)}.items():
            if name not in self._values or self._values[name] is not value:
                self._values[name] = value
                self._unloaded.add(name)
        self._load(self._unloaded & self._for_prediction)

    def write(self, streams: Mapping[str, Stream]) -> None:
        """Set parameters from a source that may change afterwards."""
        streams = in_parts(streams, self._splits)
        if self._encodings:  # what `read` gave must not take the place of the full precision
            unchanged = {
                n for n in self._frozen & streams.keys() if streams[n].equals(self._held(n))
            }
            streams = {name: one for name, one in streams.items() if name not in unchanged}
        narrow = {name: one for name, one in streams.items() if name in self._encodings}
        for name, stream in narrow.items():
            self._require_storable(name, stream)
        spill(narrow, self._directory)
        self.set(narrow)
        for name in streams.keys() - narrow.keys():
            self._values.pop(name, None)
            self._unloaded.discard(name)
            self.executor.fill(name, streams[name].blocks())

    def read(self, name: str) -> Array:
        self._load(self._unloaded & {name, self._rests.get(name)})
        if rest := self._rests.get(name):
            parts = {own: self._held(own) for own in (name, rest)}
            return Streamed(in_wholes(parts, self._splits))[name]
        if name in self._encodings:
            return join(self._held(name).blocks(), self._shapes[name])
        return self.executor.read(name)

    def gradient(self, parameter: str) -> Array:
        """With zeros where it is frozen."""
        gradient = self.executor.read(gradient_name(parameter))
        if split := self._splits.get(parameter):
            zeros = np.zeros(self._shapes[frozen_name(parameter)], np.float32)
            return np.concatenate([gradient, zeros], split.axis)
        return gradient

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
        wanted = (own for name in names for own in (name, self._rests.get(name)) if own)
        held = {name: stream for name in wanted if (stream := self._stream(name))}
        return Streamed(in_wholes(held, self._splits))

    def _stream(self, name: str) -> Stream | None:
        known = self._values.get(name)
        if name in self._encodings:
            return known
        is_spoiled = known and known.home and not known.home[0].is_untouched
        is_doubtful = is_spoiled or name in self._parts  # a part cannot tell if its file is spoiled
        if name not in self._values or (is_doubtful and name not in self._unloaded):
            self._values[name] = self._held(name)
        return self._values[name]

    def _held(self, name: str) -> Stream:
        """The values in memory, or those that the words there stand for."""
        blocks = partial(self.executor.blocks, name)
        if encoding := self._encodings.get(name):
            return encoding.decode(Stream(encoding.stored_shape, blocks, "I32"))
        return Stream(self._shapes[name], blocks)

    def _require_storable(self, name: str, stream: Stream) -> None:
        if not (self._may_round or stream.fits_bfloat16):
            raise UserError(
                f"parameter '{name}' is frozen and stored as bf16, which held its first values "
                "exactly but would round these\n"
                "help: build with --set frozen=f32 to keep them, or --set frozen=bf16 to round them"
            )
        self._encodings[name].require_storable(name, stream)

    def _load(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            value = self._values[name]
            if value and (encoding := self._encodings.get(name)):
                value = encoding.encode(value)
            elif value:
                value = value.stand_in_for(None) or value
            self.executor.fill(name, value.blocks() if value else _zeros(self._shapes[name]))
            self._unloaded.remove(name)


def _zeros(shape: Shape) -> Blocks:
    return (np.zeros(part, np.float32) for part in block_shapes(shape))
