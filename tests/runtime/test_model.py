import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import runtime
from runtime.errors import UserError
from tests.runtime.support import (
    bits,
    clusters,
    line,
    linear_gradients,
    loss_and_accuracies,
    saved_state,
    three_targets,
)

X, Y = clusters(8)
TOKENS = np.arange(12).reshape(2, 6) % 8


def changed(array, index, value):
    copy = array.copy()
    copy[index] = value
    return copy


@pytest.mark.parametrize("samples", [8, 3, 1])
def test_step_returns_the_loss_before_the_update_and_descends(load, samples):
    model, (x, y) = load("linear"), line(samples)
    before, expected_loss = model.get_params(), np.mean((model.predict(x) - y) ** 2)
    loss = model.step(x, y, lr=0.5)
    assert type(loss) is float
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    for name, gradient in linear_gradients(before, x, y).items():
        assert_allclose(model.get_params()[name], before[name] - 0.5 * gradient, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "x", "y", "message"),
    [
        ("classifier", X[:, :5], Y, r"shape \[8, 5\]"),
        ("classifier", X, Y[:7], "7 samples"),
        ("classifier", X, changed(Y, 5, 3), "sample 5: label 3"),
        ("classifier", X, changed(Y, 2, -1), "sample 2: label -1"),
        ("classifier", X, changed(Y, 2, 2**32), "sample 2: label 4294967296"),
        ("classifier", X, Y + 0.5, "integers"),
        ("classifier", X, None, "targets y are missing"),
        ("classifier", X[:0], Y[:0], "no samples"),
        ("classifier", *clusters(9), "9 samples are more than this model's batch of 8"),
        ("classifier", X[:1], Y[:1], "batch_norm '1' needs more than 1 value per channel"),
        ("characters", changed(TOKENS, (1, 4), 8), TOKENS, "sample 1: token 8"),
        ("characters", TOKENS, TOKENS[:, :5], "target has shape"),
        ("characters", np.zeros((2, 7), int), np.zeros((2, 7), int), r"1\.\.6"),
    ],
)
def test_bad_arguments_change_nothing(load, name, x, y, message):
    model = load(name)
    before = saved_state(model.save())
    for method in (model.step, model.gradients):
        with pytest.raises(UserError, match=message):
            method(x, y)
    assert saved_state(model.save()) == before


@pytest.mark.parametrize(
    "x",
    [
        X.astype(np.float64),
        X.astype(">f4"),
        np.asfortranarray(X),
        X[::-1].copy()[::-1],
        np.frombuffer(b"-" + X.tobytes(), np.float32, offset=1).reshape(X.shape),
        torch.from_numpy(X.T.copy()).T,
        {"x": X},
    ],
    ids=["float64", "big-endian", "fortran", "reversed", "unaligned", "dlpack", "dict"],
)
def test_any_layout_of_the_same_numbers_trains_alike(load, x):
    plain, model = load("classifier"), load("classifier")
    assert model.step(x, torch.from_numpy(Y)) == plain.step(X, Y.astype(np.int32))
    assert bits(model.get_params()) == bits(plain.get_params())


def test_uint8_inputs_are_pixels(load):
    model, pixels = load("linear"), np.array([[0, 1, 128, 255]], np.uint8)
    assert_allclose(model.predict(pixels), model.predict(pixels / 255), atol=1e-6)


@pytest.mark.parametrize("samples", [0, 1, 8, 9, 21])
def test_predict_takes_any_number_of_samples_and_returns_its_own_array(load, samples):
    model, (x, _) = load("linear"), line(samples)
    params, output = model.get_params(), model.predict(x)
    model.predict(line(8, seed=1)[0])
    assert (output.shape, output.dtype) == ((samples, 2), np.float32)
    assert_allclose(output, x @ params["0.weight"].T + params["0.bias"], atol=1e-5)


def test_predict_follows_each_calls_length(load):
    model, tokens = load("characters"), np.arange(54).reshape(9, 6) % 8
    assert_allclose(model.predict(tokens[:, :2]), model.predict(tokens)[:, :2], atol=1e-6)


def test_a_model_without_a_train_section_only_predicts(load):
    model, left, right = load("pair"), X[:, :3], X[:, 3:]
    inputs = {"right": right, "left": left}
    assert_array_equal(model.predict(inputs), left * right)
    with pytest.raises(UserError, match="dict of the inputs"):
        model.predict(left)
    for method in (model.step, model.gradients, model.evaluate, model.fit):
        with pytest.raises(UserError, match="no train section"):
            method(inputs, left)


def test_evaluate_is_the_mean_over_all_targets_that_are_not_ignored(load):
    model, random = load("characters"), np.random.default_rng(0)
    x, y = random.integers(8, size=(2, 11, 5))
    y[:4] = y[4, 1:] = y[10, :2] = -100
    logits = model.predict(x)
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits).mT, torch.tensor(y))
    accuracy = np.mean((logits.argmax(-1) == y)[y != -100])
    assert loss_and_accuracies(model.evaluate(x, y)) == pytest.approx(
        {"loss": loss.item(), "accuracy": accuracy}, 1e-5
    )


