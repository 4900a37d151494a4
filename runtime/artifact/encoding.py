"""Between a frozen parameter and the words that the kernels read in its place.

The words form a matrix [outputs, words], or its transpose for a transposed weight. So they are the
same for every target, and an executor cuts them into panels as it would any matrix.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.artifact import bfloat16
from runtime.artifact.meta import Meta
from runtime.artifact.parts import in_parts, in_wholes
from runtime.artifact.quantiser import LARGEST_WEIGHT, dequantise, quantise
from runtime.artifact.streams import Blocks, Shape, Stream, recut, regrouped
from runtime.errors import UserError
from runtime.executors.split import held_parameters, splits_of
from runtime.executors.words import TERMS_IN_BLOCK, Words


@dataclass(frozen=True)
class Encoding:
    words: Words
    shape: Shape  # PyTorch's: [outputs, inputs, taps...]
    is_transposed: bool = False  # or else [inputs, outputs]

    @staticmethod
    def of(tensor: Mapping[str, Any], shape: Sequence[int]) -> Encoding | None:
        """`tensor` is one of a program's. Float32 needs none."""
        if "storage" not in tensor:
            return None
        return Encoding(Words(tensor["storage"]), tuple(shape), "transposed" in tensor)

    @property
    def stored_shape(self) -> Shape:
        count = self.words.count(self._terms)
        return (count, self.shape[1]) if self.is_transposed else (self.shape[0], count)

    def require_storable(self, name: str, weights: Stream) -> None:
        if weights.stand_in_for(self) or (weights.dtype == "BF16" and not self.words.is_quantised):
            return
        limit = LARGEST_WEIGHT if self.words.is_quantised else bfloat16.LARGEST
        if not weights.largest <= limit:
            held = f"{weights.largest:.3g}" if weights.is_finite() else "a NaN or an infinity"
            raise UserError(
                f"parameter '{name}' holds {held}, which {self.words.storage} cannot store\n"
                "help: correct that weight, or build with --set frozen=f32"
            )

    def encode(self, weights: Stream) -> Stream:
        """From a file if one holds these words already, and else worked out as they are read."""

        def blocks() -> Blocks:
            source = weights.blocks() if self.words.is_quantised else weights.bfloat16_blocks()
            parts = regrouped(source, TERMS_IN_BLOCK) if self.is_transposed else source
            return recut(map(self._encode_rows, parts), self.stored_shape)

        return weights.stand_in_for(self) or Stream(self.stored_shape, blocks, "I32")

    def decode(self, stored: Stream) -> Stream:
        def blocks() -> Blocks:
            parts = stored.blocks()
            parts = regrouped(parts, self.words.words_in_block) if self.is_transposed else parts
            return recut(map(self._decode_rows, parts), self.shape)

        return Stream(self.shape, blocks)

    def rounded(self, weights: Stream) -> Stream:
        return self.decode(self.encode(weights))

    @property
    def _terms(self) -> int:
        return self.shape[0] if self.is_transposed else prod(self.shape[1:])

    def _encode_rows(self, rows: NDArray[Any]) -> NDArray[np.int32]:
        # An output's terms run through all inputs for one tap, and then for the next.
        terms = rows.T if self.is_transposed else np.moveaxis(rows, 1, -1).reshape(len(rows), -1)
        if self.words.is_quantised:
            stored = quantise(terms, self.words)
        else:
            stored = np.pad(terms, [(0, 0), (0, 1)]) if terms.shape[1] % 2 else terms
        words = np.ascontiguousarray(stored).view(np.int32)
        return words.T if self.is_transposed else words

    def _decode_rows(self, rows: NDArray[np.int32]) -> NDArray[np.float32]:
        """The rows of a transposed weight may run past its end."""
        stored = np.ascontiguousarray(rows.T if self.is_transposed else rows)
        if self.words.is_quantised:
            terms = dequantise(stored.view(np.uint32), self.words)
        else:
            terms = bfloat16.widen(stored.view(np.uint16))
        if self.is_transposed:
            return terms.T
        _, inputs, *taps = self.shape
        return np.moveaxis(terms[:, : self._terms].reshape(len(rows), *taps, inputs), -1, 1)


def encodings_of(meta: Meta) -> dict[str, Encoding]:
    """Of the held parameters that are not stored as float32."""
    tensors = meta.get("program", {}).get("tensors", {})
    return {
        one["name"]: encoding
        for one in held_parameters(meta)
        if (encoding := Encoding.of(tensors.get(one["name"], {}), one["shape"]))
    }


def as_stored(parameters: Mapping[str, Stream], meta: Meta) -> dict[str, Stream]:
    """With the values that the compiled model computes with."""
    encodings, splits = encodings_of(meta), splits_of(meta)
    rounded = {
        name: own.rounded(weights) if (own := encodings.get(name)) else weights
        for name, weights in in_parts(parameters, splits).items()
    }
    return in_wholes(rounded, splits)
