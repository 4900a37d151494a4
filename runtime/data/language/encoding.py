"""Examples and long texts to tokens, with little of them in the tokenizer at a time.

A token that the loss does not cover is kept as its complement, `~token`, which is negative.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from datetime import datetime
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from runtime.data.language.codec import Language, Written
from runtime.data.language.examples import Example, has_answer
from runtime.data.slots import Array
from runtime.data.tokens import require_whole
from runtime.errors import each_sample

if TYPE_CHECKING:
    import tokenizers

# With offsets, the library holds some 200 bytes for each token.
_CHARACTERS_AT_ONCE = 1 << 15
_REACH = 256  # characters or tokens, beyond which a cut in a text changes no token


class Encoded(NamedTuple):
    tokens: Array  # int32, up to the last that the loss covers; empty if it covers none
    is_cut: bool  # it has lost some that the loss would cover


def encode_examples(
    examples: Iterable[Example], language: Language, context: int, now: datetime
) -> Iterator[Encoded]:
    """Each keeps up to `context + 1` tokens, since its last is only a target."""

    def write(example: Example) -> Written:
        written = language.write(example, now) if has_answer(example) else Written("", ())
        require_whole(written.text)
        return written

    waiting: list[Written] = []
    size = 0
    for written in each_sample(write, examples):
        waiting.append(written._replace(text=_enough(written.text, language, context)))
        size += 1 + len(waiting[-1].text)
        if size >= _CHARACTERS_AT_ONCE:
            yield from _encode(waiting, language, context)
            waiting, size = [], 0
    yield from _encode(waiting, language, context)


def _enough(text: str, language: Language, context: int) -> str:
    """A start of the text that gives its first tokens, so that a book costs no more than a page."""
    size = 8 * (context + _REACH)
    while size < len(text) and len(language.ids(text[:size])) <= context + _REACH:
        size *= 2
    return text[:size]


def _encode(examples: list[Written], language: Language, context: int) -> Iterator[Encoded]:
    texts = [one.text for one in examples]
    encodings = language.tokenizer.library.encode_batch(texts, add_special_tokens=False)
    for written, encoding in zip(examples, encodings, strict=True):
        ids = np.array([*written.before, *encoding.ids, *written.after], np.int32)
        is_covered = _covered(written, encoding)
        covered = np.flatnonzero(is_covered[1 : context + 1])
        length = covered[-1] + 2 if len(covered) else 0
        goes_on = any(end > len(written.text) for _, end in written.answers)
        is_cut = goes_on or bool(is_covered[context + 1 :].any())
        yield Encoded(np.where(is_covered, ids, ~ids)[:length], is_cut)


def _covered(written: Written, encoding: tokenizers.Encoding) -> Array:
    """Whether each token has any character of an answer, or ends it."""
    offsets, first = encoding.offsets, len(written.before)
    is_covered = np.zeros(first + len(offsets) + len(written.after), bool)
    for start, end in written.answers:
        low = bisect_right(offsets, start, key=itemgetter(1))
        high = bisect_left(offsets, end, key=itemgetter(0))
        is_covered[first + low : first + high] = True
    is_covered[first + len(offsets) :] = bool(written.answers)
    return is_covered


def encode_text(text: str, language: Language) -> Array:
    """The tokens that the tokenizer would give for all of it at once."""
    tokens = array("i", language.first_tokens)
    start, lead = 0, ""
    while start < len(text):
        stop, next_lead = _seam(text, start + _CHARACTERS_AT_ONCE, language)
        tokens.extend(language.ids(lead + text[start:stop])[len(language.ids(lead)) :])
        start, lead = stop, next_lead
    return np.frombuffer(tokens, np.int32)


def _seam(text: str, place: int, language: Language) -> tuple[int, str]:
    """The next place that lies between two tokens, and the text that leads up to it.

    What follows is encoded after that lead, since some tokenizers mark the start of a text.
    """
    for seam in range(place, min(place + _REACH, len(text))):
        lead = text[seam - _REACH : seam]
        own = language.ids(lead)
        if language.ids(lead + text[seam : seam + _REACH])[: len(own)] == own:
            return seam, lead
    return place + _REACH, ""
