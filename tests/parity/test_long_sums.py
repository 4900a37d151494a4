"""However long a sum is, it is about as accurate as float32 PyTorch's."""

import numpy as np
import pytest
import torch

import runtime
from benchmarks.twins.torch_model import TorchTwin
from benchmarks.workload import Batch, draw_batch
from compiler.elaborate import read_network
from runtime.artifact import read_learned
from runtime.executors.base import optimizer_name
from tests.parity.harness import assert_close, assert_matches_pytorch, built, spec
from tests.parity.reference import ULP, Expected
from tests.targets.c_program import Library, build_library, needs

# Inputs are 0.7 and a little noise, and weights are positive, so rounding errors add up.
# fmt: off
CASES = {
    "group_norm": spec("x: f32[4, 160000]", "group_norm(4)", batch=1),
    "group_norm_of_an_image": spec("x: f32[8, 400, 400]", "conv2d(8, 1, groups=8); group_norm(2)", batch=1),  # noqa: E501
    "batch_norm": spec("x: f32[2, 3, 50000]", "conv2d(3, 1); batch_norm", batch=2),
    "layer_norm": spec("x: f32[200000]", "a: layer_norm; b: rms_norm <- x; add <- a, b", batch=2),
    "global_avg_pool": spec("x: f32[2, 960000]", "global_avg_pool; dense(2)", batch=1),
    "means": spec("x: f32[100000, 2, 3]", "dense(3); mean(0)", batch=2),
    "average_pools": spec("x: f32[1, 120000]", "conv1d(2, 1); avg_pool1d(100000, stride=200)", batch=1),  # noqa: E501
    "softmax": spec("x: f32[1]", "dense(300000); softmax", batch=2, loss="cross_entropy(label_smoothing=0.5)"),  # noqa: E501
    "many_rows": spec("x: f32[100000, 3]", "dense(17); dense(2)", batch=4),
    "many_pixels": spec("x: f32[2, 300, 500]", "conv2d(3, 3); conv2d(3, 2, groups=3)", batch=2),
    "many_inputs": spec("x: f32[300000]", "dense(3)", batch=2, clip_norm=1),
    "broadcast_gradients": spec("x: f32[2, 200000]", "global_avg_pool; dense(2); gate: reshape([2, 1]); mul <- x, gate", batch=2),  # noqa: E501
    "embedding": spec("x: i32[100000]", "embedding(2, 3)", batch=2),
    "attention": spec("x: f32[6000, 2]", "attention(1)", batch=1),
}
# fmt: on
# After one step, the momentum is the clipped gradient.
MOMENTUM = {"optimizer": "sgd(momentum=0.5)"}


def pytorch_results(network, parameters, batch, dtype):
    def tensor(array):
        return torch.tensor(array, dtype=dtype if array.dtype.kind == "f" else None)

    twin, x = TorchTwin(network).to(dtype), tensor(batch.inputs["x"])
    twin.load(parameters)
    output = twin.eval()(x)
    loss = twin.train().loss(x, tensor(batch.target))
    loss.backward()
    if limit := network.training.clip_norm:
        torch.nn.utils.clip_grad_norm_(twin.parameters(), limit)
    gradients = {name: parameter.grad for name, parameter in twin.named_parameters()}
    results = {"output": output, "loss": loss, **gradients}
    return {name: value.detach().double().numpy() for name, value in results.items()}


def native_results(artifact, parameters, batch, shape):
    with runtime.load(artifact) as model:
        model.set_params(parameters)
        results = {"output": model.predict(batch.inputs), "loss": model.step(*batch)}
        return results, read_learned(model.save()).optimizer


def c_results(artifact, parameters, batch, shape):
    library = Library(artifact, build_library(artifact, artifact.parent / "model.so"))
    library["init"]()
    for name, values in parameters.items():
        library.set(name, values)
    results = {"output": library.predict(batch, shape), "loss": library.loss("step", batch)}
    return results, library.state()


@pytest.mark.parametrize("target", ["native", pytest.param("c", marks=needs("gcc"))])
@pytest.mark.parametrize("case", CASES)
def test_long_sums(case, target):
    network, rng = read_network(CASES[case]), np.random.default_rng(0)

    def near(value, shape):
        return (value + 0.001 * rng.standard_normal(shape)).astype(np.float32)

    inputs, wanted = draw_batch(network, rng, network.training.batch, {})
    x = inputs["x"]
    batch = Batch(
        {"x": near(0.7, x.shape) if x.dtype.kind == "f" else x},
        near(-3, wanted.shape) if wanted.dtype.kind == "f" else wanted,
    )
    parameters = {name: near(0.3, it.shape) for name, it in network.parameters.items()}
    exact, rounded = (
        pytorch_results(network, parameters, batch, dtype)
        for dtype in (torch.float64, torch.float32)
    )
    with built(CASES[case], target=target, overrides=MOMENTUM) as artifact:
        run = c_results if target == "c" else native_results
        actual, state = run(artifact, parameters, batch, exact["output"].shape)
    actual |= {name: state[optimizer_name("momentum_buffer", name)] for name in network.trained}
    expected = {
        name: Expected(value, 4 * peak(rounded[name] - value) + 8 * ULP * peak(value))
        for name, value in exact.items()
    }
    shaped = {name: np.reshape(value, exact[name].shape) for name, value in actual.items()}
    assert_close(shaped, expected, case)


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("x: f32[2, ..700, 3, 5]", "dense(9); layer_norm; mean(1); dense(2)"),
        ("x: f32[300, ..40, 9]", "conv2d(2, 3, padding=1); conv2d(260, 1); conv2d(3, 3, stride=2)"),
        ("x: f32[..2100, 4]", "attention(2, causal=true)"),
    ],
)
def test_long_sums_of_varying_length(inputs, body):
    assert_matches_pytorch(spec(inputs, body, batch=2), executor="debug", threads=3)


def peak(array):
    return np.abs(array).max()
