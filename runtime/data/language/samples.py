"""Tokens as a language model's samples, in which each position's target is the next token."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np

from runtime.data.dataset import Dataset, Feeds
from runtime.data.language.encoding import encode_examples, encode_text
from runtime.data.language.examples import Conversation, Example, has_empty_turn, words_of
from runtime.data.lengths import takes_own_lengths
from runtime.data.ragged import Ragged, counting_from
from runtime.data.request import Request, Samples
from runtime.data.signature import Array, Signature, Slot
from runtime.data.texts import hashes_of
from runtime.errors import UserError

Place = Callable[[int], str]  # of a sample, in its file or list

_AS_TOKENS = "which is read as that token, as Transformers reads it"


@dataclass(frozen=True, eq=False)
class TokenSource:
    tokens: Array  # int32, and `~token` where the loss does not cover it
    starts: Array  # of each sample
    sizes: Array  # its positions, which are one fewer than its tokens
    input: Slot
    target: Slot
    title: str  # what the tokens are of
    covers: str  # and those that the loss covers

    @property
    def lengths(self) -> Mapping[str, int]:
        return {str(self.input.shape[0]): int(self.sizes.min())}

    @property
    def sample_bytes(self) -> int:
        return 8 * -(-len(self.tokens) // len(self))

    def __len__(self) -> int:
        return len(self.starts)

    def read(self, runs: Iterator[Array]) -> Iterator[Feeds]:
        for indices in runs:
            sizes = self.sizes[indices]
            places, shapes = counting_from(self.starts[indices], sizes), sizes[:, None]
            inputs, targets = self.tokens[places], self.tokens[places + 1]
            targets[targets < 0] = self.target.ignored or 0
            yield {
                self.input.name: Ragged(np.maximum(inputs, ~inputs), self.input.shape, shapes),
                self.target.name: Ragged(targets, self.target.shape, shapes),
            }

    def digest(self) -> bytes:
        return b"".join(hashlib.sha256(one.data).digest() for one in (self.tokens, self.sizes))

    def count(self, indices: Array | range) -> tuple[Array, int]:
        """The positions of each of these samples, and how many of them all the loss covers."""
        starts, sizes = self.starts[indices], self.sizes[indices]
        each = (self.tokens[at + 1 : at + 1 + size] for at, size in zip(starts, sizes, strict=True))
        return sizes, sum(int(np.count_nonzero(own >= 0)) for own in each)


def of_examples(examples: Sequence[Example], request: Request, place: Place, title: str) -> Samples:
    """Those with nothing for the loss are left out, and counted."""
    signature, reading = request.signature, request.reading
    language, (slot, target, context) = signature.language, _slots(signature)
    assert language
    if not examples:
        raise UserError("there are no samples")
    is_plain = isinstance(examples[0], str)
    if isinstance(examples[0], Conversation) or (language.has_template and not is_plain):
        language.require_template()
        # A run must see the same tokens when it is resumed on another day.
        if language.writes_date and not reading.date:
            reading = replace(reading, date=datetime.now().date().isoformat())
    now = datetime.fromisoformat(reading.date) if reading.date else datetime.now()

    tokens, counts, is_cut = array("i"), np.zeros(len(examples), np.int32), []
    for sample, encoded in enumerate(encode_examples(examples, language, context, now)):
        tokens.frombytes(encoded.tokens.tobytes())
        counts[sample] = len(encoded.tokens)
        is_cut.append(encoded.is_cut)
    kept = np.flatnonzero(counts)
    if not len(kept):
        raise _nothing_to_learn(any(is_cut), is_plain, context)
    starts, sizes = (np.cumsum(counts, dtype=np.int64) - counts)[kept], counts[kept] - 1
    covers = "the texts" if is_plain else "the answers"
    source = TokenSource(
        np.frombuffer(tokens, np.int32), starts, sizes, slot, target, title, covers
    )
    dataset = replace(
        _checked(source, signature),
        hashes=hashes_of(words_of(examples[sample]) for sample in kept.tolist()),
        notes=list(_notes(examples, counts > 0, np.array(is_cut), signature, place)),
    )
    return Samples(dataset, reading)


def of_text(text: str, signature: Signature, part: str) -> Dataset:
    """Windows end to end, so that each token but the first is a target once.

    `part` names the text, unless it is a whole file.
    """
    language, (slot, target, context) = signature.language, _slots(signature)
    assert language
    tokens = encode_text(text, language)
    if len(tokens) < 2:
        advice = f", in {part}; use a longer text, or --valid-fraction 0" if part else ""
        raise UserError(f"there are fewer than two tokens{advice}")
    starts = np.arange(0, len(tokens) - 1, context)
    sizes = np.minimum(len(tokens) - 1 - starts, context).astype(np.int32)
    source = TokenSource(tokens, starts, sizes, slot, target, "the text in windows", "the text")
    special = language.special_token_in(text)
    notes = [f"the text spells out {special!r}, {_AS_TOKENS}"] if special else []
    return replace(_checked(source, signature), notes=notes)


def _slots(signature: Signature) -> tuple[Slot, Slot, int]:
    """The input, the target and the context."""
    (slot, *others), target, longest = signature.inputs, signature.lone_target, signature.longest
    fits = not others and slot.is_sequence_of_tokens and takes_own_lengths(slot, signature)
    if not (fits and target and target.is_integer and target.sized(longest) == slot.sized(longest)):
        raise UserError(
            "a language model learns from texts by one input, declared like i32[..512], and one "
            "target with a token for each position, as `loss = cross_entropy` gives it"
        )
    return slot, target, slot.sized(longest)[0]


def _checked(source: TokenSource, signature: Signature) -> Dataset:
    least, room = signature.lengths[str(source.input.shape[0])][0], signature.vocabulary_room
    lowest, highest = int(source.tokens.min()), int(source.tokens.max())
    if room and (token := max(highest, ~lowest)) >= room:
        raise UserError(f"the tokenizer gives token {token:,}, and the model has only {room:,}")
    if source.sizes.min() < least:
        raise UserError(f"a sample has {source.sizes.min()} tokens, and the model needs {least}")
    if lowest < 0 and source.target.ignored is None:
        raise UserError(f"the loss cannot leave prompts out: {source.target.title} ignores nothing")
    return replace(Dataset.of(source), are_lists=True)


def _nothing_to_learn(is_cut: bool, is_plain: bool, context: int) -> UserError:
    if is_cut:
        return UserError(
            f"every answer is wholly cut off at the model's context of {context:,} tokens\n"
            "help: build it with a longer one, as by --set context=N"
        )
    return UserError("the texts are empty" if is_plain else "no sample has an answer to learn")


def _notes(
    examples: Sequence[Example], is_kept: Array, is_cut: Array, signature: Signature, place: Place
) -> Iterator[str]:
    language, context = signature.language, _slots(signature)[2]
    assert language
    special = [language.special_token_in(words_of(example)) for example in examples]
    at_context = f"at the model's context of {context:,} tokens"
    is_plain = isinstance(examples[0], str)
    lacking, unlike = (
        ("text", ", where a .txt file would go on in windows") if is_plain else ("answer", "")
    )
    has_gap = np.array(list(map(has_empty_turn, examples)))
    token = next(filter(None, special), "")
    for are_such, what in (
        (is_cut & is_kept, f"cut {at_context}{unlike}"),
        (is_cut & ~is_kept, f"left out, with the answer wholly cut off {at_context}"),
        (~is_cut & ~is_kept, f"left out, with no {lacking}"),
        (has_gap & is_kept, "read with an empty prompt or turn, which is not learned"),
        (np.array(special, bool), f"written with a special token such as {token!r}, {_AS_TOKENS}"),
    ):
        if count := np.count_nonzero(are_such):
            first = place(int(are_such.argmax()))
            verb, where = ("are", f"the first is {first}") if count > 1 else ("is", first)
            yield f"{count:,} of {len(examples):,} samples {verb} {what} ({where})"
