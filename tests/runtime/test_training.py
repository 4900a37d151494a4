import re
import signal

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

import compiler
import runtime
from runtime.artifact import read_learned
from runtime.data import Signature, from_arrays
from runtime.errors import NonFiniteError, UserError
from runtime.settings import ScheduleEnd
from tests.runtime.support import (
    bits,
    clusters,
    line,
    linear_gradients,
    overfitting,
    saved_state,
    signal_at_call,
    three_targets,
)


def epoch_batches(model, x, y, epoch):
    """The batches that `fit` takes, as arguments for `step`."""
    signature = Signature.from_meta(model.meta)
    batches = from_arrays(signature, x, y).shuffled(signature.batch, seed=0, epoch=epoch)
    return [tuple(batch.feeds.values()) for batch in batches]


def test_fit_is_a_loop_of_steps_over_reshuffled_batches(load):
    model, twin, (x, y) = load("classifier"), load("classifier"), clusters(29)
    valid = clusters(20, seed=1)
    history = model.fit(x, y, valid=valid)
    assert len(history) == 2
    for epoch, record in enumerate(history):
        losses = [twin.step(*batch) for batch in epoch_batches(twin, x, y, epoch)]
        scores = twin.evaluate(*valid)
        assert (record["epoch"], record["step"], record["samples"]) == (
            epoch + 1,
            4 * epoch + 4,
            29,
        )
        assert record["loss"] == pytest.approx(np.average(losses, weights=[8, 8, 8, 5]))
        assert {name: record[f"valid_{name}"] for name in scores} == scores
    assert bits(model.get_params()) == bits(twin.get_params())


def test_fit_learns_and_keeps_its_history(load, capsys):
    model = load("classifier")
    history = model.fit(*clusters(200), epochs=3)
    assert history[-1]["accuracy"] > 0.8
    assert model.evaluate(*clusters(200, seed=1))["accuracy"] > 0.9
    assert runtime.load(model.save()).history == history
    printed = capsys.readouterr()
    assert not printed.out
    assert re.findall(r"^epoch (\d)/3  loss", printed.err, re.MULTILINE) == ["1", "2", "3"]


def test_two_runs_equal_one_run_of_both_lengths(load):
    whole, parts, data = load("classifier"), load("classifier"), clusters(30)
    whole.fit(*data, epochs=3)
    parts.fit(*data, epochs=1)
    parts = runtime.load(parts.save())
    assert [record["epoch"] for record in parts.fit(*data, epochs=2)] == [2, 3]
    assert saved_state(parts.save()) == saved_state(whole.save())


def test_a_last_batch_of_one_is_trained_on_unless_batch_norm_forbids_it(load):
    assert load("linear").fit(*line(17))[0]["samples"] == 17
    assert load("classifier").fit(*clusters(17))[0]["samples"] == 16


def test_steps_count_updates_and_may_end_within_an_epoch(load):
    history = load("accumulating").fit(*line(32), steps=3)
    assert [(one["step"], one["samples"]) for one in history] == [(1, 32), (2, 32), (3, 8)]


@pytest.mark.parametrize("sizes", [(8, 8, 8), (8, 1, 3), (1, 1, 1)])
def test_accumulated_batches_give_the_update_of_one_batch(load, sizes):
    model, (x, y) = load("accumulating"), line(sum(sizes))
    before = model.get_params()
    for part in np.split(np.arange(len(x)), np.cumsum(sizes)[:-1]):
        model.step(x[part], y[part])
        model = runtime.load(model.save())
    for name, gradient in linear_gradients(before, x, y).items():
        assert_allclose(model.get_params()[name], before[name] - 0.05 * gradient, atol=1e-6)


def test_a_run_that_would_make_no_update_is_refused(load):
    model = load("accumulating")
    with pytest.raises(UserError, match="no update: it has 2 batches, and `accumulate` is 3"):
        model.fit(*line(9))
    model.step(*line(8))
    assert model.fit(*line(9))[-1]["step"] == 1


def test_lr_replaces_the_specs_for_one_run(load):
    model, (x, y) = load("linear"), line(8)
    for given, used in ((0.3, 0.3), (None, 0.05)):
        before = model.get_params()
        model.fit(x, y, lr=given)
        expected = before["0.bias"] - used * linear_gradients(before, x, y)["0.bias"]
        assert_allclose(model.get_params()["0.bias"], expected, atol=1e-5)


