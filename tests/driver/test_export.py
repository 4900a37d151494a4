import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import runtime
from benchmarks.twins.torch_model import TorchTwin
from benchmarks.workload import sized
from compiler.cli import main
from compiler.elaborate import read_network
from compiler.export import to_onnx
from compiler.layers import LAYERS
from compiler.layers.parameters import Constant
from compiler.package.initial import initial_parameters
from tests.driver.support import ROOT, samples
from tests.parity import cases
from tests.parity.harness import spec

SPECS = {
    **cases.LAYERS,
    **{name: text for name, text in cases.FROZEN.items() if "adapter" in name},
    **{path.name: path.read_text() for path in sorted((ROOT / "specs").glob("*.tvmnet"))},
    "dropout": spec("x: f32[5]", "dense(3); dropout(0.5)"),
    "no_layers": "model m { input output: f32[5]; repeat 0 { relu } }",
    "unused_values": spec("x: f32[5]; unused: f32[..3]", "dense(4); dense(2) <- x"),
    "scalar_samples": spec(
        "x: f32[5]", "a: mean(0); normalize(1, 2); b: flatten; add <- a, b, x; dense(2)"
    ),
    "rearranged_tokens": spec("x: i32[..4, 2]", "transpose([1, 0]); last; embedding(5, 3)"),
    "reshape_of_two_varying_axes": spec(
        "x: f32[3, ..9, ..8]", "a: conv2d(4, 2, stride=2); reshape([2, dim(a, 1), 2, dim(a, 2)])"
    ),
}


def open_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)


def draw(one, count, lengths, rng):
    shape = (count, *sized(one.shape, lengths))
    if one.dtype == "int32":
        return rng.integers(one.index_limit, size=shape, dtype=np.int32)
    return rng.standard_normal(shape, np.float32)


def test_the_specs_use_every_layer():
    used = {node.layer.name for text in SPECS.values() for node in read_network(text).nodes}
    assert used >= LAYERS.keys()


@pytest.mark.filterwarnings("ignore:Using padding=.same.")
@pytest.mark.parametrize("name", SPECS)
def test_onnx_runtime_computes_what_pytorch_does(name):
    network, rng = read_network(SPECS[name]), np.random.default_rng(0)
    parameters = initial_parameters(network)
    for key, parameter in network.parameters.items():
        if isinstance(parameter.initial, Constant):  # ones and zeros would hide a mix-up
            parameters[key] += rng.uniform(-0.3, 0.3, parameter.shape).astype(np.float32)
    model = to_onnx(network, parameters)
    onnx.checker.check_model(model, full_check=True)
    session, twin = open_session(model.SerializeToString()), TorchTwin(network)
    twin.load(parameters)
    twin.double().eval()
    torch.set_num_threads(1)  # idle threads spin, which is slow on a busy machine

    for count, lengths in ((2, {}), (1, network.least_lengths)):
        inputs = {one.name: draw(one, count, lengths, rng) for one in network.inputs}
        tensors = [torch.from_numpy(array) for array in inputs.values()]
        with torch.no_grad():
            outputs = twin(*(one.double() if one.is_floating_point() else one for one in tensors))
        outputs = outputs.values() if isinstance(outputs, dict) else [outputs]
        for actual, expected in zip(session.run(None, inputs), outputs, strict=True):
            assert actual.shape == expected.shape
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * expected.abs().max())


def test_an_exported_artifact_reproduces_predict(trained):
    assert main(["export", str(trained)]) == 0
    x = samples()[0]
    (actual,) = open_session("tiny.onnx").run(["output"], {"x": x})
    np.testing.assert_allclose(actual, runtime.load(trained).predict(x), atol=1e-5)
