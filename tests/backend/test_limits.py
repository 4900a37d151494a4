"""What `check` accepts builds: deep models, wide ones, and the largest sizes."""

import tracemalloc

import numpy as np
import pytest

import runtime
from compiler.diagnostics import SpecError
from compiler.elaborate import read_network
from compiler.optimise.printing import show_kernels
from compiler.package.metadata import describe
from compiler.pipeline import compile_network
from compiler.targets import resolve
from tests.backend.support import MIB, pipeline
from tests.parity import cases
from tests.parity.harness import assert_matches_pytorch, built, spec


def test_a_chain_too_deep_for_one_pass_of_gradient():
    with built(spec("x: f32[1]", "dense(1); repeat 4000 { relu }")) as artifact:
        model = runtime.load(artifact)
        model.set_params({"0.weight": np.float32([[2]]), "0.bias": np.float32([1])})
        gradients = model.gradients(np.float32([[3]]), np.float32([[5]]))
    assert (gradients["0.weight"].item(), gradients["0.bias"].item()) == (12, 4)


@pytest.mark.parametrize(
    "case",
    ["batch_norm", "lstm", "shared_values", "broadcasts", "several_inputs", "biases_and_one_norm"],
)
@pytest.mark.parametrize("size", [1, 7])
def test_cutting_the_function_into_pieces_changes_no_kernel(case, size, monkeypatch):
    def kernels(bindings):
        monkeypatch.setattr("compiler.lower.differentiate._BINDINGS_IN_PIECE", bindings)
        return show_kernels(pipeline((cases.LAYERS | cases.FROZEN)[case]).scheduled)

    assert kernels(size) == kernels(10**6)


@pytest.mark.parametrize("executor", ["debug", "vm"])
def test_more_kernels_than_one_function_calls(executor):
    text = spec("x: f32[3]", "repeat 20 { residual { dense(3); tanh } }", optimizer="sgd(lr=1e-4)")
    assert_matches_pytorch(text, executor=executor)


def test_a_join_of_many_sources():
    sources = ", ".join(["a", "x", "b"] * 12)
    assert_matches_pytorch(spec("x: f32[2]", f"a: dense(3); b: tanh; concat <- {sources}"))


def test_long_strides():
    body = (
        "conv1d(2, 1); conv1d(2, 9000, stride=8000, padding=77); conv1d(3, 2, 21, 30, dilation=6)"
    )
    assert_matches_pytorch(spec("x: f32[1, 25000]", body, batch=2), executor="debug")


def test_attention_is_limited_by_its_scores_only_where_they_are_stored():
    text = spec("x: f32[8192, 64]", "attention(8)", batch=4)
    assert pipeline(text).program.memory["total"] < 200 * MIB
    with pytest.raises(SpecError, match="on a GPU, `attention` stores its scores"):
        _ = pipeline(text, "cuda-sm80").program


def test_too_much_working_memory_is_an_error_at_the_layer():
    with pytest.raises(SpecError, match=r"(?s)`lstm` needs more working memory.*:3:3"):
        _ = pipeline(spec("x: f32[4, 2]", "lstm(23000)")).program


def test_compiling_allocates_nothing_for_the_parameters():
    network = read_network(spec("x: f32[46000]", "dense(46000)"))
    tracemalloc.start()
    try:
        compiled = compile_network(network, describe(network), resolve("x86-64-v3"), "static")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 50 * MIB < 8000 * MIB < compiled.memory["params"]
