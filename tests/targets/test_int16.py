"""With `sounds = int16`, C reads a microphone's samples where the caller has them."""

import numpy as np
import pytest

import compiler
import runtime
from benchmarks.workload import Batch
from compiler.diagnostics import SpecError
from compiler.elaborate import read_network
from runtime.artifact import read_meta
from runtime.errors import UserError
from tests.parity.harness import spec
from tests.targets.c_program import Library, build_example, build_library, needs, run

MELS = "log_mel(2000, 4, window=32, hop=32)"


@needs("gcc")
def test_samples_of_different_lengths_reach_the_model_as_their_floats_do(tmp_path):
    text = spec("x: f32[..4001]", f"{MELS}; global_avg_pool; dense(2)", batch=2, sounds="int16")
    rng, lengths = np.random.default_rng(0), [333, 4001]
    samples = rng.integers(-(2**15), 2**15, 1 + sum(lengths), np.int16)[1:]  # not at a word
    batch = Batch({"x": np.split(samples / 2**15, lengths[:1])}, rng.random((2, 2), np.float32))
    native = compiler.build(text, tmp_path / "native")
    artifact = compiler.build(native, tmp_path / "c", target="c")
    library = Library(artifact, build_library(artifact, tmp_path / "model.so"))
    library["init"]()
    fields = {"input_x": samples.ctypes.data, "length_x": lengths}
    with runtime.load(native) as model:
        expected = model.predict(batch.inputs)
        assert library.predict(batch, (2, 2), **fields) == pytest.approx(expected, 1e-5)
        assert library.loss("step", batch, **fields) == pytest.approx(model.step(*batch), 1e-5)
    assert read_meta(artifact)["memory"]["total"] < samples.nbytes
    assert "_SAMPLE_RATE 2000 " in (artifact / "c/model.h").read_text()
    assert run(build_example(artifact, tmp_path / "example")).count("loss") == 10


@pytest.mark.parametrize(
    ("inputs", "body", "data", "sounds"),
    [
        ("x: f32[2, 99]", "conv1d(2, 9)", "data { sample_rate = 8000 }", ["x"]),
        ("gain: f32[1]; x: f32[99]", f"louder = x * gain; {MELS}; dense(2)", "", ["x"]),
    ],
)
def test_only_sounds_are_int16(inputs, body, data, sounds):
    network = read_network(f"{spec(inputs, body, sounds='int16')}\n{data}")
    assert [one.name for one in network.int16_sounds] == sounds


@pytest.mark.parametrize(
    ("body", "depth", "message"),
    [("dense(2)", "int16", "needs a sound"), (MELS, "int8", "or int16")],
)
def test_mistakes_are_named(body, depth, message):
    with pytest.raises(SpecError, match=message):
        read_network(spec("x: f32[64]", body, sounds=depth))


def test_a_model_that_was_trained_in_other_units_is_refused(tmp_path):
    text = spec("x: f32[8]", "dense(1)", sounds="int16") + "\ndata { sample_rate = 8000 }"
    x = np.random.default_rng(0).normal(0, 3000, (8, 8))
    with runtime.load(compiler.build(text, tmp_path / "native")) as model:
        model.fit(x, np.zeros((8, 1)), epochs=1)
        with pytest.raises(UserError, match="not trained on sounds from -1 to 1"):
            compiler.build(model.save(), tmp_path / "c", target="c")
