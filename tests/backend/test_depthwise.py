"""Convolutions whose vectors span groups of channels, on each vector width."""

import pytest

from compiler.elaborate import read_network
from compiler.pipeline import Pipeline
from compiler.targets import resolve
from tests.backend.machines import (
    assert_c_steps_as_native_does,
    assert_pairing_matches_pytorch,
    pairings,
)
from tests.parity.harness import spec

# fmt: off
CASES = {
    "small_windows": spec("x: f32[3, 13, 9]", "conv2d(43, 1); batch_norm; relu6; conv2d(43, 3, padding=1, groups=43, bias=false); batch_norm; conv2d(43, 3, stride=2, padding=1, groups=43)"),  # noqa: E501
    "uneven_windows": spec("x: f32[5, 7, 9]", "conv2d(5, [2, 3], groups=5); tanh; conv2d(5, [1, 3], stride=2, dilation=2, groups=5); conv_transpose2d(5, 3, stride=[1, 3], groups=5); conv2d(5, [3, 2], stride=[4, 1], groups=5)"),  # noqa: E501
    "one_pixel": spec("x: f32[2, 1, 1]", "conv2d(19, 1); conv2d(19, 3, stride=2, padding=1, groups=19)", batch=1),  # noqa: E501
    "along_time": spec("x: f32[3, 41]", "conv1d(24, 1); silu; conv1d(24, 7, padding=3, groups=24)", clip_norm=0.1),  # noqa: E501
}
# fmt: on
QUICK = ["small_windows on avx2", "uneven_windows on neon", "along_time on avx512"]


@pytest.mark.parametrize("pairing", pairings(CASES, QUICK))
def test_matches_pytorch(pairing):
    assert_pairing_matches_pytorch(CASES, pairing)


def test_as_c(tmp_path):
    body = "conv2d(7, 1); conv2d(7, 3, padding=1, groups=7); conv2d(7, [3, 2], 2, groups=7)"
    assert_c_steps_as_native_does(spec("x: f32[2, 9, 6]", body), tmp_path)


def test_both_gradients_and_the_batch_norms_take_one_pass():
    kernels = Pipeline(read_network(CASES["small_windows"]), resolve("x86-64-v3")).fused["step"]
    names = [[op.primitive.name for op in kernel.ops] for kernel in kernels]
    joined = [own for own in names if "depthwise_back" in own]
    assert ["standardise_back" in own for own in joined] == [False, True]
