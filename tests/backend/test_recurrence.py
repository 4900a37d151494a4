"""Recurrences on each kind of machine, and in crews of threads that share the units."""

import numpy as np
import pytest

from compiler.elaborate import read_network
from tests.backend.machines import assert_pairing_matches_pytorch, pairings
from tests.parity.harness import assert_model_matches, built, loaded, spec

# fmt: off
CASES = {
    "ragged": spec("x: f32[..6, 3]", "lstm(37)", batch=11),
    "stacked": spec("x: f32[4, 3]", "gru(48, bidirectional=true); lstm(9)", batch=35),
    "frozen": spec("x: f32[5, 3]", "a: dense(4); gru(21)", batch=2, update='["a.*"]'),
}
# fmt: on


@pytest.fixture
def free_barriers(monkeypatch):
    """Then even these small layers are shared out by their units."""
    monkeypatch.setattr("compiler.kernels.cpu.crews._BARRIER", -1e6)


@pytest.mark.parametrize("pairing", pairings(CASES, ["frozen on bfloat16"], "bfloat16"))
def test_a_case_matches_pytorch(pairing, free_barriers):
    assert_pairing_matches_pytorch(CASES, pairing)


def test_crews_match_pytorch_and_change_no_bit(free_barriers):
    x = [np.random.default_rng(length).normal(size=(length, 3)) for length in (2, 6, 1, 6, 3)]
    outputs = []
    with built(CASES["ragged"]) as artifact:
        for threads in (1, 3, 16, 64):
            with loaded(artifact, threads) as model:
                outputs.append(model.predict(x))
                assert_model_matches(model, read_network(CASES["ragged"]))
    np.testing.assert_equal(outputs[1:], outputs[:-1])
