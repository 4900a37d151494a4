"""A vocabulary that the first training learns from its own texts, and that the reading keeps.

It is a byte-level BPE, so no text has an unknown token, and the same texts give the same one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from runtime.data.reading import Reading
from runtime.data.tokens import Tokenizer, tokenizers_library
from runtime.errors import UserError

_FILE = "tokenizer.json"
_START, _BETWEEN = "[CLS]", "[SEP]"  # the first gives even an empty text a token
LEAST_TOKENS = 256 + 2  # the bytes, and those two
# A word or a sign. Merging takes long in long words, as scripts without spaces have them.
_PIECE = r"[\p{L}\p{M}\p{N}]{1,24}|\S"
_MOST_CHARACTERS = 1 << 23  # to learn from, in evenly spaced texts
_LEAST_COUNT = 2  # of a pair that is merged: a token that is met once is never learned well


class LearnedTokenizer(Tokenizer):
    """What a model has in place of a published tokenizer: it stands for the one in its reading."""

    def __init__(self, threads: int | None) -> None:
        super().__init__(b"{}", threads)
        self._parsed = Tokenizer(b"")

    def under(self, reading_files: Mapping[str, bytes]) -> Tokenizer:
        if _FILE not in reading_files:
            raise UserError(
                "the model has no vocabulary yet: its first training learns one\n"
                "help: train it on texts, with `train` or `fit`"
            )
        if self._parsed.content != reading_files[_FILE]:
            self._parsed = Tokenizer(reading_files[_FILE], self.threads)
        return self._parsed


def tokenizer_of(
    meta: Mapping[str, Any], files: Mapping[str, bytes], threads: int | None
) -> Tokenizer | None:
    if meta.get("data", {}).get("tokenizer"):
        return LearnedTokenizer(threads)
    return Tokenizer.among(files, threads)


def is_due(tokenizer: Tokenizer | None, reading: Reading) -> bool:
    return isinstance(tokenizer, LearnedTokenizer) and _FILE not in reading.files


def with_tokenizer(reading: Reading, content: bytes) -> Reading:
    return replace(reading, files={**reading.files, _FILE: content})


def without_tokenizer(reading: Reading) -> Reading:
    return replace(reading, files={n: one for n, one in reading.files.items() if n != _FILE})


def learn(texts: Sequence[str], most: int, threads: int | None = None) -> Tokenizer:
    """Of up to `most` tokens, and fewer if the texts have no more that come again."""
    library = tokenizers_library()
    cleaners, splitters = library.normalizers, library.pre_tokenizers
    draft = library.Tokenizer(library.models.BPE())
    draft.normalizer = cleaners.Sequence([cleaners.NFKC(), cleaners.Lowercase()])
    draft.pre_tokenizer = splitters.Sequence(
        [
            splitters.Split(library.Regex(_PIECE), "removed", invert=True),
            splitters.ByteLevel(add_prefix_space=True, use_regex=False),
        ]
    )
    draft.decoder = library.decoders.ByteLevel()
    draft.post_processor = library.processors.TemplateProcessing(
        f"{_START} $A", f"{_START} $A {_BETWEEN}:1 $B:1", [(_START, 0), (_BETWEEN, 1)]
    )
    trainer = library.trainers.BpeTrainer(
        vocab_size=most,
        min_frequency=_LEAST_COUNT,
        special_tokens=[_START, _BETWEEN],
        initial_alphabet=splitters.ByteLevel.alphabet(),
        show_progress=False,
    )
    # By way of a `Tokenizer`, which starts no more of the library's threads than were asked for.
    learner = Tokenizer(draft.to_str().encode(), threads).library
    learner.train_from_iterator(texts[:: 1 + sum(map(len, texts)) // _MOST_CHARACTERS], trainer)
    return Tokenizer(learner.to_str().encode(), threads)
