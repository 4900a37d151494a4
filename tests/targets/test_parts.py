"""Under a tight budget, bands of rows and tiles of channels give what whole tensors do."""

import re
from itertools import product

import numpy as np
import pytest

import compiler
from benchmarks.workload import draw_batch
from compiler.elaborate import read_network
from compiler.pipeline import Pipeline
from compiler.plan.parts import _Entry
from runtime.artifact import read_meta
from runtime.errors import UserError
from tests.gpu.cases import thorough
from tests.parity.generator.specs import random_spec
from tests.parity.harness import loaded, spec
from tests.parity.random_check import check
from tests.targets.c_program import Library, build_library, needs

BLOCK = """
block inverted(channels, stride = 1) {
  conv2d(6 * dim(in, 0), 1, bias=false); batch_norm; relu6
  conv2d(6 * dim(in, 0), 3, stride, padding=1, groups=6 * dim(in, 0), bias=false); batch_norm; relu6
  conv2d(channels, 1, bias=false); batch_norm
}
"""
HEAD = '["head.*"]'
CASES = {
    "inverted": BLOCK
    + spec(
        "x: f32[3, 45, 20]",
        """conv2d(4, 3, 2, padding=1); relu6; residual { inverted(4) }; inverted(4, 2)
        a: inverted(8, 2); b: residual { inverted(8) }
        conv2d(70, 1); relu6; global_avg_pool; head: dense(2)""",
        'for "a.*.weight" { channels = 0.5 }',
        batch=2,
        frozen="int8",
        update='["head.*", "a.0.weight", "a.3.weight", "a.6.weight", "b.*.bias"]',
        optimizer="sgd(lr=0.05, momentum=0.9)",
    ),
    "branches": spec(
        "x: f32[2, 61, 9]",
        """conv2d(8, [4, 3], padding="same"); a: tanh
        b: conv2d(6, 3, padding=2, dilation=2, groups=2); max_pool2d(3, 1, padding=1) <- a
        c: conv2d(5, 1); concat <- b, c; d: relu; e: conv2d(8, 5, 3, padding=2)
        conv2d(8, 1, 3) <- d; f: sigmoid; mul <- e, f; avg_pool2d(3, 2, padding=1)
        conv2d(3, [2, 1], padding=[2, 0]); flatten; head: dense(2)""",
        batch=3,
        update=HEAD,
    ),
    "time": spec(
        "x: f32[1, 700]",
        """conv1d(12, 9, 2, padding=4); batch_norm; gelu
        residual { conv1d(12, 3, padding=4, dilation=4); relu }; max_pool1d(4)
        transpose([1, 0]); layer_norm; dense(40); silu; dense(2); flatten; head: dense(2)""",
        batch=2,
        update=HEAD,
    ),
    "trained": spec(  # wide enough for tiles of whole vectors to save something
        "x: f32[2, 6, 6]",
        """conv2d(202, 3, padding=1); batch_norm; relu; max_pool2d(2)
        conv2d(202, 2, groups=202); silu; conv2d(3, 2, padding=1); flatten; dense(2)""",
        batch=4,
        optimizer="sgd(lr=0.05, momentum=0.9)",
    ),
}


def least_budget(text, folder, target):
    with pytest.raises(UserError, match="cannot fit") as refusal:
        compiler.build(text, folder / "refused", target=target, memory="1")
    return int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1])


def batches(text):
    network, rng = read_network(text), np.random.default_rng(0)
    return [draw_batch(network, rng, network.batch - short, {}) for short in (0, 1, 0)]


def results_in_c(artifact, text):
    library = Library(artifact, build_library(artifact, artifact.with_suffix(".so")))
    library["init"]()
    results = {}
    for step, batch in enumerate(batches(text)):
        results[f"output {step}"] = library.predict(batch, batch.target.shape)
        results[f"loss {step}"] = library.loss("step", batch)
    return results | library.state()


def results_on_threads(artifact, text):
    results = {}
    with loaded(artifact, threads=3) as model:
        for step, batch in enumerate(batches(text)):
            results[f"output {step}"] = model.predict(batch.inputs)
            results[f"loss {step}"] = model.step(*batch)
        return results | model.get_params()


# The last is how far the budget lies from the least towards that of whole tensors.
QUICK = {("inverted", "c", 0), ("branches", "native", 1 / 16)}
RUNS = [*sorted(QUICK), *thorough({*product(CASES, ["c", "native"], [0, 1 / 16])} - QUICK)]


@needs("gcc")
@pytest.mark.parametrize("run", RUNS, ids=lambda run: "-".join(map(str, run)))
def test_parts_give_what_whole_tensors_do(run, tmp_path):
    name, target, slack = run
    text, results = CASES[name], results_in_c if target == "c" else results_on_threads
    whole = compiler.build(text, tmp_path / "whole", target=target)
    least = least_budget(text, tmp_path, target)
    budget = least + int(slack * (read_meta(whole)["memory"]["total"] - least))
    artifact = compiler.build(text, tmp_path / "parts", target=target, memory=str(budget))
    meta, actual = read_meta(artifact), results(artifact, text)
    assert meta["memory"]["total"] <= budget
    assert meta["report"]["parts"]["tile_widths" if name == "trained" else "bands"]
    for key, value in results(whole, text).items():
        np.testing.assert_allclose(actual[key], value, 1e-4, 1e-6, False, key)


@pytest.mark.parametrize("seed", [40, 80, *thorough(set(range(140)) - {40, 80})])
def test_random_specs_match_pytorch_in_the_smallest_parts(seed, monkeypatch):
    """Wherever parts lower a peak, though no budget would have needed them there."""
    fitted = Pipeline._fitted.func

    def in_smallest_parts(pipeline):
        whole = fitted(pipeline)
        entries = {
            name: _Entry(pipeline.fused[name], whole, entry.room).within(0, 0, pipeline._plan)
            for name, entry in whole.entries.items()
            if name in ("predict", "evaluate", "step", "backward")
        }
        return whole if pipeline.network.memory else whole.with_entries(entries)

    monkeypatch.setattr(Pipeline._fitted, "func", in_smallest_parts)
    check(random_spec(seed), seed, executor="static", is_quick=True)
