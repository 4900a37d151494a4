"""Loads and saves hold no copy of the state, and write only what has changed."""

import os
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
import safetensors.numpy

import compiler
import runtime
from compiler.elaborate import read_network
from compiler.package.initial import initial_parameters
from runtime.artifact import read_learned, streams, tensor_file
from runtime.artifact.streams import streams_of
from runtime.errors import ArtifactError, NonFiniteError, UserError
from runtime.executors.static import StaticExecutor
from tests.parity.harness import built, spec
from tests.runtime.support import SPECS, bits, clusters, line, saved_state

MIB = 2**20


def wide(count):
    random = np.random.default_rng(0)
    return random.random((count, 2100), np.float32), random.random((count, 300), np.float32)


@contextmanager
def allocating_at_most(size):
    """The executor's own memory is mapped, and so is not counted."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(streams, "_BLOCK_ELEMENTS", 70)


@pytest.mark.parametrize("name", ["large", "large with averages"])
def test_nothing_holds_a_whole_tensor(fresh, tmp_path, name):
    directory, data = fresh(name), wide(12)
    (tmp_path / "large.tvmnet").write_text(SPECS[name])
    runtime.load(directory).fit(*data, progress=False)  # imports all that the rest needs
    with allocating_at_most(12 * MIB):  # the largest tensor has 17
        model = runtime.load(directory)
        model.fit(*data, epochs=2, valid=data, patience=2, save=True)
        with pytest.raises(NonFiniteError):
            model.fit(*data, lr=1e37)
        copy = model.save(tmp_path / "copy")
        compiler.build(tmp_path / "large.tvmnet", copy, reinit="body.*")
        compiler.build(
            tmp_path / "large.tvmnet", copy, params=directory, force=False, reinit="body.*"
        )


def test_a_save_leaves_the_files_of_unchanged_tensors_alone(load):
    model = load("large")
    directory = model.save()

    def files():
        return {path.name: path.stat().st_ino for path in directory.glob("*.safetensors")}

    def rewritten(action):
        before = files()
        action()
        model.save()
        return {name for name, inode in files().items() if inode != before[name]}

    assert rewritten(lambda: model.step(*wide(4))) == {"params.safetensors", "state.safetensors"}
    assert rewritten(lambda: model.predict(wide(4)[0])) == set()
    assert rewritten(lambda: model.set_params({"body.bias": np.ones(2100)})) == {
        "frozen.safetensors"
    }
    assert bits(runtime.load(directory).get_params()) == bits(model.get_params())


@pytest.mark.parametrize("name", ["", "params.safetensors"])
def test_importing_from_an_artifact_brings_its_frozen_parameters_too(load, tmp_path, name):
    model = load("large")
    model.set_params({"body.bias": np.ones(2100)})
    other = compiler.build(load("large").save(), tmp_path / "other", params=model.save() / name)
    assert bits(read_learned(other).parameters) == bits(model.get_params())


def test_predicting_does_not_load_the_optimizer(load, monkeypatch):
    model, filled, fill = load("classifier"), [], StaticExecutor.fill
    model.step(*clusters(8))
    monkeypatch.setattr(StaticExecutor, "fill", lambda *own: (filled.append(own[1]), fill(*own)))
    reloaded = runtime.load(model.save())
    reloaded.evaluate(*clusters(8))
    assert sorted(filled) == sorted(model.get_params())
    for one in (model, reloaded):
        one.step(*clusters(8))
    assert bits(reloaded.get_params()) == bits(model.get_params())


def test_an_up_to_date_build_reads_no_tensor(fresh, tmp_path, monkeypatch):
    directory = fresh("linear")
    runtime.load(directory).fit(*line(8), save=True)
    (tmp_path / "linear.tvmnet").write_text(SPECS["linear"])
    monkeypatch.delattr(tensor_file.TensorFile, "blocks")
    before = os.stat(directory / "meta.json")
    compiler.build(tmp_path / "linear.tvmnet", directory)
    assert os.path.samestat(os.stat(directory / "meta.json"), before)


def test_a_budget_is_refused_before_any_weight_is_drawn():
    text = spec("x: f32[40000]", "dense(50000)", memory="1 GiB")
    import compiler.pipeline  # noqa: F401  (loading TVM is not what is measured)

    with allocating_at_most(20 * MIB), pytest.raises(UserError, match="cannot fit"), built(text):
        pass


def test_blocks_may_end_anywhere_in_a_panel(small_blocks):
    body = "conv2d(33, 3, groups=3); conv2d(33, 2, groups=33); conv_transpose2d(6, 2, groups=3); flatten; dense(70)"  # noqa: E501
    text = spec("x: f32[6, 4, 4]", body)
    with built(text) as artifact, runtime.load(artifact) as model:
        drawn = initial_parameters(read_network(text))
        assert bits(model.get_params()) == bits(drawn)
        changed = {name: -tensor for name, tensor in drawn.items()}
        model.set_params(changed)
        assert bits(model.get_params()) == bits(changed)
        assert bits(safetensors.numpy.load_file(model.save() / "params.safetensors")) == bits(
            changed
        )


def test_the_size_of_a_block_changes_no_initial_value(request):
    network = read_network(spec("x: i32[3]", "embedding(31, 7); dense(23)"))
    whole = initial_parameters(network)
    request.getfixturevalue("small_blocks")
    assert bits(initial_parameters(network)) == bits(whole)


def test_a_file_is_what_the_safetensors_library_writes(small_blocks):
    random = np.random.default_rng(0)
    tensors = {
        name: random.random(shape, np.float32) for name, shape in {"b": (50, 3), "a": 7}.items()
    }
    assert b"".join(tensor_file.encode(streams_of(tensors))) == safetensors.numpy.save(tensors)


def test_a_model_saves_after_its_files_were_overwritten_in_place(load, tmp_path):
    model = load("linear")
    model.step(*line(8))
    expected = saved_state(directory := model.save())
    (directory / "params.safetensors").write_bytes(b"something else")
    assert saved_state(model.save(tmp_path / "copy")) == expected


def test_a_save_that_runs_out_of_memory_gives_the_size_and_loses_nothing(load, monkeypatch):
    model = load("linear")
    before = saved_state(directory := model.save())
    model.step(*line(8))
    monkeypatch.setattr("runtime.artifact.writer.encode", lambda *_: np.empty(2**50, np.uint8))
    with pytest.raises(ArtifactError, match=r"cannot save.*out of memory.* 1\.00 PiB"):
        model.save()
    assert saved_state(directory) == before
