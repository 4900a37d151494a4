"""What an artifact has learned, as the C source that a device starts from. It needs no TVM."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime.artifact import Learned, Meta
from runtime.artifact.encoding import encodings_of
from runtime.artifact.parts import in_parts
from runtime.artifact.streams import Stream, Streamed, streams_of
from runtime.data import Reading, Signature
from runtime.data.pixels import BRIGHTEST
from runtime.data.scaling import Scale
from runtime.data.tables.legend import legend
from runtime.errors import UserError
from runtime.executors.base import average_name
from runtime.executors.layout import pack, pytorch_shapes
from runtime.executors.split import splits_of
from runtime.weighing import given_tensors, most_targets

_WORD_BYTES = 4


class Copy(NamedTuple):
    """What `init` copies from flash to the arena, in words."""

    start: int
    source: int
    words: int


def weight_sources(meta: Meta, learned: Learned) -> dict[str, bytes]:
    """The files that change with the weights. Only target c has any."""
    return Weights(meta, learned).files if meta["target"]["backend"] == "c" else {}


def folded_seed(seed: int) -> int:
    """Into one word, as the runtime does."""
    return (seed ^ seed >> 32) % 2**32


@dataclass(frozen=True)
class Weights:
    """Every tensor as words, in the layout that the kernels read."""

    meta: Meta
    learned: Learned

    @property
    def files(self) -> dict[str, bytes]:
        # This loads Jinja, which other targets never wait for.
        from compiler.codegen.c.rendering import FOLDER, render

        initial, copies = self._initial_image()
        files = render(
            "weights.c",
            self.meta["name"],
            images={home: self._image(home) for home in ("flash", "unread")} | {"initial": initial},
            copies=copies,
            scales=self.scales,
            fingerprint=np.frombuffer(self.fingerprint, "<u4"),
            counters=self.learned.counters,
            waiting_targets=self._waiting_targets,
        )
        if meanings := legend(self._reading, self._signature):
            files[f"{FOLDER}/legend.json"] = json.dumps(meanings, indent=1).encode()
        return files

    @cached_property
    def scales(self) -> list[Scale | None]:
        """Of each input, each target and each output."""
        reading, signature = self._reading, self._signature
        fed = [reading.scales.get(name) for name in signature.slots]
        return fed + [reading.output_scales.get(output.name) for output in signature.outputs]

    @property
    def changing(self) -> dict[str, tuple[int, ...]]:
        """The tensors in RAM and their shapes, in the order that a device saves them."""
        shapes = pytorch_shapes(self.meta)
        return {name: shapes[name] for name in self._living_in("arena")}

    @property
    def fingerprint(self) -> bytes:
        """Of what gives a saved state its meaning. The batch, budgets and storage do not."""
        layers = [(one["path"], one["layer"], one["shape"]) for one in self.meta["layers"]]
        scales = [scale and astuple(scale) for scale in self.scales]
        meanings = legend(self._reading, self._signature)
        described = self.meta["name"], layers, [*self.changing.items()], scales, meanings
        digest = hashlib.sha256(json.dumps(described, sort_keys=True).encode())
        for name, tensor in self.meta["program"]["tensors"].items():
            if tensor["home"] != "arena" and name in self._streams:
                for block in self._streams[name].blocks():
                    digest.update(np.ascontiguousarray(block, np.float32).data)
        return digest.digest()[:8]

    @cached_property
    def initial_sources(self) -> dict[str, str]:
        """What each tensor in RAM starts as, unless that is zeros, which take no flash."""
        values = self._values
        # A parameter that has no average yet is its own.
        sources = {
            name: name if name in values else name.removeprefix(average_name(""))
            for name in self._living_in("arena")
        }
        return {name: one for name, one in sources.items() if one in values and values[one].any()}

    def _initial_image(self) -> tuple[NDArray[np.uint32], list[Copy]]:
        tensors, parts = self._living_in("arena"), [np.zeros(0, np.uint32)]
        places, copies, end = {}, [], 0
        for name, source in self.initial_sources.items():
            if source not in places:
                parts.append(self._words(source))
                places[source], end = end, end + len(parts[-1])
            start, count = tensors[name]["offset"] // _WORD_BYTES, prod(tensors[name]["shape"])
            copies.append(Copy(start, places[source], count))
        return np.concatenate(parts), copies

    def _image(self, home: str) -> NDArray[np.uint32]:
        image = np.zeros(self.meta["program"]["extents"][home] // _WORD_BYTES, np.uint32)
        for name, tensor in self._living_in(home).items():
            start, words = tensor["offset"] // _WORD_BYTES, self._words(name)
            image[start : start + len(words)] = words
        return image

    def _living_in(self, home: str) -> dict[str, Mapping[str, Any]]:
        tensors = self.meta["program"]["tensors"]
        return {name: tensor for name, tensor in tensors.items() if tensor["home"] == home}

    def _words(self, name: str) -> NDArray[np.uint32]:
        tensor = self.meta["program"]["tensors"][name]
        if "fold" in tensor:
            values = _folded(self._values, **tensor["fold"])
        elif "scale_of" in tensor:
            values = self._pixel_scale(tensor["scale_of"], tensor["shape"][1])
        else:
            values = np.array(tensor["values"]) if "values" in tensor else self._values[name]
        words = np.zeros(prod(tensor["shape"]), tensor["dtype"])
        pack(values, tensor, words)
        return words.view(np.uint32)

    def _pixel_scale(self, image: str, channels: int) -> NDArray[Any]:
        """Each channel's factor and offset. Bytes are divided as the runtime divides uint8."""
        brightest = 1 if self._reading.units.get(image) == "numbers" else BRIGHTEST["8-bit"]
        scale = self._reading.scales.get(image) or Scale(0, (0,), (1,))
        if scale.axis and len(scale.mean) > 1:
            raise UserError(
                f"input {image} was scaled along axis {scale.axis} in training, but bytes are "
                "scaled only by channel\nhelp: build without `pixels`"
            )
        mean, std = (np.broadcast_to(one, channels) for one in (scale.mean, scale.std))
        return np.stack([1 / (brightest * std), -mean / std])

    @cached_property
    def _streams(self) -> dict[str, Stream]:
        learned = self.learned
        groups = learned.parameters, learned.averages, learned.optimizer, learned.gradients
        streams = streams_of(*groups, given_tensors(self.meta, learned))
        return in_parts(streams, splits_of(self.meta))

    @cached_property
    def _values(self) -> Streamed:
        """In PyTorch's layout. A frozen weight in a narrower storage is the matrix of its words."""
        streams = self._streams
        encoded = {name: own.encode(streams[name]) for name, own in encodings_of(self.meta).items()}
        return Streamed(streams | encoded)

    @cached_property
    def _reading(self) -> Reading:
        return Reading.of_learned(self.learned, self.meta)

    @cached_property
    def _signature(self) -> Signature:
        return Signature.from_meta(self.meta)

    @property
    def _waiting_targets(self) -> float:
        """How many targets the accumulated gradients stand for."""
        counters = self.learned.counters
        if not counters.accumulated:
            return 0
        return counters.accumulated * most_targets(self._signature) - counters.targets_lacking


def _folded(
    values: Streamed, weight: str, variance: str, eps: float, mean: str | None, bias: str | None
) -> NDArray[Any]:
    """A `Fold`'s values. The shift is for the scale as float32 rounds it."""
    deviation = np.sqrt(values[variance].astype(np.float64) + eps)
    scale: NDArray[Any] = (values[weight] / deviation).astype(np.float32)
    return values[bias] - values[mean].astype(np.float64) * scale if mean and bias else scale
