"""A schedule with no `steps`, which spans each run."""

import pytest
import torch
from numpy.testing import assert_allclose

import runtime
from runtime.artifact import read_learned
from runtime.cli import main
from tests.runtime.support import line, saved_state, signal_at_call, write_npz


def after_runs(params, x, y, *lengths):
    """PyTorch's, for "spanning" on data that is one update's two batches."""
    twin = torch.nn.Sequential(torch.nn.Linear(4, 2))
    twin.load_state_dict({name: torch.tensor(one) for name, one in params.items()})
    for length in lengths:
        optimizer, warmup = torch.optim.SGD(twin.parameters()), length // 4
        for update in range(length):
            falling = (length - update) / (length - warmup)
            share = (update + 1) / warmup if update < warmup else falling
            optimizer.param_groups[0]["lr"] = 0.05 * share
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(twin(torch.tensor(x)), torch.tensor(y)).backward()
            optimizer.step()
    return twin.state_dict()


def test_each_run_has_a_whole_schedule_of_its_own_length(fresh, tmp_path, capsys):
    directory, samples = fresh("spanning"), line(16)
    initial, data = read_learned(directory).parameters, write_npz(tmp_path / "d.npz", samples)
    assert main(["train", str(directory), "--data", data, "--epochs", "8"]) == 0
    assert "the schedule spans this run's 8 updates\n" in capsys.readouterr().err
    model = runtime.load(directory)
    history = model.fit(*samples, steps=4)
    assert "4 updates: it and the optimizer start again" in capsys.readouterr().err
    assert history[-1]["step"] == 12
    for name, expected in after_runs(initial, *samples, 8, 4).items():
        assert_allclose(model.get_params()[name], expected, atol=1e-6)


def test_a_resumed_run_keeps_its_length(fresh, monkeypatch):
    undisturbed, directory = fresh("spanning"), fresh("spanning")
    runtime.load(undisturbed).fit(*line(20), 5, save=True)
    signal_at_call(monkeypatch, "train", 7)
    with pytest.raises(KeyboardInterrupt):
        runtime.load(directory).fit(*line(20), 5, save=True)
    runtime.load(directory).fit(*line(20), 5, save=True)
    assert saved_state(directory) == saved_state(undisturbed)
    assert read_learned(directory).counters.run_length == 7


def test_lone_steps_keep_one_rate_until_there_has_been_a_run(load, caplog):
    model, samples = load("spanning"), line(8)
    before, gradients = model.get_params(), model.gradients(*samples)
    for _ in range(2):  # which is `accumulate`
        model.step(*samples)
    assert caplog.text.count("there has been none, so steps keep one rate") == 1
    for name, after in model.get_params().items():
        assert_allclose(after, before[name] - 0.05 * gradients[name], atol=1e-6)
    model.fit(*samples, steps=3, progress=False)
    runtime.load(model.save()).step(*samples)
    assert "learning rate reached 0 after 3 updates" in caplog.text
