"""`ema`: its numbers against PyTorch's, and that the averages stay with their parameters."""

import numpy as np
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.numpy import load_file
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import compiler
import runtime
from compiler.export import export
from runtime.artifact import read_learned
from runtime.cli import main
from runtime.errors import NonFiniteError
from tests.runtime.support import SPECS, bits, line, overfitting, signal_at_call


def both(model):
    return bits(model.get_params()), bits(model.get_params(averaged=True))


def averaged_output(model, x):
    averages = model.get_params(averaged=True)
    return x @ averages["0.weight"].T + averages["0.bias"]


@pytest.fixture
def trained(fresh):
    model = runtime.load(fresh("averaging"))
    model.fit(*line(24), 1, progress=False)
    assert both(model)[0] != both(model)[1]
    return model


def test_it_is_pytorchs_averaged_model_across_a_save(load):
    model, twin = load("averaging"), torch.nn.Sequential(torch.nn.Linear(4, 2))
    assert_allclose(model.predict(line(3)[0]), averaged_output(model, line(3)[0]), atol=1e-6)
    assert both(model)[0] == both(model)[1]
    twin.load_state_dict({name: torch.tensor(one) for name, one in model.get_params().items()})
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.05, momentum=0.5)
    average = AveragedModel(twin, multi_avg_fn=get_ema_multi_avg_fn(0.75))
    for seed in range(4):
        x, y = map(torch.tensor, line(8, seed))
        model.step(x, y)
        model = runtime.load(model.save())
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(twin(x), y).backward()
        optimizer.step()
        average.update_parameters(twin)
    expected = average(x).detach()
    assert_allclose(model.predict(x), expected, atol=1e-6)
    assert model.evaluate(x, y)["loss"] == pytest.approx(((expected - y) ** 2).mean().item())
    for name, parameter in twin.state_dict().items():
        assert_allclose(model.get_params()[name], parameter, atol=1e-6)


def test_what_leaves_the_artifact_is_what_predicts(trained, tmp_path):
    directory, x = trained.save(), line(5)[0]
    parameters, averages = both(trained)
    learned = read_learned(directory)
    assert (bits(learned.parameters), bits(learned.for_prediction)) == (parameters, averages)
    assert bits(load_file(directory / "params.safetensors")) == averages
    session = onnxruntime.InferenceSession(export(directory, tmp_path / "m.onnx"))
    assert_allclose(session.run(None, {"x": x})[0], trained.predict(x), atol=1e-6)
    for number, params in enumerate((directory, directory / "params.safetensors")):
        other = compiler.build(SPECS["averaging"], tmp_path / f"other{number}", params=params)
        assert both(runtime.load(other)) == (averages, averages)
    compiler.build(SPECS["averaging"], directory, params=other)
    assert both(runtime.load(directory)) == (parameters, averages)


def test_an_average_follows_set_params_and_revert(trained):
    directory, before = trained.save(), both(trained)
    model = runtime.load(directory)
    model.set_params({"0.bias": [1, 2]})
    model = runtime.load(model.save())
    for now, then in zip(both(model), before, strict=True):
        assert now == then | bits({"0.bias": np.array([1, 2], np.float32)})
    assert main(["revert", str(directory)]) == 0
    assert both(runtime.load(directory)) == before


def test_early_stopping_keeps_the_best_averages_even_when_interrupted(fresh, monkeypatch):
    options = {**overfitting(), "epochs": 100, "patience": 30, "save": True, "progress": False}
    undisturbed, directory = runtime.load(fresh("averaging")), fresh("averaging")
    lowest = min(record["valid_loss"] for record in undisturbed.fit(**options))
    assert undisturbed.evaluate(*options["valid"])["loss"] == lowest

    signal_at_call(monkeypatch, "train", len(undisturbed.history) - 3)
    with pytest.raises(KeyboardInterrupt):
        runtime.load(directory).fit(**options)
    resumed = runtime.load(directory)
    assert both(resumed) == both(undisturbed)
    resumed.fit(**options)
    assert both(resumed) == both(undisturbed)
    assert resumed.history[-1]["valid_loss"] == undisturbed.history[-1]["valid_loss"] > lowest


def test_a_run_that_diverges_takes_the_averages_back_too(trained):
    before = both(trained)
    with pytest.raises(NonFiniteError, match="the weights that the run began with"):
        trained.fit(*line(240), lr=1e6, progress=False)
    assert both(trained) == before


def test_rebuilds_carry_the_averages(trained, tmp_path):
    directory, (parameters, averages) = trained.save(), both(trained)

    def rebuilt(text, **options):
        copy = trained.save(tmp_path / "copy", force=True)
        return both(runtime.load(compiler.build(text, copy, **options)))

    assert rebuilt(directory, executor="vm") == (parameters, averages)
    assert rebuilt(SPECS["averaging"], overrides={"ema": 0.5}) == (parameters, averages)
    assert rebuilt(SPECS["linear"]) == (parameters, parameters)
    assert rebuilt(SPECS["averaging"].partition("train")[0]) == (averages, averages)
    own, average = rebuilt(SPECS["averaging"], reinit="0.bias")
    assert own["0.bias"] == average["0.bias"] != averages["0.bias"]
    assert (own["0.weight"], average["0.weight"]) == (parameters["0.weight"], averages["0.weight"])


def test_a_rebuild_that_adds_ema_predicts_as_before(load):
    model = load("linear")
    model.step(*line(8))
    averaging = runtime.load(compiler.build(SPECS["averaging"], model.save()))
    assert both(averaging) == both(model)
    assert_allclose(averaging.predict(line(3)[0]), model.predict(line(3)[0]), atol=1e-6)


@pytest.mark.parametrize(("epochs", "is_young"), [(1, True), (4, False)])
def test_a_run_too_short_for_its_decay_says_so(load, capsys, epochs, is_young):
    load("averaging").fit(*line(24), epochs)
    said = capsys.readouterr().err
    assert ("3 updates are too few for ema = 0.75" in said) == is_young
    assert ("still 56% of the average" in said and "set ema = 0.03" in said) == is_young
