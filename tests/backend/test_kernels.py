"""Paths through the kernel generators that only larger tensors, or smaller caches, reach."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import runtime
from benchmarks.workload import draw_batch
from compiler import targets
from compiler.elaborate import read_network
from compiler.kernels.cpu.winograd import Winograd
from compiler.lower.slicing import sliced_nodes
from runtime.artifact import read_meta
from runtime.executors.host import cpu_features
from tests.backend.machines import running_on
from tests.parity.harness import assert_matches_pytorch, built, spec

# fmt: off
PRODUCTS = {
    "winograd": spec("x: f32[16, 13, 10]", "conv2d(40, 3, padding=1); batch_norm; relu; conv2d(18, [5, 2], stride=[1, 2], padding=2); conv2d(32, [2, 3], groups=2); conv_transpose2d(17, [4, 1])", batch=3),  # noqa: E501
    "winograd_on_varying_length": spec("x: f32[20, ..70]", "conv1d(48, 3, padding=3); tanh; conv1d(20, 3)", batch=3),  # noqa: E501
    "few_outputs": spec("x: f32[3, 14, 12]", "conv2d(5, 1); conv2d(35, 3, padding=1); conv2d(1, 3); conv2d(32, 2); conv_transpose2d(3, 4, stride=2)", batch=7),  # noqa: E501
    "depthwise": spec("x: f32[5, 12, 9]", "conv2d(83, 1); batch_norm; relu6; conv2d(83, 3, stride=2, padding=1, groups=83); conv2d(256, 1); conv2d(256, 2, groups=256)"),  # noqa: E501
    "lone_taps": spec("x: f32[20, 15, 14]", "tanh; conv2d(40, 1, stride=2); tanh; conv2d(40, 1, stride=[1, 2], groups=40); tanh; conv2d(16, [3, 1], stride=[1, 2], groups=8)"),  # noqa: E501
    "wide_dense": spec("x: f32[300]", "dense(256); relu; dense(200); relu; dense(65)", batch=150, clip_norm=0.1),  # noqa: E501
    "deep_sums": spec("x: f32[..30, 5]", "dense(70); tanh; dense(9001); tanh; dense(3)", batch=2),
    "ragged_both_ways": spec("x: f32[..9, 2]", 'dense(2); y = einsum("tc,sc->cts", it, x); conv2d(3, 3, stride=[3, 2], padding=2); tanh; conv2d(2, 2, stride=2)'),  # noqa: E501
    "long_attention": spec("x: f32[..100, 24]", "attention(2, causal=true); attention(1)", batch=2),
}
# fmt: on


@pytest.mark.parametrize("case", PRODUCTS)
def test_products(case):
    assert_matches_pytorch(PRODUCTS[case], executor="debug")


@pytest.mark.parametrize("case", PRODUCTS)
def test_products_cut_into_many_blocks(case, monkeypatch):
    small = replace(targets.resolve("native"), name="small", l1=2048, l2=96 * 1024)
    monkeypatch.setitem(targets.TARGETS, "small", small)
    assert_matches_pytorch(PRODUCTS[case], target="small", executor="debug", threads=5)


@pytest.mark.parametrize("is_emulated", [False, True])
def test_bfloat16_products_round_their_operands_and_nothing_else(is_emulated):
    """Small whole numbers are exact in bfloat16, so here the results must be exact too."""
    if not (is_emulated or "avx512_bf16" in cpu_features()):
        pytest.skip("this CPU has no bfloat16")
    body = "conv2d(35, 3, 2, 1, bias=false); transpose([1, 2, 0]); dense(18, bias=false)"
    rng = np.random.default_rng(0)

    def sparse(*shape):
        return rng.choice([-1.0, 0.0, 1.0], shape, p=[0.1, 0.8, 0.1]).astype(np.float32)

    x, weights = sparse(3, 17, 7, 6), {"0.weight": sparse(35, 17, 3, 3), "2.weight": sparse(18, 35)}
    tensors = {name: torch.tensor(value, requires_grad=True) for name, value in weights.items()}
    hidden = torch.conv2d(torch.tensor(x), tensors["0.weight"], stride=2, padding=1)
    output = hidden.permute(0, 2, 3, 1) @ tensors["2.weight"].T
    slopes = sparse(*output.shape)
    output.backward(torch.tensor(slopes))
    # The loss's gradient is then `slopes` over the number of outputs, rounded once.
    target = output.detach().numpy() - slopes
    unit = torch.tensor(1 / slopes.size).bfloat16().item()
    text = spec("x: f32[17, 7, 6]", body, loss="l1", precision="bf16")
    with running_on("bfloat16" if is_emulated else "unchanged", text) as model:
        model.set_params(weights)
        np.testing.assert_array_equal(model.predict(x), output.detach())
        np.testing.assert_array_equal(model.predict(x * (1 + 2**-10)), output.detach())
        gradients = model.gradients(x, target)
    np.testing.assert_allclose(gradients["2.weight"], tensors["2.weight"].grad * unit, rtol=1e-6)
    largest = tensors["0.weight"].grad.abs().max().item() * unit
    np.testing.assert_allclose(
        gradients["0.weight"], tensors["0.weight"].grad * unit, atol=largest * 2**-7
    )


def test_bfloat16_on_a_cpu_without_it_says_so_and_builds_float32(capsys):
    with built(spec("x: f32[32]", "dense(32)", precision="bf16"), target="x86-64-v2") as artifact:
        assert "avx512_bf16" not in read_meta(artifact)["target"]["features"]
    assert "has no bfloat16 instructions, so this build is float32" in capsys.readouterr().err


@pytest.mark.parametrize(("outputs", "taps"), [(2, 3), (3, 2), (4, 3), (3, 4), (2, 5), (5, 2)])
def test_winograds_matrices_make_a_correlation(outputs, taps):
    winograd, rng = Winograd(outputs, taps), np.random.default_rng(0)
    x, w = rng.normal(size=winograd.products), rng.normal(size=taps)
    products = (np.array(winograd.weight_matrix) @ w) * (np.array(winograd.source_matrix) @ x)
    np.testing.assert_allclose(products @ np.array(winograd.output_matrix), np.correlate(x, w))


def test_vector_functions_are_accurate_over_their_whole_range():
    names = "tanh", "sigmoid", "silu", "gelu"
    layers = "; ".join(f"{name}_x: {name} <- x" for name in names)
    joined = ", ".join(f"{name}_x" for name in names)
    magnitudes = np.geomspace(1e-20, 80, 2000)
    x = np.concatenate([-magnitudes, magnitudes, np.linspace(-9, 9, 2000)]).astype(np.float32)
    with built(f"model m {{ input x: f32[6000]; {layers}; concat <- {joined} }}") as artifact:
        actual = runtime.load(artifact).predict(x[None]).reshape(len(names), -1)
    for name, values in zip(names, actual, strict=True):
        expected = getattr(torch.nn.functional, name)(torch.tensor(x).double())
        tail = 1e-8 if name == "gelu" else 1e-37  # PyTorch's own gelu loses its tail to rounding
        np.testing.assert_allclose(values, expected, rtol=1e-6, atol=tail, err_msg=name)


def test_a_frozen_front_runs_in_slices():
    front = "conv2d(40, 1); batch_norm; relu; a: max_pool2d(4)"
    body = f"{front}; checkpoint {{ relu; head: conv2d(40, 1) }}; add <- a, head"
    text = spec("x: f32[2, 48, 48]", body, batch=7, update='["head.*"]')
    assert sliced_nodes(read_network(text)) == 4
    assert_matches_pytorch(text, executor="debug")


def test_pixels_are_divided_exactly():
    pixels = np.arange(256 * 3, dtype=np.uint8).reshape(3, 256)[:, ::-1][:, :251]
    with built("model m { input x: f32[251]; relu }") as artifact:
        actual = runtime.load(artifact).predict(pixels)
    np.testing.assert_array_equal(actual, pixels / np.float32(255))


DEEP = spec("x: f32[..9, 3]", "dense(400); a: tanh; dense(70); gelu; lstm(90); dense(18)", batch=3)


def test_what_only_products_read_is_stored_in_bfloat16_and_no_bit_changes(monkeypatch):
    batch, results = draw_batch(read_network(DEEP), np.random.default_rng(0), 3, {}), []
    for is_stored_rounded in (True, False):
        if not is_stored_rounded:
            monkeypatch.setattr("compiler.pipeline.round_operands", lambda kernels, _: kernels)
        with running_on("bfloat16", DEEP) as model:
            results.append(model.gradients(*batch))
            launches = model.meta["program"]["entries"]["step"]["launches"]
            rounding = {one["kernel"] for one in launches if one["kernel"].endswith("round")}
            assert (rounding >= {"round", "convolve_round"}) == is_stored_rounded
    np.testing.assert_equal(*results)
