"""Arguments that a spec leaves out have PyTorch's values."""

from dataclasses import asdict
from inspect import signature

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import runtime
from benchmarks.twins.arguments import chosen_arguments
from compiler.elaborate import read_network
from compiler.training.losses import CrossEntropy, Huber, Nll
from compiler.training.schedules import Schedule
from tests.parity.harness import assert_matches_pytorch, built, spec
from tests.parity.test_edge_values import with_inputs


def test_twins_pass_on_no_default():
    body = "conv2d(3, 2, stride=2); max_pool2d(2); rms_norm; leaky_relu(0.2)"
    assert [
        chosen_arguments(node.layer) for node in read_network(spec("x: f32[1, 8, 8]", body)).nodes
    ] == [{"out": 3, "kernel": (2, 2), "stride": (2, 2)}, {"kernel": (2, 2)}, {}, {"slope": 0.2}]


def test_rms_norm_of_small_values():
    x = 0.003 * torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    with built("model m { input x: f32[64]; rms_norm }") as artifact:
        actual = runtime.load(artifact).predict(x.numpy())
    np.testing.assert_allclose(actual, nn.RMSNorm(64)(x).detach(), rtol=1e-6)


def test_layers_at_a_scale_where_eps_counts():
    body = (
        "a: batch_norm; b: layer_norm <- x; c: rms_norm <- x; d: group_norm(2) <- x; "
        "e: leaky_relu; f: normalize; concat <- a, b, c, d, e, f"
    )
    assert_matches_pytorch(spec("x: f32[4, 9]", body), edit=with_inputs(lambda x: x * 0.001))


def test_dropout_losses_and_schedules():
    def defaults(function):
        return {name: it.default for name, it in signature(function).parameters.items()}

    assert read_network("model m { input x: f32[1]; dropout }").output.layer.p == nn.Dropout().p
    step = Schedule.kinds()["step"](every=1)
    assert step.factor == defaults(torch.optim.lr_scheduler.StepLR)["gamma"]
    for loss, function in (
        (CrossEntropy(), functional.cross_entropy),
        (Nll(), functional.nll_loss),
        (Huber(), functional.huber_loss),
    ):
        assert asdict(loss).items() - {("axis", -1)} <= defaults(function).items()
