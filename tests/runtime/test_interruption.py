"""The `train` command as a process that is killed, signalled or out of disk space.

TVMNET_KILLS=200 runs the long version of the kill test.
"""

import os
import random
import resource
import signal
import subprocess
import sys
import time

import pytest

import runtime
from runtime.artifact import read_learned
from runtime.cli import main
from runtime.training import Interrupts
from tests.runtime.support import clusters, saved_state, signal_at_call, write_npz

KILLS = int(os.environ.get("TVMNET_KILLS", "6"))


class Job:
    """One command, and the state that it leaves when nothing disturbs it."""

    def __init__(self, fresh, folder, root):
        data = write_npz(folder / "data.npz", clusters(100))
        self._options = ["--data", data, "--epochs", "8", "--valid-fraction", "0.25"]
        self._options += ["--patience", "8"]
        self._root = root
        self.expected = self.finish(fresh("classifier"))

    def finish(self, directory):
        assert main(["train", str(directory), *self._options]) == 0
        return saved_state(directory)

    def start(self, directory):
        """Returns as training begins. It saves at every batch, so most moments are in a save."""
        process = subprocess.Popen(
            [sys.executable, "-m", "runtime", "train", directory, "--save-every=0", *self._options],
            stderr=subprocess.PIPE,
            text=True,
            cwd=self._root,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        assert process.stderr.readline().startswith("training on")
        return process

    def start_and_pause(self, directory):
        """Stops the process after its first epoch, so that the test cannot be too late."""
        process = self.start(directory)
        next(text for text in process.stderr if text.startswith("epoch 1/8"))
        process.send_signal(signal.SIGSTOP)
        return process


@pytest.fixture
def job(fresh, tmp_path, pytestconfig):
    return Job(fresh, tmp_path, pytestconfig.rootpath)


def test_kill_9_at_any_moment_changes_no_result(job, fresh):
    directory, delays, kills = (
        fresh("classifier"),
        random.Random(os.environ.get("TVMNET_SEED", 0)),
        0,
    )
    while kills < KILLS:
        with job.start(directory) as process:
            time.sleep(delays.uniform(0, 0.15))
            process.kill()
        runtime.load(directory).close()
        learned = read_learned(directory)
        if learned.is_trained and learned.run is None:
            assert saved_state(directory) == job.expected
            directory = fresh("classifier")
        else:
            assert process.returncode == -signal.SIGKILL
            kills += 1
    assert job.finish(directory) == job.expected


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15)])
def test_a_signal_saves_and_the_same_command_finishes_the_run(job, fresh, number, status):
    directory = fresh("classifier")
    with job.start_and_pause(directory) as process:
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        assert process.stderr.read().endswith("the same command finishes the run\n")
    assert process.returncode == status
    assert job.finish(directory) == job.expected


@pytest.mark.parametrize(("number", "under_mpi"), [(signal.SIGTERM, False), (signal.SIGINT, True)])
def test_a_signal_that_a_launcher_repeats_still_waits_for_the_save(number, under_mpi):
    acted = []
    before = signal.signal(number, lambda *_: acted.append(number))
    try:
        with Interrupts(under_mpi) as interrupts:
            signal.raise_signal(number)
            signal.raise_signal(number)
        assert not acted
        interrupts.deliver()
        assert acted == [number]
    finally:
        signal.signal(number, before)


def test_a_run_that_cannot_write_stops_and_the_same_command_finishes_it(job, fresh):
    directory = fresh("classifier")
    with job.start_and_pause(directory) as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1000, 1000))
        process.send_signal(signal.SIGCONT)
        assert process.stderr.read().splitlines()[-1].startswith("error: cannot save to")
    assert process.returncode == 2
    assert job.finish(directory) == job.expected


def test_ctrl_c_that_is_too_late_to_stop_fit_says_so(fresh):
    with runtime.load(fresh("classifier")) as model:
        with pytest.raises(KeyboardInterrupt, match="the run had finished"):
            model.fit(
                *clusters(24),
                callbacks=[lambda _: signal.raise_signal(signal.SIGINT)],
                epochs=1,
                save=True,
            )
        model.fit(*clusters(24), epochs=1, save=True)
        assert len(model.history) == 2


def test_a_run_that_was_stopped_in_its_last_batch_resumes_after_it(fresh, monkeypatch, capsys):
    with runtime.load(fresh("classifier")) as model:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as interrupt:
            signal_at_call(patch, "learn", 3)
            model.fit(*clusters(24), epochs=1, save=True)
        assert not hasattr(interrupt.value, "__notes__")
        model.fit(*clusters(24), epochs=1, save=True)
        assert len(model.history) == 1
    assert "resuming after the last of 3 batches" in capsys.readouterr().err
