"""The stored reading: how files, arrays and data frames become one model's samples.

The first training makes it. Later data goes through it, and it is cut back to what still holds
whenever the model changes.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from runtime.data.pixels import Unit
from runtime.data.scaling import Scale
from runtime.data.signature import Array, Signature, Slot
from runtime.data.tables.encoding import Encoding
from runtime.data.terms import Meaning, Term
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


class TargetNames(NamedTuple):
    columns: tuple[str, ...] = ()  # of a table
    classes: tuple[str, ...] = ()  # by index; empty where the targets are numbers already


@dataclass(frozen=True)
class Reading:
    """A field is empty until a training set fills it, and is kept from then on."""

    stage: Stage = "untrained"
    header: tuple[str, ...] = ()  # all of a table's columns, for reading one that has no header
    columns: tuple[str, ...] = ()  # its input columns, in the order that the model takes them
    texts: tuple[str, ...] = ()  # its columns of texts, for a model that has a tokenizer
    table: Encoding = field(default_factory=Encoding)  # of described columns; a series has units
    frames: Mapping[str, list[str]] = field(default_factory=dict)  # columns, of a frame an input
    separator: str = ""  # of the table that gave `decimal`
    decimal: str = ""
    encoding: str = ""  # that a training was told, for later files that are not UTF-8
    targets: Mapping[str, TargetNames] = field(default_factory=dict)
    # For weight="balanced": by the feed that holds the classes, as the last training found them.
    class_weights: Mapping[str, list[float]] = field(default_factory=dict)
    picture: tuple[int, ...] = ()  # the channels, height and width of images for a flat input
    # As the last training's masks had each class: a grey level, a palette's index or a colour.
    mask_codes: tuple[int, ...] = ()
    mask_palette: tuple[int, ...] = ()  # red, green and blue of each index in turn
    vocabulary: str = ""  # characters, by token
    corpus: str = ""  # "DIGEST:N": the text last trained on, and where its held-out part starts
    corpus_end: str = ""  # the last characters trained on, which mark that place in an edited text
    time_step: tuple[Any, ...] = ()  # from one row of a series to the next: its unit and its size
    date_order: str = ""  # "day" or "month", whichever came first in a series' dates
    date: str = ""  # of the first training, if the chat template writes the day's date
    units: Mapping[str, Unit] = field(default_factory=dict)  # by input
    scales: Mapping[str, Scale] = field(default_factory=dict)  # by input and by target
    meanings: Mapping[str, Meaning] = field(default_factory=dict)  # by output
    redrawn: tuple[str, ...] = ()  # the inputs and targets whose layer has been drawn afresh
    valid_fraction: float = 0.0  # that was last held out
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # stored beside the JSON

    @staticmethod
    def from_stored(
        stored: Mapping[str, Any] | None,
        files: Mapping[str, bytes],
        signature: Signature | None,
        is_trained: bool,
    ) -> Reading:
        """From `Learned.data` and `Learned.data_files`, less whatever a model cannot take."""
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
        values["meanings"] = {
            name: Meaning(**one) for name, one in stored.get("meanings", {}).items()
        }
        if "table" in stored:
            values["table"] = Encoding.from_json(stored["table"])
        implicit = {"columns": stored.get("labels", ()), "classes": stored.get("classes", ())}
        values["targets"] = {
            name: TargetNames(tuple(one["columns"]), tuple(one["classes"]))
            for name, one in {TARGET: implicit, **stored.get("targets", {})}.items()
            if any(one.values())
        }
        reading = Reading(**{"stage": "0.1.0", **values, "files": files})
        return reading.fitted_to(signature) if signature else reading

    @staticmethod
    def of(engine: Engine) -> Reading:
        data, files = engine.records.data, engine.records.data_files
        reading = Reading.from_stored(data, files, engine.signature, engine.is_trained)
        return reading.with_stated_classes(engine.signature)

    @staticmethod
    def of_learned(learned: Learned, meta: Meta) -> Reading:
        signature = Signature.from_meta(meta)
        stored = learned.data, learned.data_files, signature, learned.is_trained
        return Reading.from_stored(*stored).with_stated_classes(signature)

    def to_json(self) -> dict[str, Any]:
        """The filled fields, but for `files`."""
        values = asdict(replace(self, files={}, table=Encoding()))
        if self.is_of_first_release:
            del values["stage"]
        values["table"] = self.table != Encoding() and self.table.to_json()
        values["meanings"] = {name: one._asdict() for name, one in self.meanings.items()}
        values["labels"], values["classes"] = self.names_of(TARGET)
        values["targets"] = {
            name: {"columns": list(one.columns), "classes": list(one.classes)}
            for name, one in self.targets.items()
            if name != TARGET
        }
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in values.items()
            if value
        }

    @property
    def is_of_first_release(self) -> bool:
        return self.stage == "0.1.0"

    @property
    def labels(self) -> tuple[str, ...]:
        """The columns of all the targets."""
        return tuple(column for one in self.targets.values() for column in one.columns)

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """Those of the first target whose classes have names."""
        return next((one.classes for one in self.targets.values() if one.classes), ())

    @cached_property
    def output_scales(self) -> dict[str, Scale]:
        """By output: that of the target which it stands for."""
        scaled = (pair for pair in self.meanings.items() if pair[1].target in self.scales)
        return {name: self.scales[meaning.target] for name, meaning in scaled}

    def with_meanings(self, signature: Signature) -> Reading:
        """Those that a model's loss gives its outputs. One that is scaled stays as it is."""
        meanings = {name: self.meanings[name] for name in self.output_scales}
        for output in () if self.is_of_first_release else signature.outputs:
            term = signature.term_of(output)
            if term and term.target and signature.slots[term.target].is_target:
                own = output.activation, output.origin, output.heads
                meanings.setdefault(output.name, Meaning(term.target, term.loss, term.axis, *own))
        return replace(self, meanings=meanings)

    def as_trained(self, signature: Signature) -> Signature:
        """A model that only predicts, with the terms that its outputs were trained under."""
        if signature.loss:
            return signature
        known = self.meanings
        outputs = tuple(
            replace(one, activation=known[one.name].activation) if one.name in known else one
            for one in signature.outputs
        )
        terms = (Term(one.loss, name, one.target, axis=one.axis) for name, one in known.items())
        return replace(signature, outputs=outputs, terms=tuple(terms))

    def names_of(self, target: str | None) -> TargetNames:
        return self.targets.get(target or "", TargetNames())

    def with_names(self, target: str, **changes: tuple[str, ...]) -> Reading:
        targets = {**self.targets, target: self.names_of(target)._replace(**changes)}
        return replace(self, targets={name: one for name, one in targets.items() if any(one)})

    def with_stated_classes(self, signature: Signature) -> Reading:
        """The spec's `classes` are those of the first target that has any."""
        targets = [slot.name for slot in signature.targets if slot.class_count] or [TARGET]
        classes = tuple(signature.data.classes)
        return self.with_names(targets[0], classes=classes) if classes else self

    def is_open(self, slot: Slot) -> bool:
        """Whether the weights have yet to give this input or target a meaning."""
        return self.stage == "untrained" or slot.name in self.redrawn

    def may_scale(self, slot: Slot) -> bool:
        return slot.name in self.scales or self.is_open(slot)

    def as_stepped(self) -> Reading:
        """After a lone step, which gives the weights a meaning but is too little to measure."""
        return replace(
            self, stage="unknown" if self.stage == "untrained" else self.stage, redrawn=()
        )

    def without_columns(self) -> Reading:
        reading = replace(self, header=(), columns=(), frames={}, table=Encoding())
        for target in self.targets:
            reading = reading.with_names(target, columns=())
        return reading

    def without_target(self, name: str) -> Reading:
        reading = self.with_names(name, columns=(), classes=())
        return replace(reading, class_weights=_without(self.class_weights, name))

    def with_target_renamed(self, old: str, new: str) -> Reading:
        """A scale does not follow, since it goes with an output."""
        renamed: dict[str, Any] = {
            field: {new if name == old else name: one for name, one in getattr(self, field).items()}
            for field in ("targets", "class_weights")
        }
        return replace(self, **renamed)

    def without_vocabulary(self) -> Reading:
        return replace(self, vocabulary="", corpus="", corpus_end="")

    def without_scale(self, name: str) -> Reading:
        return replace(self, scales=_without(self.scales, name))

    def fitted_to(self, signature: Signature) -> Reading:
        """Less whatever a model cannot take."""
        reading = self
        first, *others = signature.inputs
        room = signature.vocabulary_room
        if others or not first.is_integer or (room and len(self.vocabulary) > room):
            reading = reading.without_vocabulary()
        do_fill = (
            not self.table
            and signature.lengths_for(signature.inputs, len(self.columns)) is not None
        )
        if self.columns and not (signature.data.layout or do_fill):
            reading = reading.without_columns()
        for name in (*self.targets, *self.class_weights) if signature.loss else ():
            if name not in signature.slots or not self._fits(signature.slots[name], signature):
                reading = reading.without_target(name)
        if signature.inputs[0].sized(signature.longest) != (prod(self.picture),):
            reading = replace(reading, picture=())
        return reading

    def _fits(self, target: Slot, signature: Signature) -> bool:
        columns, classes = self.names_of(target.name)
        weights = self.class_weights.get(target.name)
        return (
            (len(classes) <= target.class_count or target.is_uncounted)
            and len(columns) <= prod(target.sized(signature.longest))
            and (not weights or len(weights) == target.limit)
        )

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


def _without(mapping: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key != name}