def test_accumulation_updates_from_the_mean_gradient_even_across_a_save(load):
    model, batches = load("accumulating"), [line(8, 1), line(5, 2), line(8, 3)]
    before = model.get_params()
    expected = [linear_gradients(before, *batch) for batch in batches]
    model.step(*batches[0])
    assert_allclose(model.gradients(*batches[1])["0.bias"], expected[1]["0.bias"], atol=1e-5)
    model.step(*batches[1])
    assert bits(model.get_params()) == bits(before)
    model = runtime.load(model.save())
    model.step(*batches[2])
    for name, after in model.get_params().items():
        mean = np.average([gradients[name] for gradients in expected], axis=0, weights=[8, 5, 8])
        assert_allclose(after, before[name] - 0.05 * mean, atol=1e-5)


def test_set_params_takes_a_subset_and_get_params_gives_copies(load):
    model = load("classifier")
    expected = {**model.get_params(), "1.running_var": np.full(16, 2, np.float32)}
    model.set_params({"1.running_var": torch.full((16,), 2.0), "1.num_batches_tracked": 7})
    model.get_params()["0.weight"][:] = 0
    assert bits(model.get_params()) == bits(expected)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"0.wieght": np.zeros((2, 4))}, "did you mean '0.weight'"),
        ({"0.weight": np.zeros((4, 2))}, r"has shape \[2, 4\], not \[4, 2\]"),
        ({"0.weight": np.full((2, 4), "a")}, "parameter '0.weight'"),
    ],
)
def test_set_params_changes_all_or_nothing(load, wrong, message):
    model = load("linear")
    before = bits(model.get_params())
    with pytest.raises(UserError, match=message):
        model.set_params({"0.bias": np.ones(2), **wrong})
    assert bits(model.get_params()) == before


def test_set_params_takes_only_a_dict(load):
    with pytest.raises(UserError, match="takes a dict by name, not a list"):
        load("linear").set_params([np.ones(2)])


def test_threads_take_turns(load):
    shared, alone = load("classifier"), load("classifier")
    with ThreadPoolExecutor(4) as pool:
        losses = list(pool.map(lambda _: shared.step(X, Y), range(200)))
        outputs = list(pool.map(lambda row: shared.predict(X[row % 8, None]), range(200)))
    assert sorted(losses) == sorted(alone.step(X, Y) for _ in range(200))
    assert_array_equal(outputs, [alone.predict(X[row % 8, None]) for row in range(200)])


def holds_in_a_fork(check):
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_trains_its_own_copy(load):
    model, twin = load("classifier"), load("classifier")
    model.step(X, Y)
    second = [twin.step(X, Y) for _ in range(2)][1]
    assert holds_in_a_fork(lambda: model.step(X, Y) == second)
    assert model.step(X, Y) == second


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_during_another_threads_call_raises_in_the_child(load):
    model, forked, entered = load("classifier"), threading.Event(), threading.Event()

    def stay_within_a_call():
        with model._lock:
            entered.set()
            forked.wait()

    def refuses():
        with pytest.raises(UserError, match="when the process forked"):
            model.step(X, Y)
        return True

    threading.Thread(target=stay_within_a_call).start()
    entered.wait()
    try:
        assert holds_in_a_fork(refuses)
    finally:
        forked.set()
    assert np.isfinite(model.step(X, Y))


def test_a_closed_model_raises(load):
    with load("classifier") as model:
        model.step(X, Y)
    model.close()
    with pytest.raises(UserError, match="closed"):
        model.predict(X)


def test_a_step_loads_neither_the_compiler_nor_any_optional_library(fresh, pytestconfig):
    script = (
        "import sys, runtime\n"
        "runtime.load(sys.argv[1]).step([[1, 2, 3, 4]], [[0, 1]])\n"
        "print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, fresh("linear")]
    loaded = set(subprocess.check_output(command, text=True, cwd=pytestconfig.rootpath).split())
    assert "runtime.model" in loaded
    heavy = {"compiler", "lark", "tvm", "tvm_ffi", "torch", "tqdm", "matplotlib", "PIL", "duckdb"}
    assert not loaded & heavy


def test_arguments_of_a_familiar_form_still_have_their_values_checked(load):
    model, (x, y) = load("heads"), three_targets(8)
    twin, reordered = load("heads"), dict(reversed(y.items()))
    for targets in (y, y, reordered, reordered):
        lists = {name: one.tolist() for name, one in y.items()}
        assert model.step({"x": x}, targets) == twin.step(x.tolist(), lists)
    for name, value in (("label", 3), ("flag", 2)):
        with pytest.raises(UserError, match=f"{value}.* is out of range"):
            model.step({"x": x}, {**y, name: np.full_like(y[name], value)})
    assert bits(model.get_params()) == bits(twin.get_params())


def test_a_familiar_form_follows_a_new_reading(load):
    model, (x, y) = load("linear"), line(8)
    model.predict(x * 100), model.predict(x * 100)
    model.fit(x * 100, y * 100, epochs=1, progress=False)
    assert model.description.scales
    for _ in range(2):
        assert np.array_equal(model.predict(x * 100), model.predict(list(x * 100)))
