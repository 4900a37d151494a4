"""Many real threads give PyTorch's numbers, and who runs a task changes no bit."""

import json
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest

from benchmarks.contest import ROOT
from benchmarks.workload import draw_batch
from compiler.elaborate import read_network
from runtime.artifact import read_meta
from runtime.executors.pool import needed_bytes
from tests.parity.harness import assert_model_matches, built, loaded, spec

MODELS = {
    "images": spec(
        "x: f32[3, 20, 18]",
        "conv2d(24, 3, padding=1); batch_norm; tanh; conv2d(24, 3, 2, groups=24); "
        "conv2d(70, 1, stride=2); global_avg_pool; dense(5)",
        loss="cross_entropy",
    ),
    "texts": spec(
        "x: i32[..70]",
        "embedding(50, 32); layer_norm; attention(2, causal=true); lstm(40); dense(1300)",
        batch=3,
        loss="cross_entropy",
        clip_norm=0.5,
    ),
}


@pytest.fixture(scope="module", params=MODELS)
def case(request):
    """With tasks so small that even these kernels have several in each share."""
    text = MODELS[request.param]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("compiler.kernels.cpu.team._FLOPS_IN_TASK", 1000)
        with built(text) as artifact:
            patch.undo()
            yield artifact, read_network(text)


@pytest.mark.parametrize("threads", [3, 16, 64])
def test_many_threads_match_pytorch(case, threads):
    artifact, network = case
    with loaded(artifact, threads) as model:
        assert_model_matches(model, network)


@pytest.mark.parametrize("threads", [2, 5])
def test_one_thread_that_takes_every_task_gives_the_same_bits(case, threads):
    artifact, network = case
    batch = draw_batch(network, np.random.default_rng(0), network.batch, {})
    results, tasks = [], Counter()
    for is_alone in (False, True):
        with loaded(artifact, threads) as model:
            observed = model._engine.executor.pool.observed(lambda *task: tasks.update([task[1]]))
            with observed if is_alone else nullcontext():
                results.append(([model.step(*batch) for _ in range(3)], model.get_params()))
    stages = tasks.pop(-1)
    assert len(tasks) == threads
    assert min(tasks.values()) > stages
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("executor", ["static", "vm"])
def test_a_budget_holds_on_any_number_of_threads(executor):
    text, budget = MODELS["images"], 1_000_000
    with built(text, memory=budget, executor=executor) as artifact:
        meta = read_meta(artifact)
        program, layout = meta["program"], meta["program"]["threads"]
        assert 64 * layout["scratch"] > budget
        for threads in (3, 64):
            scratch = needed_bytes(program, threads) - layout["offset"] - threads * layout["bytes"]
            assert meta["memory"]["total"] - meta["memory"]["scratch"] + scratch <= budget
            with loaded(artifact, threads) as model:
                assert_model_matches(model, read_network(text))


def test_the_benchmark_of_many_cores_runs(tmp_path):
    pytest.importorskip("tabulate")
    source, figures = tmp_path / "case.tvmnet", tmp_path / "figures.json"
    source.write_text(spec("x: f32[64]", "dense(64)", batch=64))
    options = ["--cores=4", "--real", "--barrier=1", "--cold", "--json", figures]
    subprocess.run(
        [sys.executable, "-m", "benchmarks.cores", source, *options], cwd=ROOT, check=True
    )
    assert json.loads(figures.read_text())["models"]["case"].keys() == {"ms on 1", "4 threads"}
