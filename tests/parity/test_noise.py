"""What `randn_like` draws. The case `noise_and_dropout` shows that both passes see one draw."""

from itertools import combinations

import numpy as np
import pytest
import torch

from tests.parity.harness import built, loaded, spec

SAMPLES, WIDTH, STEPS = 8, 2001, 3
BODY = "param p: f32[] = 1; a = randn_like(x); b = randn_like(x); c = randn_like(p); output a, b, c"
X = np.ones((SAMPLES, WIDTH), np.float32)


@pytest.fixture(scope="module")
def artifact():
    with built(spec(f"x: f32[{WIDTH}]", BODY, batch=SAMPLES, loss="p * (a + b + c)")) as path:
        yield path


def draws_of(artifact, threads, names="ab"):
    """[step, layer, sample, ...]"""
    steps = []
    with loaded(artifact, threads) as model:
        for _ in range(STEPS):
            model.step(X)
            steps.append([model._engine.executor.output(name).copy() for name in names])
    return np.array(steps)


@pytest.fixture(scope="module")
def draws(artifact):
    return draws_of(artifact, threads=1)


def test_it_is_standard_normal(draws):
    ordered = torch.tensor(draws).double().flatten().sort().values
    count = len(ordered)
    # The Kolmogorov-Smirnov statistic, against its bound at p = 1e-4. It barely sees the tails.
    assert (
        torch.special.ndtr(ordered) - torch.arange(count) / count
    ).abs().max() < 2.23 / count**0.5
    assert (ordered**4).mean() == pytest.approx(3, abs=5 * (96 / count) ** 0.5)


@pytest.mark.parametrize("axis", range(3), ids=["step", "layer", "sample"])
def test_draws_are_uncorrelated_along(draws, axis):
    for one, other in combinations(np.moveaxis(draws, axis, 0), 2):
        assert abs(np.mean(one * other)) < 5 / one.size**0.5


def test_neighbours_are_uncorrelated(draws):
    assert abs(np.mean(draws[..., 1:] * draws[..., :-1])) < 5 / draws.size**0.5


def test_draws_do_not_depend_on_the_thread_count(artifact, draws):
    np.testing.assert_array_equal(draws_of(artifact, threads=3), draws)


def test_each_sample_has_its_own_noise_for_a_parameter(artifact):
    assert len(np.unique(draws_of(artifact, 1, names="c"))) == STEPS * SAMPLES


def test_evaluation_has_no_noise(artifact):
    with loaded(artifact) as model:
        assert not any(output.any() for output in model.predict(X * np.inf).values())
        assert model.evaluate(X)["loss"] == 0
