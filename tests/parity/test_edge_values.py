"""Inputs at which float32 training commonly goes wrong."""

import numpy as np
import pytest

import runtime
from benchmarks.workload import Batch
from compiler.kernels.cpu.epilogue import SMALL_MOMENTS
from tests.parity.harness import assert_matches_pytorch, built, spec


def with_inputs(change):
    return lambda batch: Batch({n: change(x) for n, x in batch.inputs.items()}, batch.target)


def exposed(shape, body, **settings):
    """Adds zeros to the input, so that `body` sees it exactly and its gradient is checked."""
    still = {"optimizer": "sgd(lr=0)"}
    text = spec(f"x: f32{shape}", f"zero: position_embedding; {body}", **still | settings)
    return {"spec_text": text, "parameters": {"zero.weight": np.zeros(shape, np.float32)}}


def batch_for(sums, sample_elements):
    """Only a large tensor's blocks are summed in float32."""
    return 16 if sums == "float64" else 2 * SMALL_MOMENTS // sample_elements


@pytest.mark.parametrize("sums", ["float64", "float32"])
def test_variance_at_mean_1000(sums):
    norms = (
        "a: batch_norm(momentum=1); b: layer_norm <- x; c: group_norm(1) <- x; concat <- a, b, c"
    )
    text = spec("x: f32[3, 9, 40]", norms, batch=batch_for(sums, 3 * 9 * 40))
    assert_matches_pytorch(text, edit=with_inputs(lambda x: x + 1000))


@pytest.mark.parametrize("eps", [1e-5, 1e-12])
@pytest.mark.parametrize(
    ("norm", "axes"),
    [
        ("layer_norm(eps={})", 2),
        ("group_norm(1, eps={})", (1, 2)),
        ("group_norm(3, eps={})", 2),
    ],
)
def test_equal_values_normalise_to_zero(norm, axes, eps):
    """As in silence or a blank picture. Only eps then scales the gradient."""
    shape, rng = (5, 3, 770), np.random.default_rng(0)
    x = np.broadcast_to(rng.uniform(-20, 20, (5, 1, 1)), shape).astype(np.float32)
    target = rng.standard_normal(shape, np.float32)
    case = exposed(list(shape[1:]), norm.format(eps))
    with built(case["spec_text"]) as artifact, runtime.load(artifact) as model:
        model.set_params(case["parameters"])
        assert not model.predict(x).any()
        gradient = model.gradients(x, target)["zero.weight"]
    adjoint = -2 * target.astype(np.float64) / target.size
    expected = (adjoint - adjoint.mean(axes, keepdims=True)).sum(0) / eps**0.5
    np.testing.assert_allclose(gradient, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("sums", ["float64", "float32"])
def test_variance_at_mean_1000_after_a_convolution(sums):
    body = "c: conv2d(16, 3); batch_norm(momentum=1)"
    text = spec("x: f32[3, 12, 12]", body, batch=batch_for(sums, 16 * 10 * 10))
    assert_matches_pytorch(text, parameters={"c.bias": np.full(16, 1000, np.float32)})


@pytest.mark.parametrize(
    ("body", "loss"),
    [
        ("", "cross_entropy(label_smoothing=0.1)"),
        ("", "bce"),
        ("a: softmax; b: log_softmax <- zero; concat <- a, b", "l1"),
        (
            "a: tanh; b: sigmoid <- zero; c: gelu <- zero; d: silu <- zero; concat <- a, b, c, d",
            "l1",
        ),
    ],
    ids=["cross_entropy", "bce", "softmax", "activations"],
)
def test_logits_of_ten_thousand(body, loss):
    huge = with_inputs(lambda x: np.round(x).clip(-1, 1) * 1e4)
    assert_matches_pytorch(**exposed([3, 19], body, loss=loss), edit=huge)


def test_activations_exactly_at_their_kinks():
    body = (
        "a: relu; b: relu6 <- zero; c: leaky_relu <- zero; d: hardswish <- zero; "
        "concat <- a, b, c, d"
    )
    assert_matches_pytorch(**exposed([4, 19], body), edit=with_inputs(lambda x: np.round(x) * 3))


def test_ties_in_max_pooling_go_to_the_first():
    body = (
        "max_pool1d(3, stride=2, padding=1); a: flatten; image: reshape([3, 7, 5]) <- zero; "
        "max_pool2d(2); b: flatten; relu <- image; max_pool2d(3, stride=1, padding=1); "
        "c: flatten; concat <- a, b, c"
    )
    assert_matches_pytorch(**exposed([3, 35], body), edit=with_inputs(np.round))


def test_l1_exactly_at_its_target():
    def whole_numbers(batch):
        return Batch({"x": np.round(batch.inputs["x"])}, np.round(batch.target))

    assert_matches_pytorch(**exposed([3, 7], "", loss="l1"), edit=whole_numbers)


def test_targets_of_minus_100_are_ignored():
    def ignore_some(batch):
        batch.target[:, 1::2] = -100
        return batch

    text = spec("x: f32[..6, 3]", "dense(7)", loss="cross_entropy")
    assert_matches_pytorch(text, edit=ignore_some)
