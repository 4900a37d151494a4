"""A wide head and its cross-entropy as one kernel, against float64 PyTorch."""

# ruff: noqa: E501  (a case reads best as one line)

import json
import mmap

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score
from torch.nn.functional import cross_entropy, linear

from compiler.elaborate import read_network
from compiler.lower.head import wide_heads
from compiler.targets import resolve
from tests.backend.machines import assert_c_steps_as_native_does, pairings, running_on
from tests.backend.support import MIB, pipeline
from tests.parity.harness import assert_model_matches, built, loaded, spec
from tests.parity.random_check import take_every_head_as_wide

FROZEN = '["body.*"]'
WEIGHTS = [(0.2, 1, 3, 0)[number % 4] for number in range(61)]


def headed(inputs, head, loss="cross_entropy", width=13, **settings):
    body = f"body: dense({width}); tanh; {head}"
    return spec(inputs, body, loss=loss, **{"batch": 3} | settings)


# fmt: off
CASES = {
    "frozen": headed("x: f32[..199, 3]", "dense(401, bias=false)", "cross_entropy(ignore_index=0)", update=FROZEN),
    "int4": headed("x: f32[..199, 3]", "dense(401)", "cross_entropy(ignore_index=0)", width=44, update=FROZEN, frozen="int4"),
    "tied_in_int8": spec("ids: i32[..31]", 'wte: embedding(150, 72); body: dense(72); dense(150, bias=false, weight="wte.weight")', loss="cross_entropy(label_smoothing=0.1)", update=FROZEN, frozen="int8"),
    "adapted_in_bf16": headed("x: f32[..20, 3]", "dense(211)", adapter="lora(3)", frozen="bf16"),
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
    "int4 on neon",
    "trained on avx2",
    "adapted on avx2",
    "weighted_and_smoothed on native",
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


def test_as_c(tmp_path, all_are_wide):
    assert_c_steps_as_native_does(headed("x: f32[7, 3]", "dense(45)", width=5), tmp_path)


CLASSES, WIDTH, LENGTHS = 1501, 21, (70, 1, 38)
# Wide as it stands. The gradient of `shift` is that of the head's input.
WIDE = spec(
    f"x: f32[..90, {WIDTH}]",
    f"param shift: f32[{WIDTH}] = 0; h = x + shift; head: dense({CLASSES})",
    loss="cross_entropy",
    batch=3,
)


@pytest.fixture(scope="module")
def artifact():
    with built(WIDE, executor="debug") as path:
        yield path


def drawn(scale=1):
    """Small whole numbers, so that scores are exact even in bfloat16, and often tie."""
    rng = np.random.default_rng(0)
    x = [rng.integers(-2, 3, (length, WIDTH)).astype(np.float32) for length in LENGTHS]
    y = [np.where(rng.random(n) < 0.3, -100, rng.integers(0, CLASSES, n)) for n in LENGTHS]
    state = {
        "shift": np.zeros(WIDTH),
        "head.weight": rng.integers(-2, 3, (CLASSES, WIDTH)) * scale / 8,
        "head.bias": rng.integers(-2, 3, CLASSES) * scale / 8,
    }
    # Some labels are the best class, and some the last that is as good.
    for sample, labels in zip(x, y, strict=True):
        scores = sample @ state["head.weight"].T + state["head.bias"]
        labels[::3] = scores.argmax(1)[::3]
        labels[1::6] = CLASSES - 1 - scores[:, ::-1].argmax(1)[1::6]
    return x, y, state


def assert_agrees(model, x, y, state, tolerance=1e-5):
    model.set_params(state)
    own = {name: torch.tensor(array, requires_grad=True) for name, array in state.items()}
    rows, labels = torch.tensor(np.concatenate(x)), torch.tensor(np.concatenate(y))
    scores = linear(rows + own["shift"], own["head.weight"], own["head.bias"])
    loss = cross_entropy(scores, labels)
    loss.backward()
    accuracy = (scores.argmax(1) == labels).sum().item() / (labels >= 0).sum().item()
    assert 0.3 < accuracy < 1
    f1 = f1_score(labels[labels >= 0], scores.argmax(1)[labels >= 0], average="macro")
    expected = {"loss": loss.item(), "accuracy": accuracy, "f1": f1}
    assert model.evaluate(x, y) == pytest.approx(expected, 1e-6)
    for name, gradient in model.gradients(x, y).items():
        expected = own[name].grad.numpy()
        np.testing.assert_allclose(
            gradient, expected, 0, tolerance * abs(expected).max(), err_msg=name
        )


@pytest.mark.parametrize("scale", [1, 2**30])
def test_equal_scores_and_huge_ones(artifact, scale):
    with loaded(artifact, 3) as model:
        assert_agrees(model, *drawn(scale))


def test_classes_that_a_bias_rules_out(artifact):
    x, y, state = drawn()
    state["head.bias"][:1100] = -np.inf  # which is a whole part, and more
    for sample, labels in zip(x, y, strict=True):
        best = (sample @ state["head.weight"].T + state["head.bias"]).argmax(1)
        labels[...] = np.where((labels >= 0) & (labels < 1100), best, labels)
    with loaded(artifact, 2) as model:
        assert_agrees(model, x, y, state)


def test_when_all_rows_are_ignored_nothing_is_learned(artifact):
    x, y, _ = drawn()
    y = [np.full_like(labels, -100) for labels in y]
    with loaded(artifact, 2) as model:
        before = model.get_params()
        assert np.isnan(model.step(x, y))
        np.testing.assert_equal(model.get_params(), before)


def test_the_number_of_threads_changes_no_bit(artifact):
    x, y, _ = drawn()
    results = []
    for threads in (1, 2, 5):
        with loaded(artifact, threads) as model:
            results.append([model.gradients(x, y)[name] for name in ("head.weight", "head.bias")])
    np.testing.assert_equal(results[1:], results[:-1])


def test_in_bfloat16():
    with running_on("bfloat16", WIDE) as model:
        assert_agrees(model, *drawn(), tolerance=2**-8)


def test_training_gives_back_the_memory_of_a_prediction(artifact):
    start, stop = json.loads((artifact / "meta.json").read_text())["program"]["only_predicting"]
    x, y, _ = drawn()
    with loaded(artifact) as model:
        memory = np.frombuffer(model._engine.executor.pool.memory, np.uint8)
        pages = memory[start + mmap.PAGESIZE : stop - mmap.PAGESIZE]
        first = model.predict(x)
        assert pages.any()
        model.evaluate(x, y)
        assert not pages.any()
        np.testing.assert_equal(model.predict(x), first)


@pytest.mark.parametrize("settings", [{"update": FROZEN}, {"adapter": "lora(4)"}, {}])
def test_training_holds_no_scores(settings):
    text = headed("x: f32[..512, 3]", "dense(32768)", width=32, batch=4, **settings)
    memory = pipeline(text).program.memory
    assert memory["arena"] + memory["inputs"] < 4 * MIB  # which a gradient takes; the scores 256


@pytest.mark.parametrize(
    ("rows", "width", "head", "settings", "is_wide"),
    [
        (64, 64, "dense(4096)", {"update": FROZEN}, True),
        (64, 64, "dense(4095)", {"update": FROZEN}, False),
        (63, 64, "dense(9000)", {"update": FROZEN}, False),
        (999, 256, "dense(1024)", {"update": FROZEN}, False),
        (128, 64, "dense(4096)", {}, False),
        (129, 64, "dense(4096)", {}, True),
        (128, 64, "dense(4096)", {"memory": "1 GiB"}, True),
        (999, 64, "dense(4096); softmax", {}, True),
        (999, 64, "dense(4096); relu", {}, False),
        (999, 64, "y: dense(4096)", {"loss": "cross_entropy + mean(y * y)"}, False),
        (999, 64, "dense(4096)", {"loss": "cross_entropy(axis=0)"}, False),
    ],
)
def test_which_heads_are_wide(rows, width, head, settings, is_wide):
    network = read_network(headed(f"x: f32[{rows}, 3]", head, width=width, batch=1, **settings))
    assert bool(wide_heads(network, resolve("native"))) == is_wide
    assert not wide_heads(network, resolve("cuda-sm90"))
