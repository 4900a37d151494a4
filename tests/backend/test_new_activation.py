"""The activation that docs/architecture.md adds needs nothing but its formula."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from compiler.elaborate import read_network
from compiler.export import to_onnx
from compiler.layers import LAYERS, activation
from tests.parity.harness import built, loaded, spec

PAGE = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")


def test_it_trains_and_exports(monkeypatch):
    names = vars(activation).copy()
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    monkeypatch.setitem(LAYERS, "softsign", names["Softsign"])
    text = spec("x: f32[4]", "dense(3, bias=false); softsign")
    x, y = torch.randn(5, 7, generator=torch.Generator().manual_seed(0)).split([4, 3], 1)
    with built(text) as artifact, loaded(artifact) as model:
        parameters, gradients = model.get_params(), model.gradients(x, y)

    weight = torch.tensor(parameters["0.weight"], requires_grad=True)
    output = torch.nn.functional.softsign(x @ weight.T)
    torch.nn.functional.mse_loss(output, y).backward()
    np.testing.assert_allclose(gradients["0.weight"], weight.grad, atol=1e-6)
    exported = to_onnx(read_network(text), parameters).SerializeToString()
    (predicted,) = onnxruntime.InferenceSession(exported).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(predicted, output.detach(), atol=1e-6)
