"""The quantiser, and the way from a tensor to its words and back."""

import numpy as np
import pytest
import torch

from runtime.artifact import bfloat16, streams
from runtime.artifact.encoding import Encoding
from runtime.artifact.quantiser import LARGEST_WEIGHT, dequantise, quantise
from runtime.artifact.streams import Stream, Streamed
from runtime.executors.words import Words

RANDOM = np.random.default_rng(0)
NORMAL = RANDOM.standard_normal((200, 64), np.float32)
WEIGHTS = {
    "normal": NORMAL,
    "heavy tails": RANDOM.standard_cauchy((200, 64)),
    "far from zero": 3 + NORMAL / 1000,
    "negative": -np.abs(NORMAL),
    "one number": np.repeat(NORMAL[:, :1], 64, axis=1),
    "tiny": NORMAL * 1e-30,
    "denormal": NORMAL * 1e-41,
    "huge": np.sign(NORMAL) * LARGEST_WEIGHT,
}


def rounded(weights, storage):
    return dequantise(quantise(weights, Words(storage)), Words(storage))[:, : weights.shape[1]]


def whole(stream):
    return Streamed({"": stream})[""]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("storage", ["int8", "int4"])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_no_block_is_worse_than_half_a_step_for_each_weight(kind, storage):
    weights = WEIGHTS[kind].astype(np.float32)
    blocks = weights.reshape(-1, 32).astype(np.float64)
    errors = rounded(weights, storage).reshape(-1, 32) - blocks
    # The offset and the scale have 8 bits of precision.
    span = np.ptp(blocks, axis=1) + np.abs(blocks.min(axis=1)) / 128
    step = np.maximum(span / (2 ** Words(storage).bits - 1) * (1 + 1 / 128), 2.0**-120)
    assert (np.sqrt(np.mean(errors**2, axis=1)) <= step / 2).all()


def test_int4_beats_the_grid_from_the_least_weight_to_the_greatest():
    blocks = NORMAL.reshape(-1, 32)
    least, step = blocks.min(axis=1, keepdims=True), np.ptp(blocks, axis=1, keepdims=True) / 15
    plain = np.rint((blocks - least) / step) * step + least
    assert np.std(rounded(blocks, "int4") - blocks) < 0.93 * np.std(plain - blocks)


@pytest.mark.parametrize("storage", ["int8", "int4"])
def test_zeros_and_weights_on_a_grid_are_exact(storage):
    last = 2 ** Words(storage).bits - 1
    codes = np.hstack([[[0, last]] * 50, RANDOM.integers(last, size=(50, 19))])
    weights = np.vstack([codes * 0.375 - 2.5, np.zeros(21)]).astype(np.float32)
    assert np.array_equal(rounded(weights, storage), weights)


def test_the_words_are_as_the_artifacts_page_says():
    weights = np.float32([np.arange(32) % 16 * 0.5 - 2])
    assert quantise(weights, Words("int4")).tolist() == [
        [0xC0003F00, *[0x76543210, 0xFEDCBA98] * 2]
    ]


def test_bfloat16_rounds_as_pytorch_does():
    ties = (np.arange(0x3F80, 0x3F90, dtype=np.uint32) << 16 | 0x8000).view(np.float32)
    values = np.concatenate([NORMAL.ravel(), ties, -ties, np.float32([0, 1e-40, bfloat16.LARGEST])])
    expected = torch.tensor(values).bfloat16().float().numpy()
    assert np.array_equal(bfloat16.widen(bfloat16.narrow(values)), expected)
    assert bfloat16.is_exact(expected) and not bfloat16.is_exact(values)


@pytest.mark.parametrize("storage", ["bf16", "int8", "int4"])
@pytest.mark.parametrize("shape", [(1, 1), (67, 5), (5, 67), (64, 96), (7, 5, 3, 2), (9, 1, 3)])
def test_the_size_of_a_streams_blocks_changes_no_word(shape, storage, monkeypatch):
    weights, words = RANDOM.standard_normal(shape, np.float32), Words(storage)
    encoding = Encoding(words, shape)
    stored = whole(encoding.encode(Stream.of(weights)))
    values = whole(encoding.decode(Stream.of(stored)))
    assert np.abs(values - weights).max() < 8 / 2 ** min(words.bits, 8)
    for elements in (1, 70, 2**19):
        monkeypatch.setattr(streams, "_BLOCK_ELEMENTS", elements)
        assert np.array_equal(whole(encoding.encode(Stream.of(weights))), stored)
        assert np.array_equal(whole(encoding.decode(Stream.of(stored))), values)
        if len(shape) == 2:
            transposed = Encoding(words, shape[::-1], is_transposed=True)
            assert np.array_equal(whole(transposed.encode(Stream.of(weights.T))), stored.T)
            assert np.array_equal(whole(transposed.decode(Stream.of(stored.T))), values.T)
