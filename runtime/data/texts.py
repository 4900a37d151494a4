"""Texts as a model's feeds, wherever they came from."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from runtime.data import vocabulary
from runtime.data.arrays import checked_arrays
from runtime.data.dataset import Dataset, Feeds, Source
from runtime.data.lengths import require_own_lengths
from runtime.data.ragged import Feed, Ragged
from runtime.data.reading import Reading
from runtime.data.request import Request, Samples, listed
from runtime.data.signature import Signature, Slot
from runtime.data.tokens import TYPE_IDS, Text, Tokens, refuse_surrogates
from runtime.errors import SampleError, UserError

_log = logging.getLogger(__name__)


class Texts(NamedTuple):
    inputs: Sequence[Text]
    partners: Sequence[str] | None = None  # for the target that is a text, as `embed` has one

    def of(self, sample: int) -> tuple[str, ...]:
        own = self.inputs[sample]
        partner = () if self.partners is None else (self.partners[sample],)
        return (own, *partner) if isinstance(own, str) else (*own, *partner)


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


def tokenised(table: TextTable, request: Request) -> Samples:
    signature, texts, learn = request.signature, table.texts, None
    if request.purpose == "train" and vocabulary.is_due(signature.tokenizer, request.reading):
        feeds, cut = _blanks(texts, signature), list[str]()
        learn = partial(_with_vocabulary, table, request)
    else:
        feeds, cut = feeds_of(texts, request)
    dataset = checked_arrays(signature, {**feeds, **table.labels})
    # Only training and scoring ask which samples the model has met.
    hashes = None if request.purpose == "predict" else _hashes(texts)
    notes = [*table.notes, *cut]
    dataset = replace(dataset, hashes=hashes, are_lists=True, are_texts=True, notes=notes)
    return Samples(dataset, table.reading, learn=learn)


def _blanks(texts: Texts, signature: Signature) -> dict[str, Feed]:
    """In place of tokens, until it is known which samples the vocabulary may be learned from."""
    first = _token_input(signature)
    if (first.limit or 0) < vocabulary.LEAST_TOKENS:
        raise UserError(
            f"to learn a vocabulary, {first.title} must go to an embedding of at least "
            f"{vocabulary.LEAST_TOKENS} tokens"
        )
    refuse_surrogates(texts.inputs)
    refuse_surrogates(texts.partners or ())
    shortest = {name: least for name, (least, _) in signature.lengths.items()}
    return {
        name: np.zeros((len(texts.inputs), *slot.sized(shortest)), np.int32)
        for name, slot in signature.slots.items()
        if not slot.is_target or name == signature.partner
    }


def _with_vocabulary(
    table: TextTable, request: Request, train: Dataset, reading: Reading, notes: list[str]
) -> tuple[Source, Reading]:
    signature, first = request.signature, request.signature.inputs[0]
    assert signature.tokenizer and first.limit
    own = [text for sample in train.indices for text in table.texts.of(sample)]
    learned = vocabulary.learn(own, first.limit, signature.tokenizer.threads)
    count = learned.library.get_vocab_size()
    notes.append(f"learned a vocabulary of {count:,} tokens from the training samples")
    if not request.reading.is_open(first):
        notes.append(
            "the weights came without their vocabulary, and only the same texts give the same one; "
            "to bring it along, build with --params of their artifact's directory"
        )
    reading = vocabulary.with_tokenizer(reading, learned.content)
    feeds, cut = feeds_of(table.texts, replace(request, reading=reading))
    notes += cut
    return checked_arrays(signature, {**feeds, **table.labels}).source, reading


def feeds_of(texts: Texts, request: Request) -> tuple[dict[str, Feed], list[str]]:
    """The feeds, and a note if any text was cut."""
    signature = request.signature
    assert signature.tokenizer
    tokenizer = signature.tokenizer.under(request.reading.files)
    first = _token_input(signature)
    parts = [(first, texts.inputs)]
    if texts.partners is not None and signature.partner:
        parts.append((signature.slots[signature.partner], texts.partners))
    feeds, notes = {}, []
    for slot, own in parts:
        (most,) = slot.sized(signature.longest)
        has_types = slot is first and TYPE_IDS in signature.slots
        tokens = tokenizer.encode(own, most, has_types)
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
    return hashes_of("\0".join(texts.of(sample)) for sample in range(len(texts.inputs)))


def hashes_of(texts: Iterable[str]) -> np.ndarray:
    """A sample is known by its words, whatever its label, letter case and spacing, or `context`."""
    plain = (" ".join(text.casefold().split()).encode(errors="surrogatepass") for text in texts)
    return np.frombuffer(b"".join(blake2b(text, digest_size=8).digest() for text in plain), "<u8")
