"""Texts as a model's feeds, wherever they came from."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from runtime.data.arrays import checked_arrays
from runtime.data.dataset import Dataset, Feeds
from runtime.data.lengths import require_own_lengths
from runtime.data.ragged import Feed, Ragged
from runtime.data.reading import Reading
from runtime.data.request import Request, listed
from runtime.data.signature import Signature, Slot
from runtime.data.tokens import TYPE_IDS, Text, Tokens
from runtime.errors import SampleError, UserError

_log = logging.getLogger(__name__)


class Texts(NamedTuple):
    inputs: Sequence[Text]
    partners: Sequence[str] | None = None  # for the target that is a text, as `embed` has one


class TextTable(NamedTuple):
    texts: Texts
    labels: Feeds
    reading: Reading  # the request's, with what these add
    notes: Sequence[str]


def for_labels(request: Request) -> Request:
    """As if the model had only those targets that are not texts."""
    signature = request.signature
    targets = tuple(slot for slot in signature.targets if slot.name != signature.partner)
    return replace(request, signature=replace(signature, targets=targets))


def tokenised(texts: Texts, labels: Mapping[str, Feed], request: Request) -> Dataset:
    signature = request.signature
    feeds, cut = feeds_of(texts, signature)
    dataset = checked_arrays(signature, {**feeds, **labels})
    # Only training and scoring ask which samples the model has met.
    hashes = None if request.purpose == "predict" else _hashes(texts)
    return replace(dataset, hashes=hashes, are_lists=True, are_texts=True, notes=cut)


def feeds_of(texts: Texts, signature: Signature) -> tuple[dict[str, Feed], list[str]]:
    """The feeds, and a note if any text was cut."""
    assert signature.tokenizer
    first = _token_input(signature)
    parts = [(first, texts.inputs)]
    if texts.partners is not None and signature.partner:
        parts.append((signature.slots[signature.partner], texts.partners))
    feeds, notes = {}, []
    for slot, own in parts:
        (most,) = slot.sized(signature.longest)
        has_types = slot is first and TYPE_IDS in signature.slots
        tokens = signature.tokenizer.encode(own, most, has_types)
        feeds[slot.name] = _feed(slot, tokens, signature)
        if has_types:
            feeds[TYPE_IDS] = _feed(
                signature.slots[TYPE_IDS], tokens._replace(ids=tokens.types), signature
            )
        if tokens.cut:
            kind = "texts" if isinstance(own[0], str) else "pairs of texts"
            whose = f" for {slot.title}" * (len(parts) > 1)
            verb = "were" if tokens.cut > 1 else "was"
            notes.append(
                f"{tokens.cut:,} of {len(own):,} {kind}{whose} {verb} "
                f"cut at the model's context of {most:,} tokens"
            )
    return feeds, notes


def warn_of(notes: Sequence[str], signature: Signature) -> None:
    """Once for a model, since a program may call it without end."""
    if notes and not signature.warnings:
        signature.warnings.extend(notes)
        _log.warning("warning: %s; later calls will not say so", "; ".join(notes))


def _token_input(signature: Signature) -> Slot:
    first = signature.inputs[0]
    if others := [slot.name for slot in signature.inputs[1:] if slot.name != TYPE_IDS]:
        raise UserError(f"texts feed only {first.title} and '{TYPE_IDS}', not {listed(others)}")
    for slot in signature.inputs:
        if not slot.is_sequence_of_tokens:
            raise UserError(f"to take texts, {slot.title} must be declared like i32[..128]")
    return first


def _feed(slot: Slot, tokens: Tokens, signature: Signature) -> Feed:
    if not len(tokens.lengths):
        return np.zeros((0, *slot.sized(signature.longest)), np.int32)
    if not tokens.lengths.all():
        raise SampleError(int(tokens.lengths.argmin()), "the text has no tokens")
    feed = Ragged(tokens.ids, slot.shape, tokens.lengths[:, None]).compact()
    if isinstance(feed, Ragged):
        require_own_lengths(slot, int((feed.lengths != feed.lengths[0]).argmax()), signature)
    return feed


def _hashes(texts: Texts) -> np.ndarray:
    whole = (text if isinstance(text, str) else "\0".join(text) for text in texts.inputs)
    if texts.partners is not None:
        whole = ("\0".join(pair) for pair in zip(whole, texts.partners, strict=True))
    return hashes_of(whole)


def hashes_of(texts: Iterable[str]) -> np.ndarray:
    """A sample is known by its words, whatever its label, letter case and spacing, or `context`."""
    plain = (" ".join(text.casefold().split()).encode(errors="surrogatepass") for text in texts)
    return np.frombuffer(b"".join(blake2b(text, digest_size=8).digest() for text in plain), "<u8")
