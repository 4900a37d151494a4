"""Every layer, loss, optimizer and schedule gives PyTorch's numbers, at every vector width."""

import platform

import pytest

from compiler.elaborate import read_network
from compiler.layers import LAYERS
from compiler.layers.functions import ARITHMETIC, COMPARISONS
from compiler.training.losses import Loss
from compiler.training.optimizers import Optimizer
from compiler.training.schedules import Schedule
from tests.parity import cases
from tests.parity.harness import assert_matches_pytorch


@pytest.mark.parametrize("name", cases.LAYERS)
def test_layers(name):
    assert_matches_pytorch(cases.LAYERS[name])


@pytest.mark.parametrize("name", cases.TRAINING)
def test_training(name):
    assert_matches_pytorch(cases.TRAINING[name])


@pytest.mark.parametrize("name", cases.FROZEN)
def test_frozen(name):
    assert_matches_pytorch(cases.FROZEN[name])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86-64 code")
@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v2"])
@pytest.mark.parametrize("name", ["conv2d_groups", "batch_norm", "attention", "lstm"])
def test_narrower_vectors(name, target):
    assert_matches_pytorch(cases.LAYERS[name], target=target, threads=3)


def test_the_cases_cover_the_language():
    networks = [read_network(text) for text in (cases.LAYERS | cases.TRAINING).values()]
    used = {node.layer.name for network in networks for node in network.all_nodes}
    assert used >= {*LAYERS, *Loss.kinds(), *ARITHMETIC, *COMPARISONS, "@", "index", "param", "dim"}
    for setting, kind in ("optimizer", Optimizer), ("schedule", Schedule):
        chosen = filter(None, (getattr(network.training, setting) for network in networks))
        assert {choice.name for choice in chosen} == kind.kinds().keys()
