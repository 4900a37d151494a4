"""`attend` and `rotary` against PyTorch, on each kind of machine and as ONNX."""

# ruff: noqa: E501  (a case reads best as one line)

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.nn.functional import linear

import runtime
from benchmarks.twins.torch_layers import attend, by_head, rotary
from benchmarks.twins.torch_model import TorchTwin
from benchmarks.workload import draw_batch
from compiler.diagnostics import SpecError
from compiler.elaborate import read_network
from compiler.export import to_onnx
from compiler.package.initial import initial_parameters
from tests.backend.machines import (
    assert_c_steps_as_native_does,
    assert_pairing_matches_pytorch,
    pairings,
    running_on,
)
from tests.gpu.cases import thorough
from tests.parity.harness import assert_model_matches, built, loaded, spec


def crossed(queries, keys, arguments, **settings):
    """Of dense layers' results, through whose parameters all three gradients show."""
    (length, width), (key_length, key_width) = queries.split(","), keys.split(",")
    body = f"q: dense({width}) <- x; k: dense({key_width}) <- y; v: dense({key_width}) <- y"
    inputs = f"x: f32[{length}, 3]; y: f32[{key_length}, 4]"
    return spec(inputs, f"{body}; attend({arguments}) <- q, k, v", **{"batch": 3} | settings)


# fmt: off
CASES = {
    "grouped": crossed("..41, 42", "..75, 14", "6, kv_heads=2, scale=0.9"),
    "rows_a_kibibyte_apart": crossed("..80, 256", "..45, 256", "8", batch=2),
    "more_keys": crossed("38, 20", "..70, 5", "4, kv_heads=1, causal=true"),
    "more_queries": crossed("..70, 16", "36, 8", "2, kv_heads=1, causal=true"),
    "window": crossed("..101, 36", "..101, 18", "4, kv_heads=2, causal=true, window=19"),
    "window_past_the_keys": crossed("96, 140", "64, 70", "2, kv_heads=1, causal=true, window=33", batch=2),
    "window_of_one": crossed("40, 8", "80, 8", "1, causal=true, window=1"),
    "one_query": crossed("1, 32", "..50, 16", "2, kv_heads=1"),
    "one_key": crossed("..9, 3", "1, 3", "3"),
    "only_queries_train": crossed("35, 8", "..9, 8", "2", update='["q.*"]'),
    "only_values_train": crossed("35, 8", "..9, 8", "2", update='["v.*"]'),
    "with_itself": spec("x: f32[..37, 3]", "a: dense(20); r: rotary(2); attend(2, causal=true) <- r, r, a; b: tanh; attend(1) <- b, b, b", batch=3),
    "rotary": spec("x: f32[..300, 3]", "dense(140); tanh; rotary(2, 500, 8, [20, 200]); sigmoid; rotary(70, factor=3)", batch=2),
}
# fmt: on
QUICK = [
    "grouped on native",
    "more_keys on neon",
    "rows_a_kibibyte_apart on native",
    "window on avx2",
    "window on bfloat16",
    "window on ordinary_cores",
    "only_values_train on scalar",
    "only_queries_train on neon",
    "with_itself on native",
]


@pytest.mark.parametrize("pairing", pairings(CASES, QUICK, "bfloat16"))
def test_a_case_matches_pytorch(pairing):
    assert_pairing_matches_pytorch(CASES, pairing)


@pytest.mark.parametrize("case", ["window", *thorough(["more_keys", "more_queries", "grouped"])])
def test_many_threads_cut_heads_into_parts(case):
    with built(CASES[case]) as artifact:
        for threads in (16, 64):
            with loaded(artifact, threads) as model:
                assert_model_matches(model, read_network(CASES[case]))


def test_as_c(tmp_path):
    body = "q: dense(12); v: dense(6); k: rotary(1); attend(2, 1, true, 5, dropout=0.3) <- q, k, v"
    assert_c_steps_as_native_does(spec("x: f32[29, 3]", body), tmp_path)


@pytest.mark.parametrize("case", CASES)
def test_as_onnx(case):
    network = read_network(CASES[case])
    parameters, twin = initial_parameters(network), TorchTwin(network)
    twin.load(parameters)
    model = to_onnx(network, parameters)
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for lengths in ({}, network.least_lengths):
        inputs = draw_batch(network, np.random.default_rng(0), 2, lengths).inputs
        expected = twin(*map(torch.tensor, inputs.values())).detach()
        np.testing.assert_allclose(session.run(None, inputs)[0], expected, atol=1e-5)


def test_late_positions_turn_as_far_as_in_transformers():
    x = np.random.default_rng(0).normal(size=(1, 8192, 64)).astype(np.float32)
    with built("model m { input x: f32[8192, 64]; rotary(1) }") as artifact:
        actual = runtime.load(artifact).predict(x)
    np.testing.assert_allclose(actual, rotary(torch.tensor(x), 1), atol=2e-6)


SAMPLES, HEADS, QUERIES, KEYS, KEEP = 3, 4, 40, 52, 0.75


