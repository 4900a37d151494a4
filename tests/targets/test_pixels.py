"""With `pixels`, C reads images as bytes where the caller has them."""

import numpy as np
import pytest

import compiler
import runtime
from benchmarks.workload import Batch
from compiler.diagnostics import SpecError
from compiler.elaborate import read_network
from runtime.artifact import read_meta
from tests.parity.harness import spec
from tests.targets.c_program import Library, build_example, build_library, needs, run

BODY = "conv2d(4, 3, 2, padding=1); relu; conv2d(2, 3, 2); global_avg_pool; head: dense(2)"


@needs("gcc")
@pytest.mark.parametrize(
    ("order", "first_trained_on", "trained", "budget"),
    [("chw", np.uint8, "*", None), ("hwc", np.float32, "head.*", "3000")],
)
def test_bytes_reach_the_model_as_in_python(order, first_trained_on, trained, budget, tmp_path):
    """Levels that came as floats are not divided, but scaled channel by channel."""
    rng = np.random.default_rng(0)
    images = rng.integers([[[256]], [[90]], [[170]]], size=(8, 3, 33, 15), dtype=np.uint8)
    targets = rng.random((8, 2), np.float32)
    text = spec("x: f32[3, 33, 15]", BODY, batch=2, pixels=order, update=f'["{trained}"]')
    with runtime.load(compiler.build(text, tmp_path / "native")) as model:
        model.fit(images.astype(first_trained_on), targets, epochs=1)
        assert bool(model.description.scales) == (first_trained_on is np.float32)
        artifact = compiler.build(model.save(), tmp_path / "c", target="c", memory=budget)
        library = Library(artifact, build_library(artifact, tmp_path / "model.so"))
        library["init"]()
        for x, y in zip(np.split(images, 4), np.split(targets, 4), strict=True):
            laid_out = x if order == "chw" else x.transpose(0, 2, 3, 1)
            unaligned = np.frombuffer(b"\0" + laid_out.tobytes(), np.uint8)[1:]
            batch, field = Batch({"x": x}, y), {"input_x": unaligned.ctypes.data}
            assert library.predict(batch, y.shape, **field) == pytest.approx(model.predict(x), 1e-4)
            assert library.loss("step", batch, **field) == pytest.approx(model.step(x, y), 1e-4)
    meta = read_meta(artifact)
    assert meta["memory"]["inputs"] < 100 and bool(meta["report"]["parts"]) == bool(budget)
    assert run(build_example(artifact, tmp_path / "example")).count("loss") == 10


@pytest.mark.parametrize(
    ("inputs", "order", "message"),
    [("x: f32[64]", "hwc", "needs an image"), ("x: f32[3, 8, 8]", "rgb", "chw or hwc")],
)
def test_mistakes_are_named(inputs, order, message):
    with pytest.raises(SpecError, match=message):
        read_network(spec(inputs, "flatten; dense(2)", pixels=order))
