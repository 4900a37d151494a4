"""From the words of a stored weight to float32, in any number of lanes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from runtime.executors.words import Index, Words

if TYPE_CHECKING:
    from compiler.tir.vector import Vec


def halves(word: Vec) -> tuple[Vec, Vec]:
    """Its two bfloat16 numbers."""
    return (word << 16).bits_as("float32"), word.masked_bits(-(1 << 16)).bits_as("float32")


def widen_terms(
    words: Words, load: Callable[[Index], Vec], first: Index, count: int = 1
) -> list[Vec]:
    """`load` gives a word by its number. `count` is a power of two up to a block's terms, and
    `first` a multiple of it.
    """
    start, in_word = words.word_of(first), words.terms_in_word
    loaded = [load(start + number) for number in range(-(-count // in_word))]
    if in_word == 1:
        return loaded
    if count < in_word:
        loaded = [loaded[0] >> loaded[0].index(words.place_of(first) * words.bits)]
    if not words.is_quantised:
        return [half for word in loaded for half in halves(word)][:count]
    scale, offset = (half.shared() for half in halves(load(words.header_of(first))))
    codes = (word >> shift for word in loaded for shift in range(0, 32, words.bits))
    largest_code = (1 << words.bits) - 1
    weights = [code.masked_bits(largest_code).astype("float32") * scale + offset for code in codes]
    return weights[:count]
