"""A loss that follows `sigmoid` or `softmax` reads the scores before it."""

import numpy as np
import pytest

import runtime
from benchmarks.workload import draw_batch
from compiler.cli import main
from compiler.elaborate import read_network
from compiler.package.metadata import describe
from runtime.artifact import read_meta
from tests.parity.harness import assert_matches_pytorch, built, spec

# fmt: off
SQUASHED = {
    "moved": spec("x: f32[2, 4, 6]", "conv2d(3, 1); checkpoint { sigmoid; max_pool2d(2) }; upsample(2); dropout(0); flatten", loss="bce"),  # noqa: E501
    "two_heads": spec("x: f32[..5, 4]", "dense(2); a: sigmoid; dense(3) <- x; b: sigmoid; concat(axis=1) <- a, b; last", loss="bce"),  # noqa: E501
    "transposed": spec("x: f32[6, 4]", "dense(3); softmax; reshape([2, 3, 3]); transpose([2, 0, 1])", loss="cross_entropy(axis=0, label_smoothing=0.1)"),  # noqa: E501
    "nll": spec("x: f32[..6, 4]", "dense(5); softmax", loss="nll(ignore_index=2)"),
}
# fmt: on


@pytest.mark.parametrize("case", SQUASHED)
def test_matches_pytorch(case):
    assert read_network(SQUASHED[case]).notes
    assert_matches_pytorch(SQUASHED[case])


@pytest.mark.parametrize(("last", "loss"), [("sigmoid", "bce"), ("softmax", "cross_entropy")])
def test_saturated_probabilities_train_as_their_scores_do(last, loss, capsys):
    plain = spec("x: f32[4]", "dense(3)", loss=loss)
    squashed = f"block last_layer {{ {last} }}\n" + spec(
        "x: f32[4]", "dense(3); last_layer", loss=loss
    )
    x, y = draw_batch(read_network(plain), np.random.default_rng(0), 5, {})
    x["x"] *= 1000
    with built(plain) as first, built(squashed) as second:
        note = f"`{loss}` reads the scores before the last `{last}`"
        assert capsys.readouterr().err.count(note) == 1
        assert main(["check", str(second)]) == 0
        assert note in capsys.readouterr().out
        assert "activation" not in read_meta(first)["outputs"][0]
        assert read_meta(second)["outputs"][0]["activation"] == last

        expected, actual = runtime.load(first), runtime.load(second)
        output = actual.predict(x)
        assert (output.min(), output.max()) == (0, 1)
        assert actual.step(x, y) == expected.step(x, y) > 10
        np.testing.assert_equal(actual.get_params(), expected.get_params())


@pytest.mark.parametrize(
    ("body", "loss"),
    [
        ("sigmoid", "mse"),
        ("sigmoid; dense(3)", "bce"),
        ("residual { sigmoid }", "bce"),
        ("gate: sigmoid; mul <- scores, gate", "cross_entropy"),
        ("sigmoid; normalize(0.5, 0.05)", "bce"),
        ("log_softmax", "cross_entropy"),
        ("log_softmax; mean(0)", "nll"),
        ("log_softmax; last", "nll"),
    ],
)
def test_other_outputs_are_read_as_they_are(body, loss):
    meta = describe(read_network(spec("x: f32[5, 4]", f"scores: dense(3); {body}", loss=loss)))
    assert (meta["outputs"][0].get("activation"), meta["notes"]) == (None, [])


def test_logits_that_cannot_be_negative_get_a_warning():
    (warning,) = read_network(spec("x: f32[4]", "dense(1); relu", loss="bce")).notes
    assert "no probability can fall below 0.5" in warning
