"""Between weights and the words of their blocks, for int8 and int4.

Arrays here are [term, block], so that NumPy's loops run along the long axis, also in a reduction.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from runtime.artifact import bfloat16
from runtime.executors.words import TERMS_IN_BLOCK, Words

Floats: TypeAlias = NDArray[np.float32]

LARGEST_WEIGHT = 1e37  # so that no difference of two overflows
_LEAST_SCALE = np.float32(2.0**-120)  # the kernels take denormals for zero
_BLOCKS_AT_ONCE = 8192  # NumPy copies shorter rows into buffers to broadcast, at twice the time

# The 4-bit grids that are tried: by how many steps the least and the greatest weight lie beyond
# their ends. These were picked greedily from 169, on heavy-tailed random weights. They leave 0.90
# of the covering grid's error, and all together would leave 0.88. Eight bits gain too little.
_OVERHANGS = ((-0.15, 0.45), (0.3, 0.0), (0.15, 0.3), (0.15, -0.6))


class _Grid(NamedTuple):
    """The values that each block's codes stand for."""

    scale: Floats
    offset: Floats

    def codes(self, weights: Floats, last: int) -> Floats:
        return _nearest(self.steps(weights), last)

    def steps(self, weights: Floats) -> Floats:
        steps = weights - self.offset
        steps *= 1 / self.scale
        return steps


def quantise(weights: Floats, words: Words) -> NDArray[np.uint32]:
    """[outputs, terms] to [outputs, words]."""
    outputs, terms = weights.shape
    whole, rest = divmod(terms, TERMS_IN_BLOCK)
    result = np.empty((outputs, whole + bool(rest), words.words_in_block), np.uint32)
    blocks = weights[:, : terms - rest].reshape(-1, TERMS_IN_BLOCK)
    result[:, :whole] = _quantise_blocks(blocks, words).reshape(result[:, :whole].shape)
    if rest:
        result[:, whole] = _quantise_blocks(weights[:, -rest:], words)
    return result.reshape(outputs, -1)


def dequantise(stored: NDArray[np.uint32], words: Words) -> Floats:
    """[outputs, words] to [outputs, terms], with the last block filled up."""
    blocks = stored.reshape(-1, words.words_in_block)
    scale, offset = bfloat16.widen(blocks[:, :1].copy().view(np.uint16)).T[..., None]
    codes = np.ascontiguousarray(blocks[:, 1:]).view(np.uint8)
    if words.bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(blocks), -1)
    weights: Floats = codes * scale + offset
    return weights.reshape(len(stored), -1)


def _quantise_blocks(blocks: Floats, words: Words) -> NDArray[np.uint32]:
    """[block, term] to [block, word]."""
    result = np.empty((len(blocks), words.words_in_block), np.uint32)
    last = 2**words.bits - 1
    for first in range(0, len(blocks), _BLOCKS_AT_ONCE):
        part = slice(first, first + _BLOCKS_AT_ONCE)
        weights = np.ascontiguousarray(blocks[part].T)
        grid = _covering(weights, last)
        if words.bits == 4:
            grid = _improved(grid, weights, last)
        result[part, 0] = grid.offset.view(np.uint32) | grid.scale.view(np.uint32) >> 16
        result[part, 1:] = _in_words(grid.codes(weights, last), words).T
    return result


def _covering(weights: Floats, last: int) -> _Grid:
    """The finest grid that reaches from the least weight to the greatest."""
    offset = -bfloat16.round_up(-weights.min(axis=0))
    step = (weights.max(axis=0) - offset) / np.float32(last)
    return _Grid(bfloat16.round_up(np.maximum(step, _LEAST_SCALE)), offset)


def _improved(covering: _Grid, weights: Floats, last: int) -> _Grid:
    """For each block, a grid with less squared error, if the search finds one."""
    steps = covering.steps(weights)  # in these units no square overflows
    mean = steps.mean(axis=0)
    slope, mean_code = _best_line(steps - mean, mean, last)
    scale = bfloat16.rounded(np.maximum(slope, 0.5) * covering.scale)  # equal codes have no slope
    # The offset makes up for the scale's rounding.
    offset = bfloat16.rounded(covering.offset + mean * covering.scale - mean_code * scale)
    fitted = _Grid(scale, offset)
    error = _squared_error(fitted.steps(weights), last) * (scale / covering.scale) ** 2
    is_better = error < _squared_error(steps, last)
    return _Grid(*np.where(is_better, fitted, covering))


def _best_line(centred: Floats, mean: Floats, last: int) -> tuple[Floats, Floats]:
    """Fit a line to the codes of each trial grid. Gives the best one's slope and mean code."""
    most_explained, slope, mean_code = np.zeros_like(mean), np.ones_like(mean), mean.copy()
    for below, above in _OVERHANGS:
        stretch = 1 + (below + above) / last
        steps = centred * stretch
        steps += mean * stretch - below
        codes = _nearest(steps, last)
        own_mean = codes.mean(axis=0)
        spread = np.maximum(_dot(codes, codes) - len(codes) * own_mean**2, 0.5)
        covariance = _dot(codes, centred)
        own_slope = covariance / spread
        is_better = (explained := own_slope * covariance) > most_explained
        most_explained = np.maximum(explained, most_explained)
        slope = np.where(is_better, own_slope, slope)
        mean_code = np.where(is_better, own_mean, mean_code)
    return slope, mean_code


def _nearest(steps: Floats, last: int) -> Floats:
    """In place."""
    np.rint(steps, out=steps).clip(0, last, out=steps)
    return steps


def _squared_error(steps: Floats, last: int) -> Floats:
    errors = _nearest(steps.copy(), last)
    errors -= steps
    return _dot(errors, errors)


def _dot(left: Floats, right: Floats) -> Floats:
    sums: Floats = np.einsum("tb,tb->b", left, right)
    return sums


def _in_words(codes: Floats, words: Words) -> Any:
    """[term, block] to [word, block]."""
    filled = np.zeros((TERMS_IN_BLOCK, codes.shape[1]), np.int32)
    filled[: len(codes)] = codes
    by_word = filled.view(np.uint32).reshape(-1, words.terms_in_word, codes.shape[1])
    by_word <<= np.arange(0, 32, words.bits, dtype=np.uint32)[:, None]
    return np.bitwise_or.reduce(by_word, axis=1)
