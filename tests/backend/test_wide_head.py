"""A wide head and its cross-entropy as one kernel, against float64 PyTorch."""

# ruff: noqa: E501  (a case reads best as one line)

import pytest

from compiler.elaborate import read_network
from compiler.lower.head import wide_heads
from compiler.targets import resolve
from tests.backend.machines import pairings, running_on
from tests.parity.harness import assert_model_matches, spec
from tests.parity.random_check import take_every_head_as_wide

FROZEN = '["body.*"]'
WEIGHTS = [(0.2, 1, 3, 0)[number % 4] for number in range(61)]


def headed(inputs, head, loss="cross_entropy", width=13, **settings):
    body = f"body: dense({width}); tanh; {head}"
    return spec(inputs, body, loss=loss, **{"batch": 3} | settings)


# fmt: off
CASES = {
    "frozen": headed("x: f32[..67, 3]", "dense(1201, bias=false)", "cross_entropy(ignore_index=0)", update=FROZEN),
    "trained": headed("x: f32[..45, 3]", "dense(307)", width=131, optimizer="adamw(lr=0.01)"),
    "tied": spec("ids: i32[..31]", 'wte: embedding(150, 16); rms_norm; dense(150, bias=false, weight="wte.weight")', loss="cross_entropy", batch=3, clip_norm=0.5, ema=0.9),
    "adapted": headed("x: f32[..20, 3]", "dense(211)", "cross_entropy(label_smoothing=0.2)", adapter="lora(3, alpha=5)"),
    "only_adapted": spec("x: f32[9, 7]", "dense(100, transposed=true)", loss="cross_entropy", adapter="lora(2)"),
    "weighted_and_smoothed": headed("x: f32[40, 3]", "dense(61)", f"cross_entropy(label_smoothing=0.1, weight={WEIGHTS}, ignore_index=2)", accumulate=2),
    "only_bias": headed("x: f32[3]", "head: dense(99); softmax", update='["head.bias"]', batch=37),
    "many_rows": headed("x: f32[900, 2]", "checkpoint { dense(5); dense(29); log_softmax }", "nll", width=3),
    "in_a_formula": headed("x: f32[4, ..6, 3]; target t: i32[dim(x, 1), 4]", "h: transpose([1, 0, 2]); y: dense(70); z: dense(2) <- h; output y, z", 'mean(cross_entropy(y, t, reduction="none") ** 2) + mean(z * z)'),
}
# fmt: on
QUICK = [
    "frozen on avx2",
    "trained on neon",
    "tied on native",
    "adapted on avx2",
    "only_adapted on scalar",
    "weighted_and_smoothed on native",
    "only_bias on avx2",
    "many_rows on neon",
    "in_a_formula on avx2",
]


@pytest.fixture
def all_are_wide(monkeypatch):
    take_every_head_as_wide(monkeypatch)


@pytest.mark.parametrize("pairing", pairings(CASES, QUICK))
def test_a_case_matches_pytorch(pairing, all_are_wide):
    case, machine = pairing.split(" on ")
    network = read_network(CASES[case])
    assert wide_heads(network, resolve("native"))
    with running_on(machine, CASES[case]) as model:
        assert_model_matches(model, network)
