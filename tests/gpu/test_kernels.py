"""The GPU's kernels give PyTorch's numbers when PoCL runs them on the CPU."""

import numpy as np
import pytest

import compiler
import runtime
from benchmarks.workload import draw_batch
from compiler.elaborate import read_network
from runtime.executors.base import OUTPUT
from tests.gpu.cases import CASES, LARGE, QUICK, RAGGED, thorough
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


def test_ragged_windows_products_and_rows_match_pytorch(monkeypatch):
    monkeypatch.setattr(OpenClDevice, "capability", 89)
    assert_matches_pytorch(RAGGED, target="cuda")


def test_one_graph_serves_every_length_and_moves_only_real_elements(monkeypatch):
    text = "model m { input x: f32[..40000]; y = x * 2 + dim(x, 0) }\ntrain { batch = 2 }"
    graphs, rng = [], np.random.default_rng(0)
    monkeypatch.setattr(OpenClDevice, "instantiate", lambda _, one: graphs.append(one) or one)
    with built(text, target="cuda") as artifact, runtime.load(artifact) as model:
        executor = model._engine.executor
        monkeypatch.setattr(OpenClDevice, "upload", None)  # the lengths travel in the graph
        # The first takes several turns of the transfer's loop.
        for lengths in [40000, 39999], [3, 7], [5, 5], [9, 1]:
            executor._view(OUTPUT)[...] = -1
            x = [rng.random(length, np.float32) for length in lengths]
            for output, sample in zip(model.predict(x), x, strict=True):
                np.testing.assert_allclose(output, sample * 2 + sample.size, rtol=1e-6)
            assert (executor._view(OUTPUT).ravel()[sum(lengths) :] == -1).all()
    assert len(graphs) == 1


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
