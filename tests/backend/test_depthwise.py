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
    "wide_windows": spec("x: f32[2, 13, 12]", "conv2d(21, 1); conv2d(21, 5, padding=2, groups=21); conv2d(21, [2, 7], groups=21); conv2d(21, 4, stride=2, groups=21)"),  # noqa: E501
    "narrow_groups": spec("x: f32[4, 9, 10]", "conv2d(44, 1); batch_norm; relu; conv2d(44, 3, padding=1, groups=11); conv2d(33, 3, stride=2, groups=11); conv2d(66, [2, 3], groups=33)"),  # noqa: E501
    "uneven_groups": spec("x: f32[2, 6, 7]", "conv2d(40, 1); conv2d(40, 3, padding=2, dilation=2, groups=5); conv2d(10, 1, groups=10); conv_transpose2d(15, 3, stride=2, groups=5)"),  # noqa: E501
    "ragged_groups": spec("x: f32[3, ..19]", "conv1d(12, 1); conv1d(12, 9, padding=4, groups=6); conv1d(6, 2, groups=3)"),  # noqa: E501
}
# fmt: on
QUICK = [
    "small_windows on avx2",
    "uneven_windows on neon",
    "narrow_groups on avx512",
    "wide_windows on avx2",
]


@pytest.mark.parametrize("pairing", pairings(CASES, QUICK))
def test_matches_pytorch(pairing):
    assert_pairing_matches_pytorch(CASES, pairing)


def test_as_c(tmp_path):
    body = "conv2d(7, 1); conv2d(7, 3, padding=1, groups=7); conv2d(7, [3, 2], 2, groups=7)"
    assert_c_steps_as_native_does(spec("x: f32[2, 9, 6]", body), tmp_path)


@pytest.mark.parametrize(
    ("target", "spanned"), [("x86-64-v4", [2, 4, 8]), ("x86-64-v3", [2, 4]), ("aarch64", [2])]
)
def test_groups_are_spanned_where_they_would_leave_half_a_vector_empty(target, spanned):
    body = "; ".join(f"conv2d(32, 3, groups={32 // width})" for width in (2, 4, 8, 16))
    kernels = Pipeline(read_network(spec("x: f32[32, 9, 9]", body)), resolve(target)).fused[
        "predict"
    ]
    anchors = [kernel.anchor.primitive for kernel in kernels if kernel.anchor]
    filters = [anchor.filter for anchor in anchors if anchor.name == "convolve"]
    assert [filter.inputs for filter in filters if filter.spanned] == spanned


def test_both_gradients_and_the_batch_norms_take_one_pass():
    kernels = Pipeline(read_network(CASES["small_windows"]), resolve("x86-64-v3")).fused["step"]
    names = [[op.primitive.name for op in kernel.ops] for kernel in kernels]
    joined = [own for own in names if "depthwise_back" in own]
    assert ["standardise_back" in own for own in joined] == [False, True]
