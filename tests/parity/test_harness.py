"""The harness accepts a right model and names the tensor in a slightly wrong one."""

import numpy as np
import pytest
import torch

from benchmarks.twins.torch_model import TorchTwin
from compiler.elaborate import read_network
from tests.parity import cases
from tests.parity.harness import assert_model_matches, spec
from tests.parity.stand_in import TorchStandIn

BODY = "conv: conv2d(7, 3); norm: batch_norm{}; relu; max_pool2d(2); flatten; head: dense(3)"


def network(norm="", **settings):
    settings = {"loss": "cross_entropy", "optimizer": "adam(lr=0.01)"} | settings
    return read_network(spec("x: f32[3, 8, 8]", BODY.format(norm), **settings))


def test_accepts_float32_pytorch():
    assert_model_matches(TorchStandIn(network()), network())


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ({"norm": "(eps=2e-4)"}, "<output>"),
        ({"norm": "(momentum=0.1002)"}, "norm.running_var"),
        ({"loss": "cross_entropy(label_smoothing=1e-3)"}, "loss"),
        ({"optimizer": "adam(lr=0.010002)"}, "head.weight"),
        ({"optimizer": "adam(lr=0.01, betas=[0.9, 0.99])"}, "conv.weight"),
        ({"optimizer": "adamw(lr=0.01, weight_decay=1e-3)"}, "norm.weight"),
    ],
)
def test_notices_a_small_mistake(mistake, named):
    with pytest.raises(AssertionError, match=rf"\n +{named} \["):
        assert_model_matches(TorchStandIn(network(**mistake)), network())


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_notices_one_wrong_gradient_element(factor):
    class Faulty(TorchStandIn):
        def gradients(self, x, y):
            gradients = super().gradients(x, y)
            weight = gradients["conv.weight"]
            weight.flat[np.abs(weight).argmax()] *= factor
            return gradients

    with pytest.raises(AssertionError, match=r"gradient of conv\.weight .*: 1 of 189 wrong"):
        assert_model_matches(Faulty(network()), network())


def test_the_twin_has_the_networks_parameters():
    for text in cases.LAYERS.values():
        parsed = read_network(text)
        shapes = {name: tensor.shape for name, tensor in TorchTwin(parsed).state_dict().items()}
        assert shapes == {name: parameter.shape for name, parameter in parsed.parameters.items()}


@pytest.mark.parametrize("causal", [False, True])
def test_the_twins_attention_is_multihead_attention(causal):
    text = spec("x: f32[5, 6]", f"attention(2, causal={str(causal).lower()})")
    attention = TorchTwin(read_network(text)).layers[0]
    x = torch.randn(3, 5, 6, generator=torch.Generator().manual_seed(0))
    future = torch.ones(5, 5, dtype=torch.bool).triu(1) if causal else None
    expected, _ = torch.nn.MultiheadAttention.forward(attention, x, x, x, attn_mask=future)
    torch.testing.assert_close(attention(x), expected)


def test_the_twins_checkpoints_change_no_gradient():
    body = "a: dense(4); checkpoint { b: tanh; checkpoint { dense(4) }; c: relu; add <- a, b, c }"
    parsed, x = read_network(spec("x: f32[3]", body)), torch.ones(2, 3)
    gradients = []
    for recompute in False, True:
        torch.manual_seed(0)
        twin = TorchTwin(parsed, recompute)
        gradients.append(torch.autograd.grad(twin(x).sum(), list(twin.parameters())))
    torch.testing.assert_close(*gradients)
