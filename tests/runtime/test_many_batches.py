"""Many batches in one foreign call give the bits that one batch a call gives."""

import signal
from math import inf

import numpy as np
import pytest

import runtime
from runtime.cli import main
from runtime.errors import NonFiniteError
from runtime.executors.pool import Pool
from runtime.training import Run
from tests.runtime.support import (
    bits,
    clusters,
    line,
    one_batch_a_call,
    saved_state,
    three_targets,
    write_npz,
)


@pytest.fixture
def calls(monkeypatch):
    """The batches in each call of the loop. The clock sets no limit to them."""
    counts, repeat = [], Pool.repeat

    def counting(pool, inward, *rest):
        counts.append(len(inward[0].edges) - 1)
        repeat(pool, inward, *rest)

    monkeypatch.setattr(Pool, "repeat", counting)
    monkeypatch.setattr("runtime.pace._SECONDS", inf)
    monkeypatch.setattr("runtime.scores.tally._BLOCK_BYTES", 300)
    return counts


def sentences(count):
    random = np.random.default_rng(0)
    x = [random.integers(8, size=size) for size in random.integers(1, 7, count)]
    return x, [np.where(one == 0, -100, (one * 3) % 8) for one in x]


def mostly_unlabelled(count):
    x, y = three_targets(count)
    y["label"][count // 10 :] = -100
    return x, y


def scaled(count):
    x, y = line(count)
    return 100 + 50 * x.astype(np.float64), 1000 * y


def pixels(count):
    x, y = clusters(count)
    return (x * 30 + 100).astype(np.uint8), y


def soft(count):
    x, y = clusters(count)
    return x, np.eye(3)[y] * 0.7 + 0.1


CASES = [
    ("classifier", clusters),
    ("classifier", pixels),
    ("averaging", scaled),
    ("heads", mostly_unlabelled),
    ("characters", sentences),
    ("soft", soft),
]


@pytest.mark.parametrize(("name", "samples"), CASES)
def test_runs_scores_and_predictions_keep_their_bits(fresh, calls, monkeypatch, name, samples):
    x, y = samples(403)

    def outcome():
        with runtime.load(directory := fresh(name)) as model:
            model.fit(x, y, epochs=2, valid=(x, y), save=True, progress=False)
            outputs = model.predict(x)
            named = outputs if isinstance(outputs, dict) else dict(enumerate(outputs))
            return saved_state(directory), model.evaluate(x, y), bits(named)

    together = outcome()
    assert sum(calls) > 5 * 50  # two epochs with validation, an evaluation and a prediction
    calls.clear()
    one_batch_a_call(monkeypatch)
    monkeypatch.setattr("runtime.data.converted._MOST_BYTES", 0)
    assert outcome() == together
    assert not calls


def test_a_non_finite_loss_is_found_at_its_own_batch(fresh, calls, monkeypatch):
    def outcome():
        with runtime.load(directory := fresh("linear")) as model:
            with pytest.raises(NonFiniteError, match="the loss is inf") as caught:
                model.fit(*line(800), lr=3.0, save=True, progress=False)
            return str(caught.value), saved_state(directory)

    together = outcome()
    assert max(calls) > 20
    one_batch_a_call(monkeypatch)
    assert outcome() == together


def test_a_signal_stops_a_run_after_the_current_call(fresh, calls, monkeypatch):
    def finish(directory):
        with runtime.load(directory) as model:
            model.fit(*clusters(800), save=True, progress=False)
        return saved_state(directory)

    directory, repeat = fresh("classifier"), Pool.repeat
    with monkeypatch.context() as patch:
        patch.setattr(
            Pool, "repeat", lambda *own: (signal.raise_signal(signal.SIGINT), repeat(*own))
        )
        with pytest.raises(KeyboardInterrupt):
            finish(directory)
    assert saved_state(directory)[-1]["done"] == 1 + sum(calls) < 100
    assert finish(directory) == finish(fresh("classifier"))


def test_slow_batches_have_a_call_each(load, calls, monkeypatch):
    monkeypatch.setattr("runtime.pace._SECONDS", 0)
    load("classifier").fit(*clusters(200), progress=False)
    assert not calls


def test_a_save_that_is_due_waits_for_one_batch_only(fresh, calls, monkeypatch, tmp_path):
    saved, snapshot = [], Run.snapshot
    monkeypatch.setattr(
        Run, "snapshot", lambda run: saved.append(run.position.done) or snapshot(run)
    )
    data = write_npz(tmp_path / "data.npz", line(128))
    assert (
        main(["train", str(fresh("linear")), f"--data={data}", "--epochs=1", "--save-every=0"]) == 0
    )
    assert set(saved) == set(range(17))
