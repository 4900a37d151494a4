"""Long sums and variances are as accurate as float32 PyTorch's, with little float64 work."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import runtime
from compiler.elaborate import read_network
from compiler.pipeline import emit
from compiler.targets import TARGETS
from tests.parity.harness import built, spec

ULP = 2.0**-23


def noisy(shape, mean, spread):
    return np.random.default_rng(0).normal(mean, spread, shape).astype(np.float32)


def assert_as_accurate_as_pytorch(actual, function, x, rounding):
    """`rounding` is what float32 may cost even a method that sums exactly."""
    exact = function(torch.from_numpy(x).double()).numpy()
    theirs = np.abs(function(torch.from_numpy(x)).numpy() - exact).max()
    assert np.abs(actual.reshape(exact.shape) - exact).max() <= max(theirs, rounding)


@pytest.mark.parametrize(("mean", "spread"), [(1000, 0.1), (0.7, 0.001)])
@pytest.mark.parametrize("before", ["", "c: conv1d(4, 1, bias=false);"], ids=["alone", "conv"])
def test_batch_statistics_of_160_000_values(on_either, before, mean, spread):
    # With 21 significant bits, a value passes through a product with 1 unchanged.
    x = (noisy((8, 4, 20_000), mean, spread).view(np.int32) & -8).view(np.float32)
    body = f"{before} n: batch_norm(momentum=1); global_avg_pool"
    text = spec("x: f32[4, 20000]", body, batch=8, update='["n.*"]')
    with built(text, target="cuda") as artifact, runtime.load(artifact) as model:
        if before:
            model.set_params({"c.weight": np.eye(4, dtype=np.float32)[..., None]})
        model.step(x, np.zeros((8, 4), np.float32))
        state = model.get_params()
    means, variances = state["n.running_mean"], state["n.running_var"]
    assert_as_accurate_as_pytorch(means, lambda x: x.mean((0, 2)), x, ULP * mean)
    # The blocks' sums of squares are float64, and hold the mean's square too.
    rounding = 4 * ULP * spread**2 + 2.0**-50 * mean**2
    assert_as_accurate_as_pytorch(variances, lambda x: x.var((0, 2)), x, rounding)


# A normalised value moves by an error in the mean, over the deviation with its epsilon.
NORMALISED = 0.7 * ULP / (0.001**2 + 1e-5) ** 0.5


@pytest.mark.parametrize(
    ("shape", "body", "function", "rounding"),
    [
        ([4, 160_000], "group_norm(4)", lambda x: functional.group_norm(x, 4), NORMALISED),
        ([2, 960_000], "global_avg_pool", lambda x: x.mean(-1), 2 * ULP),
        ([960_000], "layer_norm", lambda x: functional.layer_norm(x, [960_000]), NORMALISED),
        ([960_000], "softmax", lambda x: x.softmax(-1), 4 * ULP / 960_000),
    ],
    ids=["group_norm", "global_avg_pool", "layer_norm", "softmax"],
)
def test_long_reductions(on_either, shape, body, function, rounding):
    x = noisy((1, *shape), 0.7, 0.001)
    text = f"model long {{ input x: f32{shape}; {body} }}"
    with built(text, target="cuda") as artifact, runtime.load(artifact) as model:
        assert_as_accurate_as_pytorch(model.predict(x), function, x, rounding)


def test_an_infinite_term_makes_a_long_sum_infinite(on_either):
    x = noisy((1, 1, 100_000), 0.7, 0.001)
    x[0, 0, 5] = np.inf
    text = "model long { input x: f32[1, 100000]; global_avg_pool }"
    with built(text, target="cuda") as artifact, runtime.load(artifact) as model:
        assert model.predict(x).item() == np.inf


def test_float64_work_starts_only_after_a_block_has_summed_its_elements():
    network = read_network(spec("x: f32[16, 40, 40]", "conv2d(16, 3); batch_norm", batch=32))
    kernels = emit(network, TARGETS["cuda-sm89"], "llvm").split("__global__")
    summing = [kernel for kernel in kernels if "partials[" in kernel and "columns_ptr" in kernel]
    assert len(summing) >= 3
    for kernel in summing:
        # The first read of the shared memory in which a block's warps leave their sums.
        before, _, after = kernel.partition("= columns_ptr[")
        assert "(double)" in after and "(double)" not in before
