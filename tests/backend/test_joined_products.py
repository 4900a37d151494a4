"""An adapter's product rides on its layer's."""

import pytest

from compiler.elaborate import read_network
from compiler.pipeline import Pipeline
from compiler.primitives.contraction import ProductSum
from compiler.targets import resolve
from tests.parity.harness import assert_matches_pytorch, spec

BRANCHES = "dense({0}); a: relu; b: dense({1}); c: dense({1}, bias=false) <- a; d = b * c"


def test_every_wide_product_of_an_adapter_is_joined():
    text = spec("x: f32[20]", BRANCHES.format(40, 30), adapter="lora(4)")
    kernels = Pipeline(read_network(text), resolve("x86-64-v3")).fused["step"]
    joined = [k.phase for k in kernels if k.anchor and isinstance(k.anchor.primitive, ProductSum)]
    assert joined == ["forward"] * 3 + ["backward"] * 2


# The deepest takes narrower panels than its adapter does.
@pytest.mark.parametrize(("inputs", "outputs", "rank"), [(37, 53, 3), (6000, 100, 17)])
def test_joined_products_match_pytorch(inputs, outputs, rank):
    text = spec("x: f32[..7, 9]", BRANCHES.format(inputs, outputs), adapter=f"lora({rank})")
    assert_matches_pytorch(text, threads=3)


@pytest.mark.parametrize(("inputs", "outputs"), [(70, 53), (6000, 100), (5, 3)])
def test_a_single_row_matches_pytorch(inputs, outputs):
    body = f"param p: f32[{inputs}] = normal(1); q = sin(p); dense({outputs}); y = tanh(it) + x"
    assert_matches_pytorch(spec(f"x: f32[{outputs}]", body, adapter="lora(5)"), threads=3)
