"""What every reader is given, and what it returns."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import Literal, NamedTuple

from runtime.data.dataset import Dataset, Reconstruction
from runtime.data.options import Options
from runtime.data.reading import Reading
from runtime.data.signature import Signature, Slot
from runtime.errors import UserError

Purpose = Literal["train", "eval", "predict"]


@dataclass(frozen=True)
class Request:
    signature: Signature
    reading: Reading
    options: Options
    purpose: Purpose
    has_valid: bool = False  # a training has other data to validate on

    @property
    def target(self) -> Slot | None:
        """The target, if it is to be read."""
        return None if self.purpose == "predict" else self.signature.target

    @property
    def takes_one_class(self) -> bool:
        """Whether a sample's target is one class: of several, or of two for a lone `bce` output."""
        target = self.target
        return bool(target and self.signature.class_count and self.elements(target) == 1)

    def lone_input(self, kind: str) -> Slot:
        first, *others = self.signature.inputs
        if others:
            raise UserError(
                f"{kind} can feed one input, but the model has {len(others) + 1}; use a .npz file"
            )
        return first

    def reconstruction(self, pixels: Slot) -> Reconstruction | None:
        """For an autoencoder, whose targets are the images themselves and not their labels."""
        target = self.target
        if target is None or target.is_integer or self.elements(target) != self.elements(pixels):
            return None
        return Reconstruction(pixels.name, target.sized(self.signature.longest))

    def elements(self, slot: Slot) -> int:
        """The most values in one sample."""
        return prod(slot.sized(self.signature.longest))


class Samples(NamedTuple):
    dataset: Dataset
    reading: Reading  # the request's, with what these samples add
    # What reading the same path for "eval" gives, if that is other samples with targets.
    own_part: Literal["valid", "test"] | None = None
    part: str = ""  # which of the path's contents were read, where that is not all of them
    is_text: bool = False


def listed(names: Iterable[str], most: int = 12) -> str:
    names = list(names)
    shown = ", ".join(repr(name) for name in names[:most]) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def suggestion(name: str, choices: Iterable[str]) -> str:
    from difflib import get_close_matches

    close = get_close_matches(name, list(choices), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""
