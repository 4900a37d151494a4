"""Rows that a later slice would drop are not computed."""

import numpy as np
import pytest

from tests.backend.support import pipeline, step_kernels
from tests.parity.harness import assert_matches_pytorch, built, loaded, spec

INPUT = "x: f32[..9, 8]"
LAYER = (
    "q: dense(8) <- x; k: dense(8) <- x; v: dense(8) <- x; attend(2{}) <- q, k, v; dense(8); "
    "s = it + x; n: layer_norm; checkpoint {{ h: dense(20); gelu; dense(8) }}; t = it + n; softmax"
)


def narrow_products(text):
    """How many of the forward pass's products give one row for each sample."""
    forward = (one for one in step_kernels(pipeline(text)) if one.phase == "forward")
    return sum(one.name.startswith("convolve") and one.domain[1] == 1 for one in forward)


@pytest.mark.parametrize(
    ("options", "end", "count"),
    [
        ("", "z = it[0]", 4),
        (", causal=true", "last", 3),
        ("", "z = it[0] + it[-1]", 0),
        ("", "z = it[0] + mean(h, 0)[:8]", 1),
        ("", "z = it[1:]", 0),
    ],
)
def test_only_products_whose_other_rows_nothing_reads_are_narrowed(options, end, count):
    assert narrow_products(spec(INPUT, f"{LAYER.format(options)}; {end}")) == count


@pytest.mark.parametrize(("options", "end"), [("", "z = it[0]"), (", causal=true", "last")])
def test_results_are_pytorchs(options, end):
    assert_matches_pytorch(spec(INPUT, f"{LAYER.format(options)}; {end}"), threads=2)


def test_dropout_keeps_its_masks(monkeypatch):
    text = spec(INPUT, "dense(8); dropout(0.5); dense(3); last", batch=3)
    rng = np.random.default_rng(0)
    x, y = [rng.random((length, 8)) for length in (4, 9, 1)], rng.random((3, 3))

    def loss():
        with built(text) as artifact, loaded(artifact) as model:
            return model.step(x, y)

    narrow = loss()
    monkeypatch.setattr("compiler.lower.module.narrowed", lambda dialect, function: function)
    assert narrow == pytest.approx(loss(), rel=1e-6)
