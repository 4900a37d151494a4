"""The GPU's kernels give PyTorch's numbers when PoCL runs them on the CPU."""

import numpy as np
import pytest

import compiler
import runtime
from benchmarks.workload import draw_batch
from compiler.elaborate import read_network
from tests.gpu.cases import CASES, LARGE, QUICK, thorough
from tests.gpu.opencl import OpenClDevice
from tests.parity.harness import assert_matches_pytorch, built, spec

pytestmark = pytest.mark.usefixtures("on_pocl")


@pytest.mark.parametrize("capability", [90, 89], ids=["tensor_cores", "ordinary_cores"])
@pytest.mark.parametrize("name", [*QUICK, *thorough(CASES.keys() - QUICK.keys())])
def test_a_case_matches_pytorch(name, capability, monkeypatch):
    if name in LARGE:
        pytest.skip("too large to emulate: it runs on a GPU")
    monkeypatch.setattr(OpenClDevice, "capability", capability)
    assert_matches_pytorch(CASES[name], target="cuda")


def test_a_run_moves_from_the_cpu_to_the_gpu_with_its_state_and_dropout_masks(tmp_path):
    text = spec("x: f32[5]", "dense(7); dropout(0.5)", optimizer="adam(lr=0.1)")
    batch = draw_batch(read_network(text), np.random.default_rng(0), 5, {})
    with built(text) as artifact, runtime.load(artifact) as on_cpu:
        on_cpu.step(*batch)
        on_cpu.save()
        with runtime.load(
            compiler.build(artifact, tmp_path / "moved", target="cuda-sm90")
        ) as moved:
            assert moved.step(*batch) == pytest.approx(on_cpu.step(*batch), rel=1e-5)
            for name, expected in on_cpu.get_params().items():
                np.testing.assert_allclose(moved.get_params()[name], expected, atol=1e-6)
