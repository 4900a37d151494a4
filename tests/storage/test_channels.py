"""A parameter that trains only some channels: which ones, what is kept, and that it stays whole."""

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy

import compiler
import runtime
from benchmarks.workload import draw_batch
from compiler.cli import main
from compiler.diagnostics import SpecError
from compiler.elaborate import read_network
from compiler.package.metadata import describe
from compiler.package.tables import layer_table
from runtime.artifact import read_learned, read_meta, streams
from runtime.artifact.encoding import as_stored
from runtime.artifact.parts import cut, glued
from runtime.artifact.streams import Stream, Streamed, streams_of
from runtime.executors.split import Split
from tests.backend.support import pipeline
from tests.parity.harness import assert_close, assert_model_matches, built, loaded, spec
from tests.parity.random_check import build_less
from tests.parity.reference import Reference
from tests.parity.stand_in import TorchStandIn
from tests.runtime.support import bits
from tests.targets.c_program import Library, RefusedError, build_library, needs

SPEC = """
let share = 0.25
model tuned { input x: f32[40]; body: dense(24); tanh; head: dense(3) }
train {
  batch = 4; loss = mse; optimizer = adamw(lr=0.01, weight_decay=0.5); ema = 0.5; frozen = int8
  for "body.*" { channels = share }
}
"""
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((4, 40), np.float32), RANDOM.standard_normal((4, 3), np.float32)


@pytest.mark.parametrize(
    ("source", "layer", "share", "split"),
    [
        ("f32[10]", "dense(6)", 0.25, (1, 3)),
        ("f32[100]", "dense(6)", 0.07, (1, 7)),
        ("f32[10]", "dense(6, transposed=true)", 1e-9, (0, 1)),
        ("f32[10]", "dense(6)", 0.95, None),
        ("f32[8, 5, 5]", "conv2d(6, 3)", 0.5, (1, 4)),
        ("f32[8, 5, 5]", "conv2d(8, 3, groups=8)", 0.25, (0, 2)),
        ("f32[8, 5]", "conv1d(12, 3, groups=4)", 0.3, (0, 6)),
        ("f32[8, 5, 5]", "conv_transpose2d(6, 3)", 0.25, (0, 2)),
        ("i32[5]", "embedding(20, 8)", 0.5, (1, 4)),
        ("f32[10]", "layer_norm", 0.5, (0, 5)),
    ],
)
def test_the_first_channels_train_rounded_up(source, layer, share, split):
    text = spec(f"x: {source}", f"a: {layer}", f'for "*" {{ channels = {share} }}')
    assert read_network(text).parameters["a.weight"].split == split


def test_a_share_that_has_no_meaning_is_reported():
    def read(group, **settings):
        body = "param w: f32[4, 4] = normal(1); a: dense(4); y = it @ w"
        return read_network(spec("x: f32[4]", body, group, **settings))

    for share in 0, 1.5:
        with pytest.raises(SpecError, match="`channels` must be above 0 and at most 1"):
            read(f'for "a.*" {{ channels = {share} }}')
    with pytest.raises(SpecError, match="`w` belongs to no layer"):
        read('for "*" { channels = 0.5 }')
    assert read('for "*" { channels = 0.5 }; for "w" { channels = 1 }').parameters["a.bias"].split
    (note,) = read('for "a.*" { channels = 0.5 }', update='["w"]').notes
    assert "`channels` changes nothing" in note


def test_only_trained_values_are_counted():
    table = layer_table(describe(read_network(SPEC)))
    assert f"1,059 parameters, {24 * 10 + 6 + 75} trained" in table
    assert f"{24 * 30} frozen weights" in table


