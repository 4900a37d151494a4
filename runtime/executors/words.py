"""Frozen weights of fewer than 32 bits, several to a word.

A word holds consecutive terms of one output, the first in its lowest bits. So a vector of words
widens to vectors of a panel with no shuffle.

Quantised terms come in blocks: a header, and then the words of their unsigned codes. The header
is two bfloat16 numbers, first the scale and then the offset, and a weight is code * scale + offset.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, TypeAlias

Index: TypeAlias = Any  # an int, or an expression that a code generator will print
Storage: TypeAlias = Literal["f32", "bf16", "int8", "int4"]

BITS: dict[Storage, int] = {"f32": 32, "bf16": 16, "int8": 8, "int4": 4}
TERMS_IN_BLOCK = 32


class Words(NamedTuple):
    """The layout of one output's terms."""

    storage: Storage

    @property
    def bits(self) -> int:
        return BITS[self.storage]

    @property
    def terms_in_word(self) -> int:
        return 32 // self.bits

    @property
    def is_quantised(self) -> bool:
        return self.storage in ("int8", "int4")

    @property
    def words_in_block(self) -> int:
        return TERMS_IN_BLOCK // self.terms_in_word + self.is_quantised

    def count(self, terms: int) -> int:
        if self.is_quantised:
            return -(-terms // TERMS_IN_BLOCK) * self.words_in_block
        return -(-terms // self.terms_in_word)

    def header_of(self, term: Index) -> Index:
        return term // TERMS_IN_BLOCK * self.words_in_block

    def word_of(self, term: Index) -> Index:
        headers = term // TERMS_IN_BLOCK + 1 if self.is_quantised else 0
        return term // self.terms_in_word + headers

    def place_of(self, term: Index) -> Index:
        """Among the terms of its word."""
        return term - term // self.terms_in_word * self.terms_in_word
