"""Shapes, parameters, defaults and refusals, against hand-built PyTorch modules."""

import dataclasses
import random

import pytest
import torch
from torch import nn

from compiler.diagnostics import SpecError
from compiler.elaborate import read_network
from compiler.layers.parameters import Constant, Normal, Uniform
from compiler.training.optimizers import Optimizer

IMAGE, SEQUENCE = [48, 9, 11], [5, 96]
MODULES = {
    "dense(80)": (SEQUENCE, lambda: nn.Linear(96, 80)),
    "dense(80, bias=false)": (IMAGE, lambda: nn.Linear(11, 80, bias=False)),
    "conv1d(70, 3, groups=5)": (SEQUENCE, lambda: nn.Conv1d(5, 70, 3, groups=5)),
    "conv2d(64, [3, 2], groups=4)": (IMAGE, lambda: nn.Conv2d(48, 64, (3, 2), groups=4)),
    "conv_transpose2d(96, 3, 2, groups=2)": (
        IMAGE,
        lambda: nn.ConvTranspose2d(48, 96, 3, 2, groups=2),
    ),
    "batch_norm": (IMAGE, lambda: nn.BatchNorm2d(48)),
    "layer_norm": (SEQUENCE, lambda: nn.LayerNorm(96)),
    "rms_norm": (SEQUENCE, lambda: nn.RMSNorm(96)),
    "group_norm(4)": (IMAGE, lambda: nn.GroupNorm(4, 48)),
    "embedding(100, 64)": (SEQUENCE, lambda: nn.Embedding(100, 64)),
    "lstm(32)": (SEQUENCE, lambda: nn.LSTM(96, 32, batch_first=True)),
    "gru(32, 2, true)": (SEQUENCE, lambda: nn.GRU(96, 32, 2, bidirectional=True, batch_first=True)),
    "attention(4)": (SEQUENCE, lambda: nn.MultiheadAttention(96, 4, batch_first=True)),
    "upsample(3)": (IMAGE, lambda: nn.Upsample(scale_factor=3)),
    "flatten": (IMAGE, nn.Flatten),
}


def node_of(call, shape, dtype="f32"):
    return read_network(f"model m {{ input x: {dtype}{shape}; {call} }}").output


def output_shape(module, sample):
    output = module(*[sample[None]] * (3 if isinstance(module, nn.MultiheadAttention) else 1))
    return tuple((output[0] if isinstance(output, tuple) else output).shape[1:])


@pytest.mark.parametrize("call", MODULES)
def test_shape_and_parameters(call):
    torch.manual_seed(0)
    shape, make = MODULES[call]
    module = make().eval()
    takes_indices = isinstance(module, nn.Embedding)
    node = node_of(call, shape, "i32" if takes_indices else "f32")
    sample = torch.zeros(shape, dtype=torch.int64 if takes_indices else torch.float32)
    assert node.shape == output_shape(module, sample)

    state = module.state_dict()
    state.pop("num_batches_tracked", None)
    assert list(node.parameters) == list(state)
    for name, parameter in node.parameters.items():
        values = state[name]
        assert parameter.shape == values.shape
        assert parameter.is_statistic == (name in dict(module.named_buffers()))
        match parameter.initial:
            case Constant(value):
                assert (values == value).all()
            case Uniform(bound):
                assert 0.9 * bound < values.abs().max() <= bound
            case Normal():
                assert values.std() == pytest.approx(1, abs=0.05)
                assert values.abs().max() > 3


def random_window(rng):
    """A call, its input's shape and its PyTorch twin. Many are invalid."""
    name, module, rank = rng.choice(
        [
            ("conv1d", nn.Conv1d, 1),
            ("conv2d", nn.Conv2d, 2),
            ("conv_transpose2d", nn.ConvTranspose2d, 2),
            ("max_pool1d", nn.MaxPool1d, 1),
            ("max_pool2d", nn.MaxPool2d, 2),
            ("avg_pool1d", nn.AvgPool1d, 1),
            ("avg_pool2d", nn.AvgPool2d, 2),
        ]
    )

    def per_axis(least, most):
        return [rng.randint(least, most) for _ in range(rank)]

    shape = [rng.choice([2, 3, 4]), *per_axis(1, 9)]
    arguments = [per_axis(1, 5), per_axis(1, rng.choice([1, 3])), per_axis(0, 2)]
    if "pool" in name:
        arguments = arguments[: rng.randint(1, 3)]
        return f"{name}({repr(arguments)[1:-1]})", shape, lambda: module(*arguments)
    if rng.random() < 0.3 and module is not nn.ConvTranspose2d:
        arguments[2] = "same"
    arguments.insert(0, rng.choice([2, 3]))
    options = {"dilation": per_axis(1, 2), "groups": rng.choice([1, 1, 2])}
    call = f"{name}({repr([*arguments, *options.values()])[1:-1]})"
    return call, shape, lambda: module(shape[0], *arguments, **options)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_windows_are_accepted_and_refused_as_in_pytorch():
    rng = random.Random(0)
    accepted = 0
    for _ in range(600):
        call, shape, make = random_window(rng)
        try:
            expected = output_shape(make(), torch.zeros(shape))
        except (ValueError, RuntimeError):
            expected = None
        if expected and min(expected) > 0:
            assert node_of(call, shape).shape == expected, (call, shape)
            accepted += 1
        else:
            with pytest.raises(SpecError):
                node_of(call, shape)
    assert 200 < accepted < 500


@pytest.mark.parametrize("name", Optimizer.kinds())
def test_optimizer_defaults(name):
    (twin,) = (
        getattr(torch.optim, other) for other in torch.optim.__all__ if other.lower() == name
    )
    defaults = dataclasses.asdict(Optimizer.kinds()[name]())
    assert defaults.items() <= twin([nn.Parameter(torch.zeros(1))]).defaults.items()
