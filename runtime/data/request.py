"""What every reader is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from math import prod
from typing import Literal, NamedTuple

from runtime.data.dataset import Dataset, Reconstruction, Source
from runtime.data.options import Options
from runtime.data.reading import Reading, TargetNames
from runtime.data.signature import Signature, Slot
from runtime.errors import UserError
from runtime.executors.base import TARGET

Purpose = Literal["train", "eval", "predict"]


@dataclass(frozen=True)
class Request:
    signature: Signature
    reading: Reading
    options: Options
    purpose: Purpose
    has_valid: bool = False  # a training has other data to validate on

    @property
    def targets(self) -> tuple[Slot, ...]:
        """Those that are to be read."""
        return () if self.purpose == "predict" else self.signature.targets

    @property
    def known_columns(self) -> tuple[str, ...]:
        """Those that a table for this model must have."""
        stated = self.signature.data
        return (*stated.series, *stated.time) or stated.layout.columns or self.reading.columns

    def about(self, target: Slot) -> Request:
        """As if the model had only this target. What follows is about such a lone one."""
        return replace(self, signature=replace(self.signature, targets=(target,)))

    @property
    def target(self) -> Slot:
        (target,) = self.signature.targets
        return target

    @property
    def stored(self) -> TargetNames:
        return self.reading.names_of(self.target.name)

    @property
    def takes_one_class(self) -> bool:
        """Whether a sample's target is one class: of several, or of two for a lone `bce` output."""
        targets = self.targets
        return len(targets) == 1 and targets[0].class_count > 0 and self.elements(targets[0]) == 1

    @property
    def reinit_of_head(self) -> str:
        """The option of `build` that draws the target's last layer afresh."""
        own = {term.output for term in self.signature.terms if term.target == self.target.name}
        heads = [head for one in self.signature.outputs if one.name in own for head in one.heads]
        return " ".join(f"--reinit '{head}.*'" for head in heads) or "--reinit of the last layer"

    def lone_target(self, kind: str) -> Slot | None:
        """The target, if one is to be read."""
        if len(self.targets) > 1:
            raise UserError(
                f"{kind} can feed one target, but the model has "
                f"{listed(slot.name for slot in self.targets)}; use a .npz file or a table"
            )
        return self.target if self.targets else None

    def lone_input(self, kind: str) -> Slot:
        first, *others = self.signature.inputs
        if others:
            raise UserError(
                f"{kind} can feed one input, but the model has {len(others) + 1}; use a .npz file"
            )
        return first

    def reconstruction(self, pixels: Slot) -> Reconstruction | None:
        """For an autoencoder, whose targets are the images themselves and not their labels."""
        for target in self.targets:
            is_alike = not target.is_integer and self.elements(target) == self.elements(pixels)
            if is_alike and target.name == TARGET:
                return Reconstruction(pixels.name, target.sized(self.signature.longest))
        return None

    def elements(self, slot: Slot) -> int:
        """The most values in one sample."""
        return prod(slot.sized(self.signature.longest))


class Samples(NamedTuple):
    dataset: Dataset
    reading: Reading  # the request's, with what these samples add
    # What reading the same path for "eval" gives, if that is other samples with targets.
    own_part: Literal["valid", "test"] | None = None
    part: str = ""  # which of the path's contents were read, where that is not all of them
    are_windows: bool = False  # of a text or a series
    # From the training samples, once they are known: the source and reading with what they teach.
    # It may add to the notes that it is given.
    learn: Callable[[Dataset, Reading, list[str]], tuple[Source, Reading]] | None = None


def listed(names: Iterable[str], most: int = 12) -> str:
    names = list(names)
    shown = ", ".join(repr(name) for name in names[:most]) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def suggestion(name: str, choices: Iterable[str]) -> str:
    from difflib import get_close_matches

    close = get_close_matches(name, list(choices), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""
