"""A batch that a budget cuts into pieces gives what the whole batch gives."""

# ruff: noqa: E501  (a case reads best as one line)

import signal
from collections import Counter

import numpy as np
import pytest

import runtime
from benchmarks.workload import draw_batch
from compiler.elaborate import read_network
from compiler.package.tables import cost_table
from compiler.plan.separable import binding_reason
from runtime.artifact import read_meta
from runtime.errors import UserError
from tests.backend.support import pipeline
from tests.parity.harness import assert_model_matches, built, loaded, spec

# fmt: off
CASES = {
    "ignored_and_weighted": spec("x: f32[40, 3]", "dense(30); tanh; dense(4)", loss="cross_entropy(weight=[0.5, 2, 0.1, 1], ignore_index=1)", batch=7, optimizer="adam(lr=0.01)", clip_norm=0.1, ema=0.5),
    "formula_accumulated": spec("x: f32[..40, 3]; target kind: i32[dim(x, 0)]; target y: f32[2]", "h: dense(30); d: dropout(0.3); b: dense(3); m = mean(d, 0); a: dense(2); output a, b, d", loss="cross_entropy(b, kind, weight=[1, 5, 0.2]) / 3 + mse(a, y) + 0.1 * sum(h.weight ** 2)", batch=7, accumulate=2),
}
# fmt: on

DECODER = spec(
    "x: i32[..64]",
    "embedding(9, 16); repeat 5 { residual { dense(16); attend(2, causal=true, dropout=0.2) <- it, it, it; dropout(0.1); tanh } }; dense(700)",
    loss="cross_entropy",
    adapter="lora(2, dropout=0.1)",
    batch=6,
)


def budget_for(text, share):
    """That leaves this share of the arena, and room to add up the gradients."""
    program = pipeline(text, "native").program
    gradients = sum(program.stored[name].type.bytes + 64 for name in program.network.trained)
    return int(program.memory["total"] - (1 - share) * program.memory["arena"]) + gradients


@pytest.mark.parametrize("name", CASES)
def test_pieces_match_pytorch(name):
    text = CASES[name]
    with built(text, memory=budget_for(text, 0.4), executor="debug") as artifact:
        (piece,) = read_meta(artifact)["report"]["pieces"]
        assert not piece["recomputed"]
        with runtime.load(artifact) as model:
            assert_model_matches(model, read_network(text))
            calls = model._engine.executor.calls
    assert calls["backward"] > 3 * calls["apply"] > 0


@pytest.fixture(scope="module")
def decoders():
    with (
        built(DECODER) as whole,
        built(DECODER, memory=budget_for(DECODER, 0.06), executor="debug") as cut,
    ):
        yield whole, cut


def texts(*lengths):
    return draw_batch(
        read_network(DECODER), np.random.default_rng(0), len(lengths), {"x_length": [*lengths]}
    )


def test_masks_losses_and_scores_are_the_whole_batchs(decoders):
    x, y = texts(3, 64, 5, 7, 30, 2)
    y[4][:], y[1][:50] = -100, -100  # the first makes a piece with nothing to learn
    results = []
    for artifact in decoders:
        with runtime.load(artifact) as model:
            losses = [model.step(x, y) for _ in range(2)]
            (epoch,) = model.fit(x, y, epochs=1)
            scores = [epoch["loss"], *model.evaluate(x, y).values()]
            results.append([losses, scores, *model.gradients(x, y).values(), *model.predict(x)])
    for whole, cut in zip(*results, strict=True):
        np.testing.assert_allclose(cut, whole, atol=2e-5 * np.abs(whole).max())


