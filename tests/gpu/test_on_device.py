"""Every language case on a real GPU. Without one, these are skipped."""

from pathlib import Path

import numpy as np
import pytest

import compiler
import runtime
from benchmarks.workload import draw_batch, training_of
from compiler.elaborate import read_network
from compiler.targets import Target
from tests.gpu.cases import CASES, LARGE, QUICK
from tests.parity.harness import assert_matches_pytorch

SPECS = Path(__file__).parents[2] / "specs"

pytestmark = pytest.mark.usefixtures("on_device")


@pytest.mark.parametrize("name", CASES)
def test_a_case_matches_pytorch(name):
    assert_matches_pytorch(CASES[name], target="cuda")


@pytest.mark.parametrize("name", [*QUICK, "large_tiles", "many_pixels", "long_attention"])
def test_a_case_matches_pytorch_without_tensor_cores(name, monkeypatch):
    monkeypatch.setattr(Target, "has_fast_tf32", False)
    assert_matches_pytorch((QUICK | LARGE)[name], target="cuda")


@pytest.mark.parametrize("name", ["lenet", "resnet8", "dscnn", "gpt"])
def test_a_rerun_gives_the_same_bits(name, tmp_path):
    path = SPECS / f"{name}.tvmnet"
    network, rng = read_network(path.read_text()), np.random.default_rng(0)
    batches = [draw_batch(network, rng, training_of(network).batch, {}) for _ in range(20)]
    artifact = compiler.build(path, tmp_path / name, target="cuda")
    with runtime.load(artifact) as first, runtime.load(artifact) as second:
        assert [first.step(*one) for one in batches] == [second.step(*one) for one in batches]
        np.testing.assert_equal(first.get_params(), second.get_params())
