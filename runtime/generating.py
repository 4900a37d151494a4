"""Continues a prompt: a language model's text or conversation, characters, or token ids."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator, Mapping
from itertools import takewhile
from typing import Any

import numpy as np

from runtime.data import Reading
from runtime.data.language.examples import Message, message, messages_of
from runtime.data.slots import as_array
from runtime.decoding import Decoder
from runtime.engine import Engine
from runtime.errors import UserError
from runtime.sampling import Sampling

_log = logging.getLogger(__name__)


def is_text(prompt: Any) -> bool:
    """A string or a list of messages, as opposed to token ids."""
    is_list = isinstance(prompt, list | tuple) and len(prompt) > 0
    return isinstance(prompt, str) or (is_list and isinstance(prompt[0], Mapping))


def generate(
    engine: Engine,
    meta: Mapping[str, Any],
    prompt: Any,
    sampling: Sampling,
    chat: bool = False,
    end_tokens: Any = None,
    system: Any = None,
) -> Iterator[str] | Iterator[int]:
    """Pieces of text after a text, and ids after ids. Mistakes are found before it returns."""
    reading, language = Reading.of(engine), engine.signature.language
    if isinstance(prompt, list | tuple) and any(isinstance(one, str) for one in prompt):
        raise UserError("give one prompt at a time: a text, a list of messages, or token ids")
    is_chat = chat or (is_text(prompt) and not isinstance(prompt, str))
    if system is not None:
        prompt = _after_system(prompt, system, is_chat)
    if is_chat and not language:
        raise UserError("this model has no chat template, so it takes no conversation")
    if is_text(prompt) and not (language or reading.vocabulary):
        raise UserError("this model has no vocabulary: train it on a .txt file first")
    decoder = Decoder(engine, meta, reading)
    ends: Collection[int] = ()
    if end_tokens is not None:
        ends = frozenset(_ids(end_tokens, "end_tokens", None))
    elif language:
        ends = language.turn_end_tokens if is_chat else language.end_tokens
    if not is_text(prompt):
        return _following(_checked(prompt, decoder), decoder, sampling, ends)
    if not language:
        tokens = _following(_characters(prompt, reading, decoder), decoder, sampling, ends)
        return map(reading.vocabulary.__getitem__, takewhile(lambda one: one not in ends, tokens))
    known = _checked(language.prompt_ids(prompt, is_chat), decoder)
    tokens = takewhile(lambda one: one not in ends, _following([*known], decoder, sampling, ends))
    # An answer begins a text of its own, without the space that a first word may carry.
    return language.decode(tokens, after=() if is_chat else known)


def _after_system(prompt: Any, system: Any, is_chat: bool) -> list[Message]:
    if not isinstance(system, str):
        raise UserError(f"system must be a text, not {system!r:.60}")
    if not (is_chat and is_text(prompt)):
        raise UserError("system is a turn of a chat: give a text with chat=True, or messages")
    turns = [message("user", prompt)] if isinstance(prompt, str) else messages_of(prompt)
    if turns[0]["role"] == "system":
        raise UserError("the messages start with a system turn already, so leave out system")
    return [message("system", system), *turns]


def _following(
    tokens: list[int], decoder: Decoder, sampling: Sampling, ends: Collection[int]
) -> Iterator[int]:
    """Up to and with an end token."""
    for _ in range(sampling.length):
        tokens.append(sampling.draw(decoder.scores(tokens)))
        yield tokens[-1]
        if tokens[-1] in ends:
            return


def _characters(prompt: str, reading: Reading, decoder: Decoder) -> list[int]:
    """Text that the model needs before the prompt is blank, as at the start of a paragraph."""
    vocabulary = reading.vocabulary
    blank = next((vocabulary.index(space) for space in "\n " if space in vocabulary), 0)
    tokens: list[int] = reading.encode(prompt, "the prompt").tolist()
    return [blank] * (decoder.shortest - len(tokens)) + tokens


def _checked(prompt: Any, decoder: Decoder) -> list[int]:
    tokens = _ids(prompt, "the prompt", decoder.vocabulary)
    least = 1 if decoder.is_causal else decoder.shortest
    if len(tokens) < least:
        raise UserError(f"the prompt has {len(tokens)} tokens, and this model needs {least}")
    if len(tokens) > decoder.longest:
        message = "warning: the prompt has %d tokens, of which the model sees the last %d"
        _log.warning(message, len(tokens), decoder.longest)
    return tokens


def _ids(given: Any, title: str, vocabulary: int | None) -> list[int]:
    ids = as_array([*given] if isinstance(given, set | frozenset | range) else given, title)
    if ids.ndim != 1 or (ids.size and not np.issubdtype(ids.dtype, np.integer)):
        raise UserError(f"{title} must be one row of token ids, not {ids.dtype}{[*ids.shape]}")
    if vocabulary and (outside := ids[(ids < 0) | (ids >= vocabulary)]).size:
        raise UserError(f"{title} holds {outside[0]}, but tokens run from 0 to {vocabulary - 1}")
    tokens: list[int] = ids.tolist()
    return tokens
