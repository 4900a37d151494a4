"""Data-parallel training, with every rank on this machine and talking through shared memory."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import asdict
from functools import cache
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import compiler
from benchmarks.ranks import LAUNCHER, launch
from runtime.artifact import ArtifactWriter, read_learned, read_meta
from runtime.cli import main
from runtime.data.dataset import Share
from tests.runtime import test_lengths as lengths
from tests.runtime.support import SPECS, clusters, line, saved_state, three_targets, write_npz

needs_mpi = pytest.mark.skipif(
    not (find_spec("mpi4py") and LAUNCHER.exists()), reason="needs mpi4py and mpich from PyPI"
)
SPECS = SPECS | {
    "sequences": lengths.SPECS["tagger"],
    "sequences by a formula": lengths.SPECS["formula"],
    "tagger": """
        model tagger { input x: f32[2, 5, 5]; conv2d(5, 3, padding=1); tanh; conv2d(3, 1) }
        train {
          batch = 5; loss = cross_entropy(axis=0, ignore_index=9); accumulate = 2; clip_norm = 0.1
          optimizer = sgd(lr=0.5, momentum=0.9)
        }
    """,
    "fronted": """
        model fronted {
          input x: f32[32, 16, 16]; conv2d(32, 3); relu; global_avg_pool; head: dense(2)
        }
        train { batch = 4; loss = mse; optimizer = sgd(lr=0.1); update = ["head.*"] }
    """,
    "dropping": """
        model dropping { input x: f32[64]; dense(64); dropout(0.5) }
        train { batch = 2; loss = mse; optimizer = sgd(lr=1) }
    """,
}


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("mpi"), count()

    @cache
    def built(name):
        (folder / f"{name}.tvmnet").write_text(SPECS[name])
        return compiler.build(folder / f"{name}.tvmnet", out=folder / name)

    return lambda name: shutil.copytree(built(name), folder / f"{name}{next(numbers)}")


@pytest.fixture(autouse=True)
def ranks_that_sleep_as_they_wait(monkeypatch):
    """There may be more ranks than free cores."""
    monkeypatch.setenv("MPIR_CVAR_CH4_PROGRESS_THROTTLE", "1")
    monkeypatch.setenv("MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT", "100")


def start(ranks, directory, *options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return launch(ranks, ["-m", "runtime", "train", directory, *options], **pipes)


def finish(process):
    try:
        out, err = process.communicate(timeout=60)
    finally:
        process.terminate()
    return process.returncode, out, err


def train(ranks, directory, *options):
    status, out, err = finish(start(ranks, directory, *options))
    assert status == 0, err
    return out


def assert_same_training(together, alone):
    ours, theirs = read_learned(together), read_learned(alone)
    assert asdict(ours.counters) == pytest.approx(asdict(theirs.counters))
    for kind in ("parameters", "averages", "optimizer", "gradients"):
        assert getattr(ours, kind).keys() == getattr(theirs, kind).keys()
        for name, tensor in getattr(theirs, kind).items():
            np.testing.assert_allclose(getattr(ours, kind)[name], tensor, rtol=1e-4, atol=1e-6)
    for own, other in zip(ours.history, theirs.history, strict=True):
        assert {**own, "seconds": 0} == pytest.approx({**other, "seconds": 0}, rel=1e-5)


@pytest.mark.parametrize("least", [1, 2])
def test_shares_cover_a_batch_once_and_evenly(least):
    for ranks in range(1, 7):
        for samples in range(1, 20):
            parts = [range(samples)[Share(rank, ranks, least).of(samples)] for rank in range(ranks)]
            sizes = [len(part) for part in parts if part]
            assert [index for part in parts for index in part] == list(range(samples))
            assert len(sizes) == max(1, min(ranks, samples // least))
            assert max(sizes) - min(sizes) <= 1
            assert len(parts[0]) == max(sizes) and min(sizes) >= min(least, samples)


@needs_mpi
def test_two_ranks_match_one_process_when_one_gets_none_of_the_last_batch(fresh, tmp_path, capsys):
    options = ["--data", write_npz(tmp_path / "train.npz", line(25)), "--epochs", "3", "--json"]
    options += ["--valid", write_npz(tmp_path / "valid.npz", line(11, seed=1)), "--patience", "2"]
    together, alone = fresh("linear"), fresh("linear")
    scores = json.loads(train(2, together, *options))
    assert main(["train", str(alone), *options]) == 0
    assert scores == pytest.approx(json.loads(capsys.readouterr().out), rel=1e-5)
    assert_same_training(together, alone)


@needs_mpi
@pytest.mark.parametrize("name", ["sequences", "sequences by a formula"])
def test_samples_of_different_lengths_weigh_by_their_positions(fresh, tmp_path, name):
    pairs = zip(*lengths.tagged(13), strict=True)
    samples = ({"ids": ids.tolist(), "y": tags.tolist()} for ids, tags in pairs)
    options = ["--data", lengths.lines(tmp_path / "a.jsonl", *samples), "--epochs", "2"]
    together, alone = fresh(name), fresh(name)
    train(2, together, *options)
    assert main(["train", str(alone), *options]) == 0
    assert_same_training(together, alone)


@needs_mpi
def test_each_rank_keeps_the_frozen_fronts_results_that_it_meets(fresh, tmp_path):
    x = np.random.default_rng(0).normal(size=(9, 32, 16, 16)).astype(np.float32)
    data = write_npz(tmp_path / "data.npz", (x, x[:, 0, 0, :2]))
    options = ["--data", data, "--valid", data, "--epochs", "3"]
    together, alone = fresh("fronted"), fresh("fronted")
    status, _, err = finish(start(2, together, *options))
    assert status == 0 and "results for 5 training and 5 validation samples" in err, err
    assert main(["train", str(alone), *options]) == 0
    assert_same_training(together, alone)


@needs_mpi
def test_each_rank_cuts_its_share_into_pieces(fresh, tmp_path):
    pairs = zip(*lengths.tagged(13), strict=True)
    samples = ({"ids": ids.tolist(), "y": tags.tolist()} for ids, tags in pairs)
    options = ["--data", lengths.lines(tmp_path / "a.jsonl", *samples), "--epochs", "2"]
    alone = fresh("sequences by a formula")
    memory = read_meta(alone)["memory"]
    budget = memory["total"] + memory["params"] - memory["arena"] * 3 // 4
    together = compiler.build(alone, tmp_path / "cut", memory=budget)
    assert read_meta(together)["report"]["pieces"][0]["lengths"]["ids_length"] < 14
    train(2, together, *options)
    assert main(["train", str(alone), *options]) == 0
    assert_same_training(together, alone)


@needs_mpi
def test_ignored_targets_accumulation_clipping_and_augmentation_match(fresh, tmp_path):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(12, 2, 5, 5)), random.integers(3, size=(12, 5, 5))
    y[random.random(y.shape) < np.linspace(0, 1.5, 12)[:, None, None]] = 9
    options = ["--data", write_npz(tmp_path / "data.npz", (x, y)), "--flip", "--crop", "1"]
    together, alone = fresh("tagger"), fresh("tagger")
    # The first run ends between two updates, so the second starts from saved gradients.
    for epochs, ranks in (("1", 2), ("2", 3)):
        train(ranks, together, *options, "--epochs", epochs)
        assert main(["train", str(alone), *options, "--epochs", epochs]) == 0
        assert read_learned(together).gradients
        assert_same_training(together, alone)


@needs_mpi
@pytest.mark.parametrize("name", ["heads", "balanced", "coder", "spanning", "averaging"])
def test_loss_formulas_class_weights_run_lengths_and_averages_match(fresh, tmp_path, name):
    x, y = three_targets(33)
    y["label"][::2] = y["label"][1::4] = -100  # so that some shares, and batches, have no label
    samples = {"coder": (x.clip(0, 1), {}), "spanning": line(33), "averaging": line(33)}
    options = ["--data", write_npz(tmp_path / "d.npz", samples.get(name, (x, y)))]
    options += ["--valid-fraction", "0.25", "--epochs", "3"]
    together, alone = fresh(name), fresh(name)
    train(2, together, *options)
    assert main(["train", str(alone), *options]) == 0
    assert_same_training(together, alone)


@needs_mpi
def test_each_rank_draws_its_own_dropout_masks(fresh, tmp_path):
    directory = fresh("dropping")
    before = read_learned(directory).parameters["0.bias"]
    train(2, directory, "--data", write_npz(tmp_path / "d.npz", np.ones((2, 2, 64))), "--steps=1")
    # One mask for both samples would leave about 32 outputs without a gradient, and two about 16.
    assert 6 <= np.sum(read_learned(directory).parameters["0.bias"] == before) <= 23


def rank_processes(launcher):
    return list(map(int, Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()))


@needs_mpi
def test_a_signal_or_a_dead_rank_ends_the_job_and_the_run_resumes_exactly(fresh, tmp_path):
    # The last batch of three would leave batch norm one sample if it were split.
    options = ["--data", write_npz(tmp_path / "d.npz", clusters(36)), "--valid-fraction", "0.25"]
    options += ["--epochs", "10"]
    undisturbed, directory = fresh("classifier"), fresh("classifier")
    train(2, undisturbed, *options)
    for number in (signal.SIGTERM, signal.SIGKILL):
        job = start(2, directory, *options, "--save-every=0")
        ranks = next(rank_processes(job.pid) for text in job.stderr if text.startswith("epoch"))
        os.kill(ranks[1], number)
        _, _, err = finish(job)
        assert not any(Path(f"/proc/{rank}").exists() for rank in ranks)
        assert ("the same command finishes the run" in err) == (number == signal.SIGTERM)
        assert read_learned(directory).run["done"] > 0
    train(2, directory, *options)
    assert saved_state(directory) == saved_state(undisturbed)


@needs_mpi
def test_a_non_finite_step_stops_every_rank_where_it_stops_one_process(fresh, tmp_path, capsys):
    x, y = line(40)
    x[17] = 1e30
    options = ["--data", write_npz(tmp_path / "data.npz", (x, y))]
    together, alone = fresh("linear"), fresh("linear")
    for directory in (together, alone):
        # A first training would scale that sample down.
        assert (
            main(["train", str(directory), "--data", write_npz(tmp_path / "first.npz", line(8))])
            == 0
        )
    status, _, err = finish(start(2, together, *options))
    assert status == main(["train", str(alone), *options]) == 2
    (step,) = re.findall(r"non-finite at step \d+", capsys.readouterr().err)
    assert err.count(step) == 1
    assert_same_training(together, alone)


@needs_mpi
def test_an_error_on_one_rank_stops_all_with_one_message(fresh, tmp_path):
    directory = fresh("linear")
    with ArtifactWriter(directory):
        status, _, err = finish(
            start(2, directory, "--data", write_npz(tmp_path / "d.npz", line(9)))
        )
    assert status == 2
    assert (
        err == f"error: {directory} is locked: another writer is training, building or saving it\n"
    )


@needs_mpi
def test_an_error_in_the_middle_of_one_ranks_batch_ends_the_job(fresh, tmp_path):
    fault = (
        "from runtime.engine import Engine\n"
        "from runtime.errors import UserError\n"
        "def fail(*_): raise UserError('an unreadable sample')\n"
        "Engine._backward = fail\n"
        "import runtime.__main__"
    )
    directory, options = fresh("linear"), ["--data", write_npz(tmp_path / "d.npz", line(9))]
    other = [":", "-n", "1", sys.executable, "-c", fault, "train", directory, *options]
    status, _, err = finish(start(1, directory, *options, *other))
    assert status == 2
    assert "error: an unreadable sample" in err


@needs_mpi
def test_ranks_with_different_data_are_refused(fresh, tmp_path):
    directory = fresh("linear")
    first, second = (write_npz(tmp_path / f"{seed}.npz", line(9, seed)) for seed in range(2))
    other = [":", "-n", "1", sys.executable, "-m", "runtime", "train", directory, "--data", second]
    status, _, err = finish(start(1, directory, "--data", first, *other))
    assert (status, err) == (2, "error: rank 1: not the same data as rank 0 was given\n")


@needs_mpi
def test_ranks_divide_the_cores():
    # In one write, or the ranks' digits may interleave.
    both = "f'{Ranks().threads()} {launched_ranks().threads()} '"
    code = f"from runtime.parallel import *; print({both}, end='')"
    _, out, _ = finish(launch(2, ["-c", code], stdout=subprocess.PIPE, text=True))
    cores, *_ = numbers = list(map(int, out.split()))
    assert numbers == [cores, max(1, cores // 2)] * 2
