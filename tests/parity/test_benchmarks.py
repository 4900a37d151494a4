"""The benchmarks give every contender the same work, and count its arithmetic rightly."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.contest import ROOT
from benchmarks.twins.torch_model import TorchTwin
from benchmarks.workload import draw_batch, forward_flops, step_flops
from compiler.elaborate import read_network
from tests.parity import cases
from tests.parity.harness import spec


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("command", "peer"), [("step", "eager-nhwc"), ("predict", "onnxruntime")])
def test_contenders_agree_on_their_first_result(tmp_path, command, peer):
    pytest.importorskip("tabulate")
    source, figures = tmp_path / "case.tvmnet", tmp_path / "figures.json"
    source.write_text(cases.LAYERS["conv2d"])
    options = ["--only", f"tvmnet,{peer}", "--set=batch=2", "--cold", "--seconds=0", "--rounds=1"]
    subprocess.run(
        [sys.executable, "-m", f"benchmarks.{command}", source, *options, "--json", figures],
        cwd=ROOT,
        check=True,
    )
    models = json.loads(figures.read_text())["models"]
    assert len(models) == {"step": 1, "predict": 2}[command]
    for model in models.values():
        assert model["tvmnet"]["first_result"] == pytest.approx(model[peer]["first_result"], 1e-5)


@pytest.mark.parametrize("name", ["dense_on_last_axis", "conv2d_geometry", "only_the_first_layer"])
def test_arithmetic_is_counted_as_pytorch_counts_it(name):
    network = read_network((cases.LAYERS | cases.FROZEN)[name])
    twin, batch = TorchTwin(network), draw_batch(network, np.random.default_rng(0), 1, {})
    with FlopCounterMode(display=False) as counter:
        output = twin(*map(torch.from_numpy, batch.inputs.values()))
        assert counter.get_total_flops() == forward_flops(network)
        output.sum().backward()
    assert counter.get_total_flops() == step_flops(network)


def test_every_benchmark_spec_is_valid():
    paths = list((ROOT / "benchmarks" / "specs").rglob("*.tvmnet"))
    assert paths
    for path in paths:
        assert read_network(path.read_text(), path.name).name == path.stem


def test_pytorch_keeps_no_batch_norms_result_and_rectifies_it_in_place():
    twin = TorchTwin(read_network(spec("x: f32[4]", "dense(3); batch_norm; relu; dense(2)")))
    assert twin.layers[2].inplace
    assert twin.learning[2].dropped == [twin.first_slot + 1]