def test_a_batch_with_only_ignored_targets_does_not_stop_a_run(load):
    x, y = np.ones((12, 3), int), np.full((12, 3), -100)
    y[0] = 2
    assert np.isfinite(load("characters").fit(x, y)[0]["loss"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs must be a whole number"),
        ({"epochs": 1.5}, "epochs must be a whole number"),
        ({"epochs": 1, "steps": 1}, "not both"),
        ({"lr": float("nan")}, "lr must be a finite number"),
        ({"patience": 2}, "needs validation data"),
        ({"valid": clusters(4)[0]}, "must be a pair"),
        ({"valid": (clusters(4)[0], [0, 1, 2, 3])}, "sample 3: label 3"),
        ({"y": [0] * 19 + [3]}, "sample 19: label 3"),
        (dict(zip("xy", clusters(1), strict=True)), "batch_norm '1' needs more than 1 value"),
    ],
)
def test_fit_checks_everything_before_its_first_step(load, options, message):
    model, (x, y) = load("classifier"), clusters(20)
    before = saved_state(model.save())
    with pytest.raises(UserError, match=message):
        model.fit(**{"x": x, "y": y, **options})
    assert saved_state(model.save()) == before


def test_early_stopping_keeps_the_best_weights(load):
    model, data = load("linear"), overfitting()
    losses = [record["valid_loss"] for record in model.fit(**data, epochs=100, patience=3)]
    assert 0 < np.argmin(losses) == len(losses) - 4
    assert model.evaluate(*data["valid"])["loss"] == min(losses)

    best = bits(model.get_params())
    assert len(model.fit(**data, epochs=100, patience=2)) == 2
    assert bits(model.get_params()) == best