def test_only_long_samples_are_recomputed_and_short_ones_share_a_piece(decoders):
    meta = read_meta(decoders[1])
    assert "pool_scores" in {kernel["kernel"] for kernel in meta["report"]["timeline"]}
    quickest, *_, longest = meta["report"]["pieces"]
    assert quickest["recomputed"] == 0 < longest["recomputed"]
    room = quickest["lengths"]["x_length"]
    assert 8 < room < longest["lengths"]["x_length"] == 64
    assert f"x_length {room} in all: nothing is recomputed" in cost_table(meta)
    with runtime.load(decoders[1]) as model:
        model.step(*texts(room - 5, 2, 3, 1, 64))
        calls = Counter(model._engine.executor.calls)
    assert calls == {"backward_short0": 2, "backward": 1, "apply": 1}


def test_an_interrupted_step_leaves_nothing_behind(decoders, monkeypatch):
    batch = texts(40, 50, 60)
    with runtime.load(decoders[1]) as model:
        before = model.gradients(*batch)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(model._engine, "_add", lambda *_: signal.raise_signal(signal.SIGINT))
            model.step(*batch)
        for name, gradient in model.gradients(*batch).items():
            np.testing.assert_array_equal(gradient, before[name])


def test_a_steps_loss_in_the_targets_units_covers_every_piece():
    text = spec("x: f32[3]", "dense(300); tanh; dense(1)", batch=16)
    x = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)
    y = 3e5 + 5e4 * x[:, :1]
    with built(text, memory=budget_for(text, 0.3)) as artifact, runtime.load(artifact) as model:
        assert read_meta(artifact)["program"]["pieces"]
        model.fit(x, y, steps=1, lr=0)
        assert model.description.scales
        for count in range(1, 17):
            wanted = np.mean((model.predict(x[:count]) - y[:count]) ** 2)
            assert model.step(x[:count], y[:count], lr=0) == pytest.approx(wanted, rel=1e-3)


def test_a_model_that_only_predicts_is_cut_too():
    text = "model m { input x: f32[..50, 2]; dense(200); relu; dense(2) }"
    x = [np.full((length, 2), length, np.float32) for length in range(1, 41)]
    with built(text) as whole, built(text, memory=budget_for(text, 0.1)) as cut:
        assert read_meta(cut)["program"]["pieces"]
        with loaded(whole) as one, loaded(cut) as other:
            np.testing.assert_allclose(
                *(np.concatenate(it.predict(x)) for it in (one, other)), 1e-5
            )


FEEDS = "x: i32[..5]; target k: i32[dim(x, 0)]; target y: f32[dim(x, 0), 3]; target z: f32[3]"
BODY = "param s: f32[] = 1; a: embedding(3, 3); b: mean(0)"


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        ("-mse(b, z) * exp(s) + s + b", None),
        ("cross_entropy(a, k) + mse(b, z)", None),
        ("cross_entropy(a[:-1], x[1:])", None),
        ("cross_entropy(a[:-1], x[1:], ignore_index=0)", "cannot all be weighed"),
        ("cross_entropy(a, k, 0.1, weight=[0, 1, 1])", "cannot all be weighed"),
        ("mse(b, z) + mse(a, y)", "cannot all be weighed"),
        ("mse(a, y) + sum(b)", "cannot all be weighed"),
        ("sqrt(mse(b, z))", "not a weighted sum"),
        ("1 / mse(b, z)", "not a weighted sum"),
        ("mse(b, z) * l1(b, z)", "not a weighted sum"),
        ("mse(b, z) * z", "not a weighted sum"),
        ("mse(b, z) * dim(x, 0)", "not a weighted sum"),
        ("contrastive(b, z)", "compares its samples"),
    ],
)
def test_a_loss_that_looks_across_samples_keeps_the_batch_whole(loss, reason):
    found = binding_reason(read_network(spec(FEEDS, BODY, loss=loss)))
    assert reason in found if reason else found is None


@pytest.mark.parametrize(
    ("body", "target", "reason"),
    [("dense(3); n: batch_norm", "native", "the batch norm `n`"), ("dense(3)", "c", "this target")],
)
def test_a_refusal_says_why_the_batch_stays_whole(body, target, reason):
    with pytest.raises(UserError, match=f"cannot be cut into pieces, since {reason}"):
        _ = pipeline(spec("x: f32[3]", body), target, memory=10).program