@pytest.fixture(scope="module")
def kept():
    """What `dropout` keeps of [batch, heads, T, S] as a model's fourth layer, read from a gradient."""
    body = f"p: position_embedding; relu; relu; dropout({1 - KEEP})"
    bits = 2 ** np.arange(SAMPLES).reshape(-1, 1, 1)
    x = np.broadcast_to(bits, (SAMPLES, HEADS * QUERIES, KEYS)).astype(np.float32)
    with built(spec(f"x: f32{list(x.shape[1:])}", body, batch=SAMPLES)) as artifact:
        model = runtime.load(artifact)
        model.set_params({"p.weight": np.zeros_like(x[0])})
        sums = model.gradients(x, np.zeros_like(x))["p.weight"] * x.size * KEEP**2 / 2
    is_kept = sums.round().astype(int) & bits != 0
    assert is_kept.mean() == pytest.approx(KEEP, abs=0.02)
    return torch.tensor(is_kept).unflatten(1, (HEADS, QUERIES))


@pytest.mark.parametrize("pairing", pairings(["dropout"], ["dropout on avx2"]))
def test_probabilities_are_dropped_as_the_dropout_layer_would(pairing, kept):
    arguments = f"{HEADS}, kv_heads=2, causal=true, window=21, dropout={1 - KEEP}"
    text = crossed(f"..{QUERIES}, 24", f"{KEYS}, 12", arguments)
    rng, length = np.random.default_rng(0), QUERIES - 3
    x, y, target = (
        rng.normal(size=(SAMPLES, *shape)).astype(np.float32)
        for shape in ((length, 3), (KEYS, 4), (length, 24))
    )
    with running_on(pairing.split(" on ")[1], text) as model:
        state = {
            name: torch.tensor(array, dtype=torch.float64, requires_grad=True)
            for name, array in model.get_params().items()
        }
        predicted = model.predict({"x": x, "y": y})
        gradients = model.gradients({"x": x, "y": y}, target)
        loss = model.step({"x": x, "y": y}, target)

    q, k, v = (
        linear(torch.tensor(source).double(), state[f"{name}.weight"], state[f"{name}.bias"])
        for name, source in zip("qkv", (x, y, y), strict=True)
    )
    np.testing.assert_allclose(predicted, attend(q, k, v, HEADS, 2, window=21).detach(), atol=1e-5)
    k, v = (by_head(part, 2).repeat_interleave(2, 1) for part in (k, v))
    is_seen = torch.ones(length, KEYS, dtype=torch.bool).tril().triu(-20)
    weights = (by_head(q, HEADS) @ k.mT / 6**0.5).masked_fill(~is_seen, -np.inf).softmax(-1)
    mixed = (weights * kept[:, :, :length] / KEEP) @ v
    expected = (mixed.transpose(1, 2).flatten(2) - torch.tensor(target)).square().mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    for name, tensor in state.items():
        np.testing.assert_allclose(gradients[name], tensor.grad, 1e-4, 1e-7, err_msg=name)


@pytest.mark.parametrize(
    ("shapes", "call", "message"),
    [
        ("5, 8; 7, 6; 7, 8", "attend(2)", "queries [5, 8] with keys [7, 6]"),
        ("5, 8; 7, 4; 7, 8", "attend(2, 1)", "queries [5, 8] with values [7, 8]"),
        ("5, 8; 7, 8; ..7, 8", "attend(2)", "keys [7, 8] with values [..7, 8]"),
        ("5, 8; 8; 7, 8", "attend(2)", "takes [S, C], but its input is [8]"),
        ("5, 8; 7, 8; 7, 8", "attend(3)", "does not divide the 8 channels of [5, 8]"),
        ("5, 8; 7, 8; 7, 8", "attend(4, 3)", "`kv_heads` is 3, which does not divide the 4 heads"),
        ("5, 8; 7, 8; 7, 8", "attend(2, window=3)", "needs `causal=true`"),
        (
            "9, 8; 6, 8; 6, 8",
            "attend(2, 2, true, 3)",
            "queries [9, 8] with none of the keys [6, 8]",
        ),
        ("4, 8; ..9, 8; ..9, 8", "attend(2, 2, true, 3)", "with none of the keys [..9, 8]"),
    ],
)
def test_a_mistake_is_explained(shapes, call, message):
    inputs = (f"{name}: f32[{shape}]" for name, shape in zip("qkv", shapes.split(";"), strict=True))
    with pytest.raises(SpecError) as caught:
        read_network(spec(";".join(inputs), f"{call} <- q, k, v"))
    assert message in str(caught.value)


def test_keys_and_values_of_like_varying_lengths_are_tied():
    inputs = "q: f32[..9, 8]; k: f32[..9, 8]; v: f32[..9, 8]"
    q, k, v = read_network(spec(inputs, "attend(2) <- q, k, v; dense(1)")).inputs
    assert q.shape != k.shape == v.shape


@pytest.mark.parametrize("bounds", ["[8]", "[8, 2]"])
def test_rotary_needs_two_rising_wavelengths(bounds):
    with pytest.raises(SpecError, match="a shorter and a longer one"):
        read_network(spec("x: f32[5, 8]", f"rotary(2, factor=2, wavelengths={bounds})"))


def test_rotary_needs_pairs():
    with pytest.raises(SpecError, match=r"a head of \[5, 6\] has 3"):
        read_network(spec("x: f32[5, 6]", "rotary(2)"))
