import platform

import pytest

from compiler.elaborate import read_network
from compiler.layers import LAYERS
from compiler.training.losses import Loss
from tests.parity.generator.specs import random_spec
from tests.parity.harness import spec
from tests.parity.random_check import SPLIT, check, constructs
from tests.parity.reference import NotFinite

TARGETS = ["native", "x86-64-v3", "x86-64-v2"] if platform.machine() == "x86_64" else ["native"]


@pytest.mark.parametrize("seed", range(24))
def test_random_spec(seed):
    print(text := random_spec(seed))
    executor = "static" if seed % 4 == 3 else "debug"
    check(text, seed, TARGETS[seed % len(TARGETS)], executor, is_quick=seed % 4 == 1)


def test_the_generator_reaches_every_layer_and_loss():
    texts = map(random_spec, range(150))
    covered = set().union(*(constructs(read_network(text), text) for text in texts))
    assert covered >= {*LAYERS, *Loss.kinds(), "checkpoint", "varying length", "memory budget"}


@pytest.mark.parametrize("is_shared", [True, False])
def test_split_work_is_seen_only_where_there_is_some(is_shared, monkeypatch):
    monkeypatch.setattr("tests.parity.random_check._LEAST_SHARED_FLOPS", [0 if is_shared else 1e9])
    assert (SPLIT in check(spec("x: f32[40]", "dense(40)"), 0, is_quick=True)) == is_shared


def test_a_reference_that_is_not_finite_does_not_pass():
    with pytest.raises(NotFinite):
        check(spec("x: f32[40]", "dense(40); log"), 0, is_quick=True)
