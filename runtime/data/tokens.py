"""Texts to tokens, by an artifact's own tokenizer."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from importlib import import_module
from itertools import chain
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from runtime.data.slots import Array
from runtime.errors import SampleError, UserError
from runtime.executors.host import usable_cores

if TYPE_CHECKING:
    import tokenizers

TOKENIZER = "source/tokenizer.json"
LANGUAGE = "source/text.json"  # which only a language model has
TYPE_IDS = "token_type_ids"

Text = str | tuple[str, str]  # a pair is encoded together

# The library holds some 100 bytes for each token, so it is given only so much at a time.
_CHARACTERS_AT_ONCE = 1 << 17
_MOST_THREADS = 8  # beyond which they wait for Python to collect their results
_PADDING = ("[pad]", "<pad>", "<|padding|>")
_THREADS = "RAYON_NUM_THREADS"


class Tokens(NamedTuple):
    ids: Array  # int32: of each text in turn
    types: Array  # likewise, or empty if they were not asked for
    lengths: Array
    cut: int  # how many texts were too long


class Tokenizer:
    """Nothing is imported or parsed until it is needed."""

    def __init__(
        self, content: bytes, threads: int | None = None, language: bytes | None = None
    ) -> None:
        self.content, self.threads, self.language = content, threads, language
        self._keeps_end = False

    @staticmethod
    def among(files: Mapping[str, bytes], threads: int | None = None) -> Tokenizer | None:
        if TOKENIZER not in files:
            return None
        return Tokenizer(files[TOKENIZER], threads, files.get(LANGUAGE))

    def under(self, reading_files: Mapping[str, bytes]) -> Tokenizer:
        """The one that encodes. A published one does not depend on the reading."""
        return self

    def encode(self, texts: Sequence[Text], most: int, with_types: bool = False) -> Tokens:
        """With the special tokens, and cut to `most` as Transformers' `truncation=True` cuts."""
        ids, types, lengths, cut = [np.zeros(0, np.int32)], [np.zeros(0, np.int32)], [], 0
        for encodings in self._encodings(texts):
            kept = {i: self._kept(one, most) for i, one in enumerate(encodings) if len(one) > most}
            ids.append(_joined([one.ids for one in encodings], kept))
            if with_types:
                types.append(_joined([one.type_ids for one in encodings], kept))
            lengths += [len(kept.get(i, one)) for i, one in enumerate(encodings)]
            cut += len(kept)
        return Tokens(np.concatenate(ids), np.concatenate(types), np.array(lengths, np.int32), cut)

    @cached_property
    def padding(self) -> int | None:
        """The token that only pads. One that also ends a text is no sign of padding."""
        added = json.loads(self.content).get("added_tokens") or ()
        return next((one["id"] for one in added if one["content"].lower() in _PADDING), None)

    @cached_property
    def library(self) -> tokenizers.Tokenizer:
        try:
            library: tokenizers.Tokenizer = tokenizers_library().Tokenizer.from_buffer(self.content)
        except ValueError as error:
            raise UserError(
                f"cannot read the artifact's {TOKENIZER}: {error}\n"
                "help: pip install --upgrade tokenizers"
            ) from error
        self._keeps_end = (library.truncation or {}).get("direction") == "left"
        library.no_padding()
        # Its own truncation also builds all that it cuts off, for a pair in every combination.
        library.no_truncation()
        _start_threads(library, min(self.threads or usable_cores(), _MOST_THREADS))
        return library

    def _encodings(self, texts: Sequence[Text]) -> Iterator[list[tokenizers.Encoding]]:
        first, size = 0, 0
        for end, text in enumerate(texts, 1):
            size += 1 + (len(text) if isinstance(text, str) else sum(map(len, text)))
            if size < _CHARACTERS_AT_ONCE and end < len(texts):
                continue
            try:
                yield self.library.encode_batch_fast(list(texts[first:end]))
            except (TypeError, UnicodeError):
                refuse_surrogates(texts)
                raise
            first, size = end, 0

    def _kept(self, encoding: tokenizers.Encoding, most: int) -> Array:
        """The places of the tokens that stay. Of a pair, the longer text gives way first."""
        parts = np.array([-1 if part is None else part for part in encoding.sequence_ids])
        special, *own = (np.flatnonzero(parts == part) for part in (-1, 0, 1))
        room = most - len(special)
        if room < 1:
            raise UserError(f"{most} tokens leave no room for a text beside the special ones")
        shorter, longer = sorted(own, key=len)
        count = min(len(shorter), room // 2)
        counts = ((shorter, count), (longer, room - count))
        kept = (one[len(one) - n :] if self._keeps_end else one[:n] for one, n in counts)
        return np.sort(np.concatenate([special, *kept]))


def tokenizers_library() -> ModuleType:
    try:
        return import_module("tokenizers")
    except ModuleNotFoundError as error:
        raise UserError(
            "texts need the tokenizers library, which is not installed\n"
            "help: pip install tokenizers"
        ) from error


def _joined(rows: list[Any], kept: Mapping[int, Array]) -> Array:
    for index, places in kept.items():
        rows[index] = [rows[index][place] for place in places.tolist()]
    return np.fromiter(chain.from_iterable(rows), np.int32)


def _start_threads(library: tokenizers.Tokenizer, count: int) -> None:
    """The library reads their number from the environment, once, which is then left as it was."""
    if _THREADS not in os.environ:
        os.environ[_THREADS] = str(count)
        try:
            library.encode_batch_fast(["", ""])
        finally:
            del os.environ[_THREADS]


def refuse_surrogates(texts: Sequence[Text]) -> None:
    for sample, text in enumerate(texts):
        try:
            require_whole("".join(text))
        except UserError as error:
            raise SampleError(sample, str(error)) from None


def require_whole(text: str) -> None:
    """JSON can spell half of a surrogate pair, which the library cannot take."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"the text holds {text[error.start]!r}, half of a character") from None
