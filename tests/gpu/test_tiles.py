"""Small cases get only small tiles, so these tests draw from all that the cost model may choose."""

import random

import pytest

from compiler.kernels.gpu import tiling
from compiler.targets import Target, resolve
from tests.gpu.cases import thorough
from tests.parity.harness import assert_matches_pytorch, spec

BODY = "conv2d(12, 2, bias=false); batch_norm; tanh; conv2d(20, 3, stride=2)"


@pytest.fixture
def fresh_choices():
    tiling.choose_tile.cache_clear()
    yield
    tiling.choose_tile.cache_clear()


@pytest.mark.parametrize("on_tensor_cores", [True, False], ids=["tensor_cores", "ordinary_cores"])
@pytest.mark.parametrize("seed", [0, *thorough(range(1, 12))])
def test_any_tile_gives_pytorchs_numbers(
    on_either, fresh_choices, monkeypatch, seed, on_tensor_cores
):
    def drawn_cost(target, problem, tile, splits):
        return random.Random(f"{seed} {problem} {tile} {splits}").random() + (splits > 3)

    monkeypatch.setattr(tiling, "cycles", drawn_cost)
    monkeypatch.setattr(Target, "has_fast_tf32", on_tensor_cores and resolve("cuda").has_fast_tf32)
    assert_matches_pytorch(spec("x: f32[4, 8, 9]", BODY), target="cuda")
