"""The language's cases, and sizes at which the GPU's kernels take other paths."""

# ruff: noqa: E501  (a case reads best as one line)

import os

import pytest

from tests.parity.cases import FROZEN, LAYERS, TRAINING
from tests.parity.harness import spec

# fmt: off
QUICK = {
    "images": spec("x: f32[1, 13, 11]", "conv2d(5, 1, bias=false); batch_norm; relu; conv2d(5, 3, stride=2, padding=1, groups=5, bias=false); conv2d(6, 3, stride=2, bias=false)", batch=9),
    "sequences": spec("x: i32[..35]", "e: embedding(5, 4); r: gru(6); attention(2, causal=true)", batch=3, loss="cross_entropy", update='["e.*", "r.weight_hh*"]'),
    "adapter": spec("x: f32[..5, 3]", "dense(7); dense(4, bias=false, transposed=true)", batch=3, adapter="lora(2, alpha=5)"),
}

# Windows with phases, products and rows of each sample's own size, and sums along its length.
RAGGED = spec("x: f32[2, ..11]", "c: conv1d(4, 3, stride=2, bias=false); n: batch_norm; h: conv1d(3, 2, stride=2, padding=1, bias=false); t: transpose([1, 0]); z = mean(softmax(t @ h), 0)", batch=3, update='["c.*"]')

LARGE = {
    "large_tiles": spec("x: f32[70, 300]", "dense(530); tanh; dense(260)", batch=61, clip_norm=0.1),
    "many_pixels": spec("x: f32[3, 61, 67]", "conv2d(9, 3, stride=2); batch_norm; tanh; conv2d(9, 3, stride=2, groups=9); conv2d(20, 3, stride=2); global_avg_pool", batch=21),
    "long_rows": spec("x: f32[..9, 5]", "dense(1100); layer_norm; softmax", batch=3),
    "many_short_rows": spec("x: f32[..9000, 3]", "layer_norm; dense(5)", batch=17, loss="cross_entropy"),
    "many_tokens": spec("x: i32[..3001]", "embedding(13, 300); mean(0)", batch=4),
    "wide_recurrences": spec("x: f32[..4, 3]", "lstm(128); gru(171); lstm(530)", batch=3),
    "recurrence_beyond_shared_memory": spec("x: f32[3, 2]", "r: lstm(2100); dense(2)", batch=2, update='["r.bias_ih*"]'),
    "aligned_runs": spec("x: f32[8, 30, 30]", "conv2d(24, 3, padding=1, bias=false); batch_norm; relu6; conv2d(24, 3, stride=2, padding=1, groups=24); batch_norm; residual { conv2d(24, 1); batch_norm; tanh }; conv2d(72, 3, stride=2); global_avg_pool", batch=15, optimizer="adam(lr=0.01)"),
    "aligned_attention": spec("x: f32[128, 8]", "dense(96); layer_norm; attention(3, causal=true); rms_norm; attention(1)", batch=9, clip_norm=0.1),
    "long_ragged_rows": spec("x: f32[..700, 3]", "h: dense(5); z = mean(softmax(h @ transpose(h, [1, 0])) @ h, 0) + logsumexp(flatten(h))", batch=37),
    "long_attention": spec("x: f32[..101, 3]", "dense(70); attention(2, causal=true); attention(1)", batch=2),
}
# fmt: on

CASES = QUICK | LAYERS | TRAINING | FROZEN | LARGE | {"ragged": RAGGED}


def thorough(names):
    """Parameters that take minutes in all, and are skipped unless asked for."""
    mark = pytest.mark.skipif(not os.environ.get("TVMNET_THOROUGH"), reason="set TVMNET_THOROUGH=1")
    return [pytest.param(name, marks=mark) for name in sorted(names)]
