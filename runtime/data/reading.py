"""The stored reading: how files, arrays and data frames become one model's samples.

The first training makes it. Later data goes through it, and it is cut back to what still holds
whenever the model changes.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from math import prod
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from runtime.data.pixels import Unit
from runtime.data.scaling import Scale, is_scalable
from runtime.data.signature import Array, Signature, Slot
from runtime.errors import UserError
from runtime.executors.base import TARGET

if TYPE_CHECKING:
    from runtime.artifact import Learned, Meta
    from runtime.engine import Engine

# untrained   the weights mean nothing yet, so the first training is free to choose
# unknown     the weights were imported, set or stepped, on data that nobody has described
# made        a training has made this reading
# 0.1.0       that release made it, and the data is read as it was then
Stage = Literal["untrained", "unknown", "made", "0.1.0"]


@dataclass(frozen=True)
class Reading:
    """A field is empty until a training set fills it, and is kept from then on."""

    stage: Stage = "untrained"
    header: tuple[str, ...] = ()  # all of a table's columns, for reading one that has no header
    columns: tuple[str, ...] = ()  # its input columns, in the order that the model takes them
    labels: tuple[str, ...] = ()  # its target columns
    frames: Mapping[str, list[str]] = field(default_factory=dict)  # columns, of a frame an input
    separator: str = ""  # of the table that gave `decimal`
    decimal: str = ""
    classes: tuple[str, ...] = ()  # by index; empty where the targets are numbers already
    vocabulary: str = ""  # characters, by token
    corpus: str = ""  # "DIGEST:N": the text last trained on, and where its held-out part starts
    corpus_end: str = ""  # the last characters trained on, which mark that place in an edited text
    units: Mapping[str, Unit] = field(default_factory=dict)  # by input
    scales: Mapping[str, Scale] = field(default_factory=dict)  # by input, and under TARGET
    redrawn: tuple[str, ...] = ()  # the inputs, or TARGET, whose layer has been drawn afresh
    valid_fraction: float = 0.0  # that was last held out
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # stored beside the JSON

    @staticmethod
    def from_stored(
        stored: Mapping[str, Any] | None,
        files: Mapping[str, bytes],
        signature: Signature,
        is_trained: bool,
    ) -> Reading:
        """From `Learned.data` and `Learned.data_files`, less whatever the model cannot take."""
        if not is_trained:
            return Reading()
        if stored is None:
            return Reading("unknown", files=files)
        values: dict[str, Any] = {
            one.name: tuple(stored[one.name]) if one.default == () else stored[one.name]
            for one in fields(Reading)
            if one.name in stored
        }
        values["scales"] = {
            name: Scale(one["axis"], tuple(one["mean"]), tuple(one["std"]))
            for name, one in stored.get("scales", {}).items()
        }
        return Reading(**{"stage": "0.1.0", **values, "files": files})._fitted_to(signature)

    @staticmethod
    def of(engine: Engine) -> Reading:
        data, files = engine.records.data, engine.records.data_files
        return Reading.from_stored(data, files, engine.signature, engine.is_trained)

    @staticmethod
    def of_learned(learned: Learned, meta: Meta) -> Reading:
        signature = Signature.from_meta(meta)
        return Reading.from_stored(learned.data, learned.data_files, signature, learned.is_trained)

    def to_json(self) -> dict[str, Any]:
        """The filled fields, but for `files`."""
        values = asdict(replace(self, files={}))
        if self.is_of_first_release:
            del values["stage"]
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in values.items()
            if value
        }

    @property
    def is_of_first_release(self) -> bool:
        return self.stage == "0.1.0"

    def is_open(self, slot: Slot) -> bool:
        """Whether the weights have yet to give this input, or the target, a meaning."""
        return self.stage == "untrained" or slot.name in self.redrawn

    def may_scale(self, slot: Slot) -> bool:
        return slot.name in self.scales or self.is_open(slot)

    def as_stepped(self) -> Reading:
        """After a lone step, which gives the weights a meaning but is too little to measure."""
        return replace(
            self, stage="unknown" if self.stage == "untrained" else self.stage, redrawn=()
        )

    def without_columns(self) -> Reading:
        return replace(self, header=(), columns=(), labels=(), frames={})

    def without_target(self) -> Reading:
        return replace(self.without_scale(TARGET), labels=(), classes=())

    def without_vocabulary(self) -> Reading:
        return replace(self, vocabulary="", corpus="", corpus_end="")

    def without_scale(self, name: str) -> Reading:
        return replace(self, scales={key: one for key, one in self.scales.items() if key != name})

    def _fitted_to(self, signature: Signature) -> Reading:
        reading, target = self, signature.target
        first, *others = signature.inputs
        room = signature.vocabulary_room
        if others or not first.is_integer or (room and len(self.vocabulary) > room):
            reading = reading.without_vocabulary()
        if signature.lengths_for(signature.inputs, len(self.columns)) is None and self.columns:
            reading = reading.without_columns()
        if target:
            most = prod(target.sized(signature.longest))
            if len(self.classes) > signature.class_count or len(self.labels) > most:
                reading = reading.without_target()
        # A model that only predicts still gives its output in the units of its former target.
        slots = {slot.name: slot for slot in (*signature.inputs, signature.output_slot)}
        for name, scale in self.scales.items():
            slot = slots.get(name)
            if not (slot and is_scalable(slot, signature) and scale.fits(slot)):
                reading = reading.without_scale(name)
        return reading

    def encode(self, text: str, source: str = "the text") -> Array:
        """Each character's token. `source` names the text in the error for an unknown one."""
        unknown = set(text).difference(self.vocabulary)
        if unknown:
            position = min(text.index(character) for character in unknown)
            line = text.count("\n", 0, position) + 1
            raise UserError(
                f"line {line} of {source}: the character {text[position]!r} is not in the "
                "vocabulary that the model was trained with\nhelp: take it out, or for a new "
                "vocabulary build with --reinit of the first and last layers"
            )
        tokens = text.translate({ord(c): token for token, c in enumerate(self.vocabulary)})
        if len(self.vocabulary) <= 256:
            return np.frombuffer(tokens.encode("latin-1"), np.uint8)
        return np.frombuffer(tokens.encode("utf-32-le", "surrogatepass"), np.int32)

    def decode(self, tokens: Any) -> str:
        """The text of a sequence of tokens, each below `len(vocabulary)`."""
        return "".join(self.vocabulary[token] for token in tokens)
