"""Early stopping by any score, from options and from the spec."""

import numpy as np
import pytest

import compiler
import runtime
from compiler.diagnostics import SpecError
from compiler.elaborate import read_network
from runtime.errors import UserError
from tests.runtime.support import SPECS, clusters, overfitting, saved_state

STOPPING = SPECS["classifier"].replace(
    "epochs = 2", "epochs = 40; monitor = accuracy; patience = 3"
)


def best_epoch(history, score, sign=1):
    return max(history, key=lambda one: (sign * one[f"valid_{score}"], -one["valid_loss"]))


@pytest.mark.parametrize(("score", "sign"), [("loss", -1), ("accuracy", 1), ("f1", 1), ("auc", 1)])
def test_a_monitored_run_takes_all_epochs_and_keeps_the_best(load, score, sign):
    model, valid = load("classifier"), clusters(60, seed=1)
    history = model.fit(*clusters(16), epochs=30, valid=valid, monitor=score, lr=0.3)
    best = best_epoch(history, score, sign)
    assert best["epoch"] < len(history) == 30
    assert model.evaluate(*valid)["loss"] == best["valid_loss"]


def test_the_least_error_is_the_best(load):
    model, data = load("linear"), overfitting()
    errors = [one["valid_mae"] for one in model.fit(**data, epochs=99, monitor="mae", patience=2)]
    assert model.evaluate(*data["valid"])["mae"] == min(errors) == errors[-3]


def test_the_specs_settings_stop_a_run_and_give_way(tmp_path, capsys):
    directory, valid = compiler.build(STOPPING, out=tmp_path / "model"), clusters(60, seed=1)
    for options, waited in ({}, 3), ({"patience": 5}, 5):
        history = runtime.load(directory).fit(*clusters(16), valid=valid, **options)
        assert len(history) == best_epoch(history, "accuracy")["epoch"] + waited
        assert "for its valid accuracy" in capsys.readouterr().err
    assert len(runtime.load(directory).fit(*clusters(16))) == 40
    assert "the spec's early stopping does not apply" in capsys.readouterr().err


def test_a_score_that_the_model_lacks_is_refused(load):
    model = load("linear")
    before, data = saved_state(model.save()), (np.ones((4, 4)), np.ones((4, 2)))
    with pytest.raises(UserError, match="no score 'f1' to monitor; it has loss"):
        model.fit(*data, valid=data, monitor="f1")
    with pytest.raises(UserError, match=r"\(monitor\) needs validation data"):
        model.fit(*data, monitor="loss")
    assert saved_state(model.save()) == before
    with pytest.raises(SpecError, match="`monitor` must be one of loss, accuracy, f1"):
        read_network(STOPPING.replace("accuracy", "recall"))
