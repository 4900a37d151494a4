"""Callbacks, and the log for TensorBoard."""

import struct

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import runtime
from runtime.cli import main
from runtime.errors import UserError
from tests.runtime.support import clusters, overfitting, saved_state, write_npz


def test_a_callback_sees_each_epoch_and_can_end_the_run(fresh):
    directory, twin, data = fresh("classifier"), runtime.load(fresh("classifier")), clusters(30)
    model, seen = runtime.load(directory), []

    def on_epoch(record):
        assert model.history[-1] == record
        assert model.evaluate(*data)["loss"] == record.pop("valid_loss")
        return np.int64(record["epoch"]) == 3

    history = model.fit(*data, 9, data, callbacks=[on_epoch, len, seen.append], save=True)
    assert seen == history and len(history) == 3
    twin.fit(*data, 3, data)
    assert saved_state(directory) == saved_state(twin.save())


@pytest.mark.parametrize(
    ("epoch", "error"), [(2, ZeroDivisionError), (4, SystemExit), (9, OSError)]
)
def test_a_callback_that_fails_loses_no_work(fresh, epoch, error):
    directory, undisturbed = fresh("linear"), fresh("linear")
    options = {**overfitting(), "epochs": 9, "lr": 0.3, "monitor": "mae", "save": True}
    runtime.load(undisturbed).fit(**options)

    def fail(record):
        if record["epoch"] == epoch:
            raise error

    with pytest.raises(error):
        runtime.load(directory).fit(**options, callbacks=[fail])
    assert len(runtime.load(directory).history) == epoch
    if epoch < 9:
        runtime.load(directory).fit(**options)
    assert saved_state(directory) == saved_state(undisturbed)


def test_bad_callbacks_and_logs_are_refused_before_any_step(load, tmp_path):
    model, before = load("classifier"), saved_state(load("classifier").save())
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="a list of functions"):
        model.fit(*clusters(8), callbacks=print)
    with pytest.raises(UserError, match="cannot log to"):
        model.fit(*clusters(8), tensorboard=tmp_path / "file")
    assert saved_state(model.save()) == before


def events_in(directory):
    """Each lies between its length and two checksums."""
    for path in sorted(directory.glob("events.out.tfevents.*")):
        content = path.read_bytes()
        while content:
            (length,) = struct.unpack_from("<Q", content)
            yield Event.FromString(content[12 : 12 + length])
            content = content[16 + length :]


def test_tensorboard_gets_the_history_of_both_kinds_of_run(fresh, tmp_path):
    directory, log, data = fresh("classifier"), tmp_path / "runs/one", clusters(20)
    runtime.load(directory).fit(*data, valid=data, tensorboard=log, save=True)
    file = write_npz(tmp_path / "data.npz", data)
    assert main(["train", str(directory), "--data", file, "--tensorboard", str(log)]) == 0
    events, history = list(events_in(log)), runtime.load(directory).history
    logged = [(one.tag, e.step, one.simple_value) for e in events for one in e.summary.value]
    for tag, key in ("loss/training", "loss"), ("auc/validation", "valid_auc"):
        expected = [(tag, one["epoch"], np.float32(one[key])) for one in history if key in one]
        assert [one for one in logged if one[0] == tag] == expected != []
    assert [one.step for one in events if one.HasField("session_log")] == [1, 3]