@pytest.mark.parametrize("layer", ["conv2d(64, 1)", "conv2d(64, 3, padding=1, groups=64)"])
def test_only_the_trained_channels_are_kept(layer):
    def measure(share):
        body = f"conv2d(64, 1); a: {layer}; global_avg_pool"
        group = f'for "a.weight" {{ channels = {share} }}'
        text = spec("x: f32[2, 8, 8]", body, group, update='["a.weight"]', optimizer="adam")
        stages = pipeline(text)
        step, stored = stages.scheduled["step"], stages.program.stored
        made = {value for one in step if one.phase == "forward" for value in one.writes}
        read = {value for one in step if one.phase != "forward" for value in one.read_roots}
        state = (one.type.bytes for name, one in stored.items() if name.startswith("optimizer/"))
        return max(value.type.bytes for value in made & read), sum(state)

    assert measure(1) == tuple(4 * size for size in measure(0.25))


def test_channels_that_a_norm_keeps_anyway_are_not_kept_twice():
    def arena(share):
        body = "repeat 8 { conv2d(16, 1); batch_norm; relu }"
        text = spec("x: f32[16, 8, 8]", body, f'for "*.weight" {{ channels = {share} }}')
        return pipeline(text).program.memory["arena"] / (5 * 16 * 8 * 8 * 4)

    assert arena(0.5) < arena(1) + 1.1  # the copies of the one layer that is at work


@pytest.mark.parametrize("split", [Split(0, 3), Split(0, 4), Split(1, 2)])
def test_streams_are_cut_and_glued_across_their_blocks(split, monkeypatch):
    monkeypatch.setattr(streams, "_BLOCK_ELEMENTS", 20)
    whole = np.arange(90, dtype=np.float32).reshape(9, 5, 2)
    parts = cut(Stream.of(whole), split)
    for part, expected in zip(parts, np.split(whole, [split.trained], split.axis), strict=True):
        assert part.equals(Stream.of(expected))
    assert glued(*parts, split).equals(Stream.of(whole))


def test_the_twins_optimizer_leaves_the_frozen_part_alone():
    group, optimizer = 'for "*" { channels = 0.5 }', "adamw(lr=0.01, weight_decay=0.5)"
    network = read_network(spec("x: f32[6]", "dense(4)", group, optimizer=optimizer))
    assert_model_matches(TorchStandIn(network), network)


def test_a_wide_head_and_rounded_filters_match_pytorch(monkeypatch):
    build_less(monkeypatch)
    monkeypatch.setattr("compiler.lower.head._LEAST_SCORES", 1)
    body = "conv1d(10, 3); conv1d(10, 2, groups=10); transpose([1, 0]); dense(50)"
    group = 'for "*.weight" { channels = 0.7 }'
    text = spec("x: f32[4, 19]", body, group, loss="cross_entropy", frozen="int4")
    assert any("pool_scores" in kernel.name for kernel in pipeline(text).fused["step"])
    with built(text, executor="debug") as artifact, loaded(artifact, 2) as model:
        assert_model_matches(model, read_network(text))


