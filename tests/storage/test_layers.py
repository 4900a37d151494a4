"""Every use of a frozen matrix, in every storage, against PyTorch on the rounded values."""

import numpy as np
import pytest
import safetensors.numpy
import tvm

import compiler
from benchmarks.workload import draw_batch
from compiler.elaborate import read_network
from compiler.package.initial import initial_parameters
from runtime.artifact import read_learned, read_meta
from runtime.artifact.encoding import as_stored
from runtime.artifact.streams import Streamed, streams_of
from tests.parity.harness import assert_close, assert_model_matches, built, loaded, spec
from tests.parity.random_check import build_less
from tests.parity.reference import Reference
from tests.runtime.support import bits
from tests.targets.c_program import Library, RefusedError, build_library, needs

# The first layer trains, so that every other one also runs backward.
# fmt: off
CASES = {
    "dense": ("x: f32[37]", 'first: dense(37); a: dense(70); tanh; dense(37, weight="a.weight", transposed=true); dense(45, transposed=true); dense(1); dense(3)'),  # noqa: E501
    "convolutions": ("x: f32[3, 6, 5]", "first: conv2d(9, 1); conv2d(21, 3, padding=1, groups=3); conv2d(21, 3, padding=1, groups=21); conv2d(14, [1, 3], padding=[0, 1], groups=7); conv_transpose2d(5, 2, stride=2); conv2d(17, [3, 2], stride=2)"),  # noqa: E501
    "sequences": ("x: i32[..5]; z: i32[..5]", 'rows: embedding(11, 35) <- z; table: embedding(19, 35) <- x; first: dense(35); positions: position_embedding; gru(5); lstm(35); dense(19, weight="table.weight"); y = it + mean(rows)'),  # noqa: E501
    "formulas": ("x: f32[3, 33]", 'param a: f32[33, 7] = normal(0.2); param b: f32[9, 7] = normal(0.3); param shift: f32[3, 9] = normal(1); first: dense(33); y = einsum("ti,oi->to", it @ a, b) + shift + mean(a)'),  # noqa: E501
}
# fmt: on
STAYING_FLOAT32 = {"shift", "positions.weight"}
# Of the root mean square error, as a share of the weights'.
ERRORS = {"bf16": (0, 0.004), "int8": (0, 0.008), "int4": (0.01, 0.1)}


def frozen_spec(case, storage, **settings):
    return spec(*CASES[case], update='["first.*"]', frozen=storage, **settings)


def assert_rounded_as_asked(model, network, storage):
    drawn, held = initial_parameters(network), model.get_params()
    for name, weights in drawn.items():
        error = np.linalg.norm(held[name] - weights) / np.linalg.norm(weights)
        if weights.ndim < 2 or name.startswith("first.") or name in STAYING_FLOAT32:
            assert error == 0, name
        else:
            assert error < ERRORS[storage][1], name
            assert error > ERRORS[storage][0] or weights[0].size < 3, name


@pytest.mark.parametrize(
    ("case", "storage"),
    [
        *(("dense", storage) for storage in ERRORS),
        *(("convolutions", storage) for storage in ("bf16", "int4")),
        *(("sequences", storage) for storage in ("int8", "int4")),
        ("formulas", "bf16"),
    ],
)
def test_outputs_and_gradients_are_those_of_the_rounded_weights(case, storage, monkeypatch):
    build_less(monkeypatch)
    text = frozen_spec(case, storage)
    with built(text, executor="debug") as artifact, loaded(artifact, 2) as model:
        assert_rounded_as_asked(model, read_network(text), storage)
        assert_model_matches(model, read_network(text))


def test_plain_tvm_takes_the_words_of_the_quantised_file():
    text = "model m { input x: f32[37]; dense(21, transposed=true); tanh; dense(3) }\n"
    x = np.random.default_rng(0).standard_normal((2, 37), np.float32)
    with built(text, executor="vm", overrides={"frozen": "int8"}) as artifact:
        (library,) = artifact.glob("vm-*.so")
        vm = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(library)), tvm.cpu())
        memory = vm["create"]()
        for name, words in safetensors.numpy.load_file(artifact / "quantised.safetensors").items():
            vm[f"set/{name}"](memory, tvm.runtime.tensor(words))
            assert np.array_equal(vm[f"get/{name}"](memory).numpy(), words)
        with loaded(artifact, 1) as model:
            assert np.array_equal(
                vm["predict"](memory, tvm.runtime.tensor(x)).numpy(), model.predict(x)
            )


@needs("gcc")
@pytest.mark.parametrize(
    ("case", "storage"), [("dense", "bf16"), ("convolutions", "int8"), ("formulas", "int4")]
)
def test_c_reads_the_words_and_never_rounds(case, storage, tmp_path):
    network = read_network(text := frozen_spec(case, storage))
    artifact = compiler.build(text, tmp_path / "c", target="c")
    library = Library(artifact, build_library(artifact, tmp_path / "model.so"))
    library["init"]()
    source = streams_of(read_learned(artifact).parameters)
    rounded = dict(Streamed(as_stored(source, read_meta(artifact))))
    assert bits(library.state()) == bits({name: one.ravel() for name, one in rounded.items()})
    pieces = []
    library.save(pieces.append)
    assert bits(safetensors.numpy.load(b"".join(pieces))) == bits(rounded)

    batch = draw_batch(network, np.random.default_rng(0), 5, {})
    expected = Reference(network).expect(rounded, batch, training=False)["loss"]
    assert_close({"loss": library.loss("step", batch)}, {"loss": expected}, "C")

    for name in network.storage:
        library.set(name, rounded[name])
        with pytest.raises(RefusedError, match="FROZEN"):
            library.set(name, -rounded[name])
        assert np.array_equal(library.state()[name], rounded[name].ravel())
