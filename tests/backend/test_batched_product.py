"""Products of two activations, in each of their four forms, against PyTorch."""

# ruff: noqa: E501  (a case reads best as one line)

from dataclasses import dataclass

import numpy as np
import pytest

import runtime
from benchmarks.twins import torch_layers
from compiler.layers import LAYERS
from compiler.layers.arguments import Flag
from compiler.layers.base import Layer
from compiler.layers.site import Arranged
from compiler.primitives.matmul import BatchedProduct
from tests.backend.machines import (
    assert_c_steps_as_native_does,
    assert_pairing_matches_pytorch,
    pairings,
)
from tests.parity.harness import built, spec


class Unlisted:
    """A name that is inherited does not join the language."""

    name = "product"


@dataclass(frozen=True)
class Product(Unlisted, Layer):
    """The primitive as it is. A formula would choose for itself what to transpose."""

    arity = 2
    left: Flag = False
    right: Flag = False

    def infer(self, *sources):
        batch, rows, _, columns = BatchedProduct(self.left, self.right).sizes(*sources)
        return (*batch, rows, columns)

    def lower(self, site, *sources):
        operands = (source.row_major().tensor for source in sources)
        return Arranged.plain(BatchedProduct(self.left, self.right)(*operands))


@pytest.fixture(autouse=True)
def product_layer(monkeypatch):
    def twin(node, left=False, right=False):
        return torch_layers.Function(lambda a, b: (a.mT if left else a) @ (b.mT if right else b))

    monkeypatch.setitem(LAYERS, "product", Product)
    monkeypatch.setitem(torch_layers._BUILDERS, "product", twin)


def product(left, right, flags, after="", **settings):
    """Of two dense layers' results, through whose parameters both gradients show."""
    (*left_rows, left_width), (*right_rows, right_width) = left.split(","), right.split(",")
    inputs = f"x: f32[{','.join(left_rows)}, 3]; y: f32[{','.join(right_rows)}, 2]"
    body = f"a: dense({left_width}) <- x; b: dense({right_width}) <- y; product({flags}) <- a, b"
    return spec(inputs, f"{body}; {after}", **{"batch": 3, "optimizer": "sgd(lr=1e-3)"} | settings)


# fmt: off
CASES = {
    "plain": product("2, 13, 37", "2, 37, 70", "", "tanh; layer_norm"),
    "varying_rows_and_columns": product("..29, 19", "..67, 19", "right=true", "sigmoid"),
    "varying_terms": spec("x: f32[..300, 3]", "a: dense(21); b: dense(18) <- x; product(left=true) <- a, b; batch_norm", batch=3, optimizer="sgd(lr=1e-3)"),
    "both_transposed": product("33, 64", "17, 33", "left=true, right=true"),
    "many_blocks": product("230, 240", "240, 250", "", batch=2),
    "matrix_by_vector": product("..23, 41", "41, 1", ""),
    "transposed_matrix_by_vectors": product("300, 9", "300, 3", "left=true"),
    "vector_by_matrix": product("1, 64", "..35, 64", "right=true"),
    "dot": product("5, 1, 48", "5, 1, 48", "right=true"),
    "outer": product("..20, 1", "1, 33", ""),
    "with_itself": spec("x: f32[..9, 3]", "a: dense(5); square: product(right=true) <- a, a; product <- square, a", optimizer="sgd(lr=1e-3)"),
}
# fmt: on


QUICK = [
    "varying_rows_and_columns on native",
    "varying_terms on avx2",
    "transposed_matrix_by_vectors on native",
    "dot on neon",
    "with_itself on ordinary_cores",
]


@pytest.mark.parametrize("pairing", pairings(CASES, QUICK))
def test_a_product_matches_pytorch(pairing):
    assert_pairing_matches_pytorch(CASES, pairing)


def test_as_c(tmp_path):
    assert_c_steps_as_native_does(product("7, 70", "70, 5", ""), tmp_path)


@pytest.mark.parametrize("columns", [1, 16])
def test_a_long_sum_stays_accurate(columns):
    terms = 400_000
    inputs = f"input a: f32[2, {terms}]; input b: f32[{terms}, {columns}]"
    rng = np.random.default_rng(0)
    a, b = (rng.random((1, *shape), np.float32) for shape in ((2, terms), (terms, columns)))
    with built(f"model m {{ {inputs}; product <- a, b }}") as artifact:
        actual = runtime.load(artifact).predict({"a": a, "b": b})
    np.testing.assert_allclose(actual, a.astype(np.float64) @ b, rtol=1e-6)