def test_it_stays_one_tensor_and_loses_no_precision(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_less(monkeypatch)
    model = runtime.load(compiler.build(SPEC, "model"))
    drawn, rounded = read_learned("model").parameters["body.weight"], model.get_params()
    assert np.array_equal(rounded["body.weight"][:, :10], drawn[:, :10])
    assert 0 < np.abs(rounded["body.weight"] - drawn).max() < 1e-3
    gradient = model.gradients(X, Y)["body.weight"]
    assert gradient[:, :10].all() and not gradient[:, 10:].any()

    for _ in range(2):
        model.step(X, Y)
    model.save()
    learned, again = read_learned("model"), runtime.load("model")
    for weights in learned.parameters, learned.for_prediction:
        assert np.array_equal(weights["body.weight"][:, 10:], drawn[:, 10:])
        assert (weights["body.weight"][:, :10] != drawn[:, :10]).all()
    assert learned.optimizer["optimizer/exp_avg/body.weight"].shape == (24, 10)
    predicted = model.predict(X)
    assert np.array_equal(again.predict(X), predicted)
    assert again.step(X, Y) == model.step(X, Y)
    assert bits(again.get_params()) == bits(model.get_params())

    assert main(["export", "model", "--format", "onnx", "-o", "model.onnx"]) == 0
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": X})
    np.testing.assert_allclose(exported, predicted, atol=1e-6)

    # Rounded weights that come back stand for the exact ones.
    model.set_params(trained := model.get_params())
    model.save()
    np.savez("back.npz", **trained | {"head.bias": np.ones(3, np.float32)})
    compiler.build("model", "imported", params="back.npz")
    for artifact in "model", "imported":
        weights = read_learned(artifact).parameters["body.weight"]
        assert np.array_equal(weights, np.hstack([trained["body.weight"][:, :10], drawn[:, 10:]]))

    # With a smaller share, the channels that stop training become their averages.
    model.step(X, Y)
    model.save()
    before = read_learned("model")
    after = read_learned(compiler.build("model", "narrower", overrides={"share": "0.1"}))
    assert bits(after.for_prediction) == bits(before.for_prediction)
    expected = before.parameters["body.weight"][:, :4], before.for_prediction["body.weight"][:, 4:]
    assert np.array_equal(after.parameters["body.weight"], np.hstack(expected))
    assert before.optimizer and not after.optimizer


@needs("gcc")
def test_c_gives_and_takes_it_whole(tmp_path):
    artifact = compiler.build(SPEC, tmp_path / "c", target="c")
    library = Library(artifact, build_library(artifact, tmp_path / "model.so"))
    library["init"]()
    drawn = streams_of(read_learned(artifact).parameters)
    start = dict(Streamed(as_stored(drawn, read_meta(artifact))))
    assert all(np.array_equal(library.state()[name], one.ravel()) for name, one in start.items())
    assert not any(name.startswith("frozen/") for name in library.state())

    library.loss("step", draw_batch(read_network(SPEC), np.random.default_rng(0), 4, {}))
    pieces = []
    library.save(pieces.append)
    saved = safetensors.numpy.load(b"".join(pieces))
    for name, trained in ("body.weight", 10), ("body.bias", 6):
        is_trained = np.arange(start[name].shape[-1]) < trained
        assert ((saved[name] != start[name]) == is_trained).all()
        with pytest.raises(RefusedError, match="FROZEN"):
            library.set(name, start[name] + 1)
        library.set(name, start[name] + is_trained)
        for own in name, f"average/{name}":
            assert np.array_equal(library.state()[own], (start[name] + is_trained).ravel())


@needs("gcc")
def test_c_trains_biases_and_some_channels_through_gates_of_one_bit(tmp_path):
    body = (
        "a: conv2d(7, 2); batch_norm; relu6; b: conv2d(7, 3, padding=1, groups=7); batch_norm; "
        "relu6; conv2d(7, 2, groups=7); relu; c: conv2d(9, 1); relu; global_avg_pool"
    )
    group, update = 'for "*.weight" { channels = 0.4 }', '["*.bias", "[abc].weight"]'
    text = spec("x: f32[3, 6, 5]", body, group, update=update, frozen="int8", optimizer="sgd(lr=1)")
    network, artifact = read_network(text), compiler.build(text, tmp_path / "c", target="c")
    assert (artifact / "ir/training.txt").read_text().count("uint1")
    library = Library(artifact, build_library(artifact, tmp_path / "model.so"))
    library["init"]()
    drawn = streams_of(read_learned(artifact).parameters)
    state = dict(Streamed(as_stored(drawn, read_meta(artifact))))
    for samples in 5, 3:
        batch = draw_batch(network, np.random.default_rng(samples), samples, {})
        expected = Reference(network).expect(state, batch, training=True)
        library.loss("step", batch)
        after = {name: library.state()[name].reshape(state[name].shape) for name in network.trained}
        steps = {f"gradient of {name}": state[name] - one for name, one in after.items()}
        assert_close(steps, {name: expected[name] for name in steps}, f"{samples} samples")
        state |= after
