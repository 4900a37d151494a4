"""Dropout masks, read back from gradients: their rate, their independence and what decides them."""

import numpy as np
import pytest

import runtime
from tests.parity.harness import built, loaded, spec

SAMPLES, ROWS, CHANNELS, STEPS, KEEP = 8, 33, 70, 3, 0.7
LAYERS = "first", "second"
SAMPLE_BITS = 2 ** np.arange(SAMPLES)


def two_dropouts(seed):
    branch = "{0}: position_embedding <- x; {0}_dropped: dropout(0.3); "
    body = "".join(map(branch.format, LAYERS)) + "concat <- first_dropped, second_dropped"
    return spec(
        f"x: f32[{ROWS}, {CHANNELS}]", body, batch=SAMPLES, optimizer="sgd(lr=0)", seed=seed
    )


def read_masks(artifact, threads=None, samples=SAMPLES):
    with loaded(artifact, threads) as model:
        return masks_of(model, samples)


def masks_of(model, samples):
    """[step, layer, sample, row, channel]. Sample n is all 2**n, so it sets one gradient bit."""
    model.set_params({name: np.zeros_like(array) for name, array in model.get_params().items()})
    x = np.ones((samples, ROWS, CHANNELS), np.float32) * SAMPLE_BITS[:samples, None, None]
    y = np.zeros((samples, 2 * ROWS, CHANNELS), np.float32)
    masks = []
    for _ in range(STEPS):
        gradients = model.gradients(x, y)
        sums = np.stack([gradients[f"{name}.weight"] for name in LAYERS]) * y.size * KEEP**2 / 2
        np.testing.assert_allclose(sums, sums.round(), atol=1e-3)
        mask = sums.round().astype(int)[:, None] & SAMPLE_BITS[:samples, None, None] != 0
        # The forward pass of the step must drop what that backward pass dropped.
        assert model.step(x, y) == pytest.approx(np.mean((mask * x / KEEP) ** 2), rel=1e-5)
        masks.append(mask)
    return np.stack(masks)


@pytest.fixture(scope="module")
def artifact():
    with built(two_dropouts(seed=1)) as path:
        yield path


@pytest.fixture(scope="module")
def masks(artifact):
    return read_masks(artifact, threads=1)


def assert_rate(events, probability):
    """Within five standard deviations, for independent events."""
    deviation = np.sqrt(probability * (1 - probability) / events.size)
    assert events.mean() == pytest.approx(probability, abs=5 * deviation)


@pytest.mark.parametrize("axis", range(5), ids=["step", "layer", "sample", "row", "channel"])
def test_masks_keep_the_right_share_independently_along(masks, axis):
    slices = np.moveaxis(masks, axis, 0)
    for index, mask in enumerate(slices):
        assert_rate(mask, KEEP)
        for other in slices[:index]:
            assert_rate(mask & other, KEEP**2)


@pytest.mark.parametrize("threads", [2, 5])
def test_masks_do_not_depend_on_the_thread_count(artifact, masks, threads):
    np.testing.assert_array_equal(read_masks(artifact, threads), masks)


def test_masks_do_not_depend_on_the_batch_size(artifact, masks):
    np.testing.assert_array_equal(read_masks(artifact, samples=3), masks[:, :, :3])


def test_another_seed_gives_independent_masks(masks):
    with built(two_dropouts(seed=2)) as reseeded:
        others = read_masks(reseeded)
    for mask in masks:  # at any step, since seed + 1 must not be step + 1
        for other in others:
            assert_rate(mask & other, KEEP**2)


def test_evaluation_drops_nothing(artifact):
    model = runtime.load(artifact)
    x = np.random.default_rng(0).standard_normal((3, ROWS, CHANNELS), np.float32)
    parameters = model.get_params()
    whole = np.concatenate([x + parameters[f"{name}.weight"] for name in LAYERS], axis=1)
    np.testing.assert_array_equal(model.predict(x), whole)
    assert model.evaluate(x, whole)["loss"] == 0


def test_rates_of_none_and_all():
    body = "p: position_embedding; a: dropout(0); b: dropout(1) <- p; concat <- a, b"
    with built(spec("x: f32[3, 5]", body)) as path:
        model = runtime.load(path)
        weight = model.get_params()["p.weight"]
        x, y = np.zeros((2, 3, 5), np.float32), np.zeros((2, 6, 5), np.float32)
        np.testing.assert_allclose(model.gradients(x, y)["p.weight"], weight / 15, rtol=1e-6)


@pytest.mark.parametrize("p", [0.125, 0.25, 0.75])
def test_a_rate_that_tests_few_bits_of_the_hash(p):
    """LLVM folds such a comparison away if it believes that the hash cannot overflow."""
    x = np.ones((1, ROWS, CHANNELS), np.float32)
    text = spec(f"x: f32[{ROWS}, {CHANNELS}]", f"first: position_embedding; dropout({p})")
    with built(text) as artifact, loaded(artifact) as model:
        assert_rate(model.gradients(x, 0 * x)["first.weight"] == 0, p)
