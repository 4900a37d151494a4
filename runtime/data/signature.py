"""The arrays that a model takes, and the checks that make them safe for compiled code."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from operator import attrgetter
from typing import Any

import numpy as np

from runtime.data.batch import Batch
from runtime.data.language import Language
from runtime.data.lengths import from_list, is_list, measured, misshapen
from runtime.data.options import Stated
from runtime.data.ragged import Feed, Ragged, converted, inspect
from runtime.data.slots import Array, Axis, Slot, axis_size, by_name
from runtime.data.terms import REGRESSION_LOSSES, Output, Term
from runtime.data.tokens import TYPE_IDS, Tokenizer
from runtime.errors import UserError
from runtime.executors.base import OUTPUT, TARGET

__all__ = ["FORMULA", "Array", "Batch", "Signature", "Slot", "axis_size"]

FORMULA = "formula"  # the name of such a layer, and of a loss that is more than one call
_shape_of = attrgetter("shape")
_REMEMBERED_SHAPES = 4096


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Slot, ...]
    targets: tuple[Slot, ...]  # the declared ones, or else the implicit one, named TARGET, if any
    outputs: tuple[Output, ...]
    lengths: Mapping[str, tuple[int, int]]  # the least and the most
    batch: int
    layers: tuple[str, ...]  # their kinds, in order
    loss: str | None = None  # its one call's name, or FORMULA; None if the model only predicts
    terms: tuple[Term, ...] = ()
    positions: tuple[Axis, ...] = ()  # of a sample, that the loss is a mean over
    per_sample: frozenset[str] = frozenset()  # the lengths in which a batch's samples may differ
    data: Stated = field(default_factory=Stated)
    tokenizer: Tokenizer | None = field(default=None, compare=False)
    partner: str | None = None  # with a tokenizer, the target that is a second text
    warnings: list[str] = field(default_factory=list, compare=False)  # that a caller has had
    _known_sizes: dict[Any, dict[str, int]] = field(
        default_factory=dict, init=False, compare=False, repr=False
    )

    @staticmethod
    def from_meta(meta: Mapping[str, Any], tokenizer: Tokenizer | None = None) -> Signature:
        tensors = meta.get("program", {}).get("tensors", ())
        predicting = Signature(
            tuple(map(Slot.from_meta, meta["inputs"])),
            (),
            tuple(Output.from_meta(one, tensors) for one in meta["outputs"]),
            {name: (span["min"], span["max"]) for name, span in meta["lengths"].items()},
            meta["batch"],
            tuple(one["layer"] for one in meta["layers"]),
            per_sample=frozenset(n for n, one in meta["lengths"].items() if one.get("per_sample")),
            data=Stated.from_meta(meta),
            tokenizer=tokenizer,
            partner=_partner(meta) if tokenizer else None,
        )
        if (training := meta["training"]) is None:
            return predicting
        targets = [Slot.from_meta(one, is_target=True) for one in meta.get("targets", ())]
        # Format 1 lists no terms.
        calls = training.get("terms", [{**training["loss"], "output": OUTPUT, "target": TARGET}])
        if training["target"]:
            targets.append(_implicit_target(training["target"], calls))
        real = {slot.name for slot in (*predicting.inputs, *targets) if not slot.is_integer}
        terms = tuple(Term.from_meta(call, real) for call in calls)
        loss, positions = training["loss"]["name"], tuple(training.get("positions", ()))
        if loss != FORMULA and terms[0].target:
            slots = (*predicting.inputs, *targets)
            positions = next(slot.shape for slot in slots if slot.name == terms[0].target)
        return replace(
            predicting, targets=tuple(targets), loss=loss, terms=terms, positions=positions
        )

    @property
    def longest(self) -> dict[str, int]:
        return {name: most for name, (_, most) in self.lengths.items()}

    @cached_property
    def slots(self) -> dict[str, Slot]:
        """The inputs and then the targets, by name."""
        return {slot.name: slot for slot in (*self.inputs, *self.targets)}

    @cached_property
    def language(self) -> Language | None:
        """Of a language model, unless its spec has been given another head."""
        settings = self.tokenizer and self.tokenizer.language
        if self.tokenizer and settings and any(len(one.shape) > 1 for one in self.outputs):
            return Language(self.tokenizer, json.loads(settings))
        return None

    @property
    def lone_target(self) -> Slot | None:
        return self.targets[0] if len(self.targets) == 1 else None

    @property
    def output_slot(self) -> Slot:
        """The first output, as the real-valued target that it would be held against."""
        return Slot(TARGET, False, self.outputs[0].shape, is_target=True)

    @cached_property
    def whole_loss(self) -> Term | None:
        """The loss, if it is one call."""
        return None if self.loss in (None, FORMULA) else self.terms[0]

    @cached_property
    def regression(self) -> Term | None:
        """The loss, if it is one call that can be reported in a scaled target's own units."""
        term = self.whole_loss
        if term and term.loss in REGRESSION_LOSSES and term.output and term.target:
            return term if self.slots[term.target].is_target else None
        return None

    def term_of(self, output: Output) -> Term | None:
        """The one that says most about what an output means."""
        terms = (term for term in self.terms if term.output == output.name)
        return min(
            terms, key=lambda term: (term.loss in REGRESSION_LOSSES, not term.target), default=None
        )

    @cached_property
    def choices(self) -> tuple[tuple[Output, Term], ...]:
        """Each output that chooses among a feed's classes, with the first term that says so."""
        outputs = {output.name: output for output in self.outputs}
        return tuple(
            (outputs.pop(term.output), term)
            for term in self.terms
            if term.output in outputs
            and term.target
            and (term.chooses_class or (term.loss == "bce" and self.slots[term.target].is_target))
        )

    @cached_property
    def _bounded(self) -> tuple[Slot, ...]:
        return tuple(slot for slot in self.slots.values() if slot.is_bounded)

    @cached_property
    def _may_lack_types(self) -> bool:
        """A single text's type ids are all 0, so its tokens say enough."""
        return bool(self.tokenizer) and [slot.name for slot in self.inputs[1:]] == [TYPE_IDS]

    @cached_property
    def probability_inputs(self) -> tuple[Slot, ...]:
        return tuple(slot for slot in self.inputs if slot.is_probability)

    @property
    def vocabulary_room(self) -> int | None:
        """The most tokens that both the first input and the target can take."""
        limits = [one.limit for one in (self.inputs[0], self.lone_target) if one and one.limit]
        return min(limits, default=None)

    def without_loss(self) -> Signature:
        return replace(self, targets=(), loss=None, terms=())

    def lengths_for(self, slots: Sequence[Slot], count: int) -> dict[str, int] | None:
        """The lengths at which the slots take `count` numbers. Only a lone one can be inferred."""
        choices: Iterable[dict[str, int]] = [self.longest]
        if len(self.lengths) == 1:
            ((name, (least, most)),) = self.lengths.items()
            choices = ({name: length} for length in range(least, min(most, count) + 1))
        return next((c for c in choices if sum(prod(s.sized(c)) for s in slots) == count), None)

    def for_prediction(self, mistake: UserError) -> UserError:
        """A refusal of data to predict on, with the remedy for an input that it should not need."""
        spare = [slot for slot in self.inputs if slot.is_for_loss]
        if not spare:
            return mistake
        return UserError(
            f"{mistake}\nhelp: only the loss needs {spare[0].title}; declare it as "
            f"`target {spare[0].name}`, and predictions will not ask for it"
        )

    def require_loss(self) -> None:
        if self.loss is None:
            raise UserError(
                "this model only predicts: its spec has no train section with a loss, "
                "or it was built with --predict-only"
            )

    def check(self, x: Any, y: Any = None) -> Batch:
        """Check one sample or more. `x` and `y` are each an array or a list, or a dict by name."""
        feeds: dict[str, Any] = self.feeds(x, y)
        if self.per_sample and Ragged in map(type, feeds.values()):
            feeds, lengths = measured(feeds, self)
            for slot in (slot for slot in self._bounded if slot.name in feeds):
                inspect(feeds[slot.name], slot.check_range)
            return Batch.of(feeds, lengths, None)
        sizes = self.sizes(feeds)
        for slot in self._bounded:
            if slot.name in feeds:
                slot.check_range(feeds[slot.name])
        return Batch(feeds, sizes)

    def check_probabilities(self, feeds: Mapping[str, Feed], first_sample: int = 0) -> None:
        """Of the inputs that the loss reads as targets, as they go to an executor."""
        for slot in self.probability_inputs:
            if feeds[slot.name].dtype != np.uint8:
                inspect(feeds[slot.name], slot.check_range, first_sample)

    def feeds(self, x: Any, y: Any = None) -> dict[str, Feed]:
        """NumPy views of a caller's arrays, by feed name, each of a dtype that its slot takes."""
        if self._may_lack_types and not (isinstance(x, Mapping) and TYPE_IDS in x):
            feeds = self._accepted(self.inputs[:1], x)
            feeds[TYPE_IDS] = converted(feeds[self.inputs[0].name], np.zeros_like)
        else:
            feeds = self._accepted(self.inputs, x)
        if y is not None:
            if not self.targets:
                self.require_loss()
            feeds |= self._accepted(self.targets, y)
        return feeds

    def _accepted(self, slots: Sequence[Slot], given: Any) -> dict[str, Feed]:
        if type(given) is np.ndarray and len(slots) == 1:
            slot = slots[0]
            if (kind := given.dtype.kind) != "O":
                return {slot.name: given if kind == slot.plain_kind else slot.accept(given)}
        named = by_name(slots, given)
        return {slot.name: self.accept(slot, named[slot.name]) for slot in slots}

    def accept(self, slot: Slot, given: Any) -> Feed:
        if type(given) is Ragged:
            return given
        return from_list(slot, given, self) if is_list(given) else slot.accept(given)

    def sizes(self, feeds: Mapping[str, Array]) -> dict[str, int]:
        """Check the shapes of rectangles, and return their sample count and lengths."""
        shapes = tuple(map(_shape_of, feeds.values()))
        sizes = self._known_sizes.get(shapes)
        if sizes is None:
            if len(self._known_sizes) >= _REMEMBERED_SHAPES:
                self._known_sizes.clear()
            sizes = self._known_sizes[shapes] = self._measure(feeds)
        return sizes

    def _measure(self, feeds: Mapping[str, Array]) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for slot in map(self.slots.__getitem__, feeds):
            shape = feeds[slot.name].shape
            if len(shape) != len(slot.shape) + 1:
                raise misshapen(slot, shape, sizes, self)
            for axis, size in zip(slot.shape, shape[1:], strict=True):
                if isinstance(axis, str) and self.lengths[axis][0] <= size <= self.lengths[axis][1]:
                    sizes.setdefault(axis, size)
            bound = all(axis in sizes for axis in slot.shape if isinstance(axis, str))
            if not bound or slot.sized(sizes) != shape[1:]:
                raise misshapen(slot, shape, sizes, self)
            if sizes.setdefault("batch", shape[0]) != shape[0]:
                raise UserError(
                    f"{slot.title} has {shape[0]} samples, "
                    f"but {self.inputs[0].title} has {sizes['batch']}"
                )
        if sizes["batch"] == 0:
            raise UserError("there are no samples")
        # A length that only a target has means nothing to a prediction.
        return {name: least for name, (least, _) in self.lengths.items()} | sizes


def _partner(meta: Mapping[str, Any]) -> str | None:
    """A target of tokens whose length is its own, which no input has and so no output."""
    taken = [axis for one in meta["inputs"] for axis in one["shape"]]
    slots = map(Slot.from_meta, meta.get("targets", ()))
    return next(
        (s.name for s in slots if s.is_sequence_of_tokens and s.shape[0] not in taken), None
    )


def _implicit_target(described: Mapping[str, Any], calls: Sequence[Mapping[str, Any]]) -> Slot:
    own = [call for call in calls if call["target"] == TARGET]
    return Slot(
        TARGET,
        described["dtype"].startswith("i"),
        tuple(described["shape"]),
        described["classes"],
        own[0].get("ignore_index"),
        any(call["name"] == "bce" for call in own),
        is_target=True,
        is_raw=described.get("is_raw", False),
        is_rescaled=described.get("is_rescaled", False),
    )