@pytest.fixture
def ctrl_c():
    """A shell that runs the tests in the background makes them ignore SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("classifier", dict(zip("xy", clusters(20), strict=True), valid=clusters(12, 1), epochs=3)),
        ("accumulating", {**overfitting(), "steps": 3}),
        (
            "heads",
            dict(zip("xy", three_targets(24), strict=True), valid=three_targets(9), epochs=3),
        ),
        ("linear", {**overfitting(), "epochs": 100, "patience": 2, "lr": 0.1}),
    ],
)
@pytest.mark.parametrize("method", ["train", "score"])
def test_ctrl_c_at_every_batch_changes_no_result(fresh, ctrl_c, name, options, method):
    undisturbed, directory = fresh(name), fresh(name)
    runtime.load(undisturbed).fit(**options, save=True)
    interruptions = 0
    while not interruptions or read_learned(directory).run:
        with pytest.MonkeyPatch.context() as monkeypatch:
            # Validation starts over when it is resumed, so it must be let through now and then.
            signal_at_call(monkeypatch, method, 1 if method == "train" else 3)
            try:
                runtime.load(directory).fit(**options, save=True)
            except KeyboardInterrupt:
                interruptions += 1
    assert interruptions > 1
    assert saved_state(directory) == saved_state(undisturbed)


def interrupted_past_its_best(directory, monkeypatch):
    """Leaves an unfinished run whose validation loss has been rising, and gives the lowest."""
    signal_at_call(monkeypatch, "train", 61)
    model = runtime.load(directory)
    with pytest.raises(KeyboardInterrupt):
        model.fit(**overfitting(), epochs=100, patience=90, save=True)
    losses = [record["valid_loss"] for record in model.history]
    assert losses[-1] > 2 * min(losses)
    assert model.evaluate(*overfitting()["valid"])["loss"] == min(losses)
    return min(losses)


def test_an_interrupted_run_leaves_its_best_weights_for_every_reader(fresh, ctrl_c, monkeypatch):
    directory, valid = fresh("linear"), overfitting()["valid"]
    lowest = interrupted_past_its_best(directory, monkeypatch)
    model = runtime.load(directory)
    assert model.evaluate(*valid)["loss"] == lowest
    assert bits(load_file(directory / "params.safetensors")) == bits(model.get_params())
    model.fit(**overfitting(), epochs=100, patience=1, save=True)
    assert runtime.load(directory).evaluate(*valid)["loss"] <= lowest


def test_weights_that_are_set_during_an_interruption_are_trained_on(fresh, ctrl_c, monkeypatch):
    directory = fresh("linear")
    interrupted_past_its_best(directory, monkeypatch)
    model = runtime.load(directory)
    model.set_params({"0.bias": [100, 100]})
    resumed = model.fit(**overfitting(), epochs=100, patience=90, save=True)
    assert resumed[30]["loss"] > 100


def test_a_run_stops_where_its_rate_reaches_zero(load, capsys):
    history = load("annealing").fit(*line(16), epochs=9)
    assert [(one["step"], one["samples"]) for one in history] == [(2, 16), (4, 16), (5, 8)]
    assert "stops there, at batch 5 of 18" in capsys.readouterr().err


def test_a_run_after_the_schedules_end_is_a_first_run_from_those_weights(load, capsys):
    model, twin, (x, y) = load("annealing"), load("annealing"), line(8)
    model.fit(x, y, steps=5)
    twin.set_params(model.get_params())
    assert model.fit(x, y, steps=4)[-1]["step"] == 9
    assert "it and the optimizer start again" in capsys.readouterr().err
    for _ in range(4):
        twin.step(x, y)
    for name, expected in twin.get_params().items():
        assert_allclose(model.get_params()[name], expected, atol=1e-6)


def test_steps_after_the_schedules_end_say_once_that_they_learn_nothing(load, caplog):
    model = load("annealing")
    for step in range(8):
        model.step(*line(8))
        assert caplog.text.count("steps now learn nothing") == (step >= 5)


@pytest.mark.parametrize(
    ("schedule", "end"),
    [
        (None, (np.inf, False)),
        ({"name": "cosine", "steps": 7, "warmup": 2, "min_lr": 1e-4}, (7, False)),
        ({"name": "step", "every": 3, "factor": 0.0}, (3, True)),
        ({"name": "step", "every": 3, "factor": 0.1}, (24, True)),
        ({"name": "step", "every": 3, "factor": 1.0}, (np.inf, False)),
    ],
)
def test_where_a_schedule_ends(schedule, end):
    assert ScheduleEnd.of(schedule) == end


@pytest.mark.parametrize("valid", [None, clusters(50, seed=1)])
def test_a_run_that_spoils_a_trained_model_says_so(load, capsys, valid):
    model, (x, y) = load("classifier"), clusters(200)
    for _ in range(2):
        model.fit(x, y, valid=valid, save=True)
    assert "worse" not in capsys.readouterr().err
    model.fit(x, (y + 1) % 3, valid=valid, save=True) if valid else model.fit(
        x, y, lr=50, save=True
    )
    assert re.search(r"(?s)the model got worse.*tvmnet revert", capsys.readouterr().err)


def test_other_data_starts_a_new_run_from_the_saved_weights(fresh, ctrl_c, monkeypatch, capsys):
    directory = fresh("linear")
    signal_at_call(monkeypatch, "train", 3)
    with pytest.raises(KeyboardInterrupt):
        runtime.load(directory).fit(*line(80), save=True)
    history = runtime.load(directory).fit(*line(80, seed=1), save=True)
    assert history[0]["step"] == 3 + 10
    assert "starting a new one" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["linear", "accumulating"])
@pytest.mark.parametrize("place", [0, 1, 13, 19])
def test_a_non_finite_loss_names_its_step_and_saves_the_weights_before_it(fresh, load, name, place):
    directory, twin, (x, y) = fresh(name), load(name), line(160)
    batches = epoch_batches(twin, x, y, epoch=0)
    y[(x == batches[place][0][0]).all(axis=1)] = 1e30
    step = place + 1 if name == "linear" else place // 3 + 1
    model = runtime.load(directory)
    for one in (model, twin):
        one.set_params(one.get_params())  # or `fit` would scale the huge target away
    with pytest.raises(NonFiniteError, match=rf"at step {step} \(epoch 1, batch {place + 1}\)"):
        model.fit(x, y, epochs=2, save=True)
    for batch in batches[:place]:
        twin.step(*batch)
    assert saved_state(directory) == saved_state(model.save()) == saved_state(twin.save())


def test_a_non_finite_gradient_is_found_though_its_loss_is_finite(load):
    model, twin, (x, y) = load("linear"), load("linear"), line(160)
    x[:, 0] = 0
    batches = epoch_batches(twin, x, y, epoch=0)
    spoiled = (x == batches[-1][0][0]).all(axis=1)
    x[spoiled, 0], y[spoiled] = 1e30, 1e15
    for one in (model, twin):
        one.set_params({"0.weight": np.zeros((2, 4))})
    with pytest.raises(
        NonFiniteError, match=r"at step 20 .*'0\.weight' holds a NaN or an infinity"
    ):
        model.fit(x, y)
    for batch in batches[:-1]:
        twin.step(*batch)
    assert bits(model.get_params()) == bits(twin.get_params())


def test_a_run_that_diverges_does_not_replace_good_weights_with_huge_ones(load):
    model, data = load("linear"), line(400)
    model.fit(*data, save=True)
    good = bits(model.get_params())
    with pytest.raises(NonFiniteError, match="the weights that the run began with"):
        model.fit(*data, lr=1e3, save=True)
    assert bits(model.get_params()) == good


def test_a_run_on_the_debug_executor_names_the_layer_and_goes_back_too(fresh, tmp_path):
    directory = compiler.build(fresh("linear"), out=tmp_path / "debug", executor="debug")
    model, (x, y) = runtime.load(directory), line(80)
    good = bits(model.get_params())
    model.set_params(model.get_params())  # or `fit` would scale the huge inputs away
    with pytest.raises(NonFiniteError, match=r"at step 2 .*layer 0 \(dense\)"):
        model.fit(1e6 * x, y, lr=1e24)
    assert bits(model.get_params()) == good
