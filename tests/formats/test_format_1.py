"""Artifacts that commit ee13c0a wrote give what they gave there. record.py made them."""

import platform
import tarfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import runtime
from compiler.cli import main
from runtime.artifact import read_learned, read_meta
from tests.formats.record import JOBS, TARGET, inputs, train

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="they hold x86-64 code")


@pytest.fixture(autouse=True)
def recording(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def assert_predicts_the_same(name):
    with np.load(f"{name}.npz") as recorded, runtime.load(name, threads=1) as model:
        assert_allclose(model.predict(inputs(name)), recorded["prediction"], rtol=0, atol=1e-6)


def assert_trained_the_same(name):
    learned = read_learned(name)
    assert learned.run is None
    with np.load(f"{name}.npz") as recorded:
        assert learned.parameters.keys() == recorded.keys() - {"prediction"}
        for tensor, value in learned.parameters.items():
            assert_allclose(value, recorded[tensor], rtol=0, atol=1e-6, err_msg=tensor)


@pytest.mark.parametrize("name", JOBS)
def test_it_predicts_and_trains_on_the_same(name):
    assert read_meta(name)["format_version"] == 1
    assert (read_learned(name).run is None) == (name == "finished")
    assert_predicts_the_same(name)
    assert train(name, name) == 0
    assert_trained_the_same(name)
    assert main(["revert", name]) == 0
    assert_predicts_the_same(name)


@pytest.mark.parametrize("source", ["unfinished", "unfinished.tvmnet"])
def test_built_again_it_predicts_and_trains_on_the_same(source):
    assert main(["build", source, "-o", "unfinished", "--target", TARGET]) == 0
    assert read_meta("unfinished")["format_version"] == 2
    assert_predicts_the_same("unfinished")
    assert train("unfinished", "unfinished") == 0
    assert_trained_the_same("unfinished")


def test_another_run_starts_from_the_best_weights_of_the_unfinished_one():
    before = read_learned("unfinished")
    assert not np.array_equal(before.best["best/head.bias"], before.parameters["head.bias"])
    assert main(["train", "unfinished", "--data", "table.csv", "--steps", "1", "--lr", "0"]) == 0
    after = read_learned("unfinished").parameters["head.bias"]
    assert np.array_equal(after, before.best["best/head.bias"])


def test_every_command_reads_it(capsys):
    assert main(["predict", "finished", "--data", "table.csv"]) == 0
    assert capsys.readouterr().out.startswith("prediction,p(ash),p(elm),p(oak)\n")
    for command in ("eval text --data text.txt", "sample text", "plot text", "inspect unfinished"):
        assert main(command.split()) == 0
    assert main(["export", "finished"]) == 0
    (exported,) = onnxruntime.InferenceSession("table.onnx").run(None, {"x": inputs("finished")})
    with np.load("finished.npz") as recorded:
        assert_allclose(exported, recorded["prediction"], atol=1e-5)
