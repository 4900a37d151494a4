"""Tokens are drawn as Transformers' processors would have it."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from runtime.errors import NonFiniteError, UserError
from runtime.sampling import Sampling

DRAWS = 3000


def sampling(temperature=1.0, top_k=None, top_p=None, length=1, seed=0):
    return Sampling.checked(length, temperature, top_k, top_p, seed)


@pytest.mark.parametrize("size", [7, 700])
@pytest.mark.parametrize(("top_k", "top_p"), [(None, None), (4, None), (None, 0.7), (5, 0.8)])
def test_the_distribution(size, top_k, top_p):
    scores = np.random.default_rng(1).normal(-6, 1, size).astype(np.float32)
    scores[np.linspace(0, size - 1, 6, dtype=int)] = [7, 5, 8, 6.5, 4, 7.5]
    scores[1] = -np.inf
    warped = TemperatureLogitsWarper(2.0)(None, torch.tensor(scores)[None])
    warped = TopPLogitsWarper(top_p or 1.0)(None, TopKLogitsWarper(top_k or size)(None, warped))
    expected, own = warped.softmax(1)[0].numpy(), sampling(2.0, top_k, top_p)
    counts = np.bincount([own.draw(scores) for _ in range(DRAWS)], minlength=size)
    assert not counts[expected == 0].any()
    assert_allclose(counts / DRAWS, expected, atol=0.03)
    assert counts[expected < 0.01].sum() / DRAWS == pytest.approx(
        expected[expected < 0.01].sum(), abs=0.015
    )


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 1e-300}, {"top_k": 1}, {"top_p": 1e-9}]
)
def test_each_limit_leaves_the_likeliest(options):
    scores = np.random.default_rng(0).normal(0, 0.1, 70_000).astype(np.float32)
    assert sampling(**options).draw(scores) == scores.argmax()


def test_top_k_takes_the_first_of_equals():
    scores, own = np.array([1, 3, 1, 1, 0], np.float32), sampling(1e300, 3)
    assert {own.draw(scores) for _ in range(100)} == {0, 1, 2}


def test_a_seed_gives_the_tokens_of_the_first_release():
    scores = np.random.default_rng(0).normal(0, 2, (50, 65)).astype(np.float32)
    for top_k in (None, 9):
        own, random = sampling(0.8, top_k, seed=3), np.random.default_rng(3)
        for row in scores:
            order = np.argsort(-row, kind="stable")[:top_k]
            noisy = row[order] + 0.8 * random.gumbel(size=len(order))
            assert own.draw(row) == order[noisy.argmax()]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_nan_is_an_error(temperature):
    with pytest.raises(NonFiniteError, match="a score of nan"):
        sampling(temperature).draw(np.array([1, np.nan, 2], np.float32))


@pytest.mark.parametrize(
    "options",
    [{"top_p": 0}, {"top_p": 90}, {"top_k": 0}, {"temperature": -1}, {"length": 0}, {"seed": "a"}],
)
def test_an_option_out_of_range_is_named(options):
    with pytest.raises(UserError, match=f"^{next(iter(options))} must be"):
        sampling(**options)
