"""Whatever the storage, no weight is lost, rounded unasked, or written twice."""

import json
import shutil
import tracemalloc
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch

import compiler
import runtime
from compiler.cli import main
from compiler.package.recipe import Recipe
from runtime.artifact import encoding, read_learned, read_meta
from runtime.errors import ArtifactError, UserError
from tests.parity.random_check import build_less
from tests.runtime.support import bits

SPEC = """
model tuned { input x: f32[64]; body: dense(48); tanh; head: dense(16) }
train { batch = 4; loss = mse; optimizer = adam(lr=0.01); adapter = lora(2) }
"""
MATRICES = "body.weight", "head.weight"
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((4, 64), np.float32), RANDOM.standard_normal((4, 16), np.float32)
SHAPES = {"body.weight": (48, 64), "body.bias": (48,), "head.weight": (16, 48), "head.bias": (16,)}
WEIGHTS = {name: RANDOM.standard_normal(shape, np.float32) / 8 for name, shape in SHAPES.items()}
HALVES = {name: torch.tensor(one).bfloat16() for name, one in WEIGHTS.items()}
EXACT = {name: one.float().numpy() for name, one in HALVES.items()}

_COMPILED = {}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tuned.tvmnet").write_text(SPEC)
    np.savez("f32.npz", **WEIGHTS)
    safetensors.torch.save_file(HALVES, "bf16.safetensors")
    build_less(monkeypatch)
    compile_recipe = Recipe.compile

    def compile_once(recipe):
        key = recipe.fingerprint, *recipe.network.storage
        if key not in _COMPILED:
            _COMPILED[key] = compile_recipe(recipe)
        return _COMPILED[key]

    monkeypatch.setattr(Recipe, "compile", compile_once)


def build(frozen=None, spec="tuned.tvmnet", out="model", **options):
    return compiler.build(spec, out, overrides={"frozen": frozen} if frozen else {}, **options)


def trained(frozen, params="f32.npz"):
    model = runtime.load(build(frozen, params=params))
    model.step(X, Y)
    model.save()
    return model


def storage(artifact="model"):
    parameters = read_meta(artifact)["parameters"]
    return {one["name"]: one["storage"] for one in parameters if "storage" in one}


def saved(artifact="model"):
    return bits({name: read_learned(artifact).parameters[name] for name in SHAPES})


def inodes(folder="model"):
    return {path.name: path.stat().st_ino for path in Path(folder).glob("*.safetensors")}


def printed(*arguments):
    with redirect_stdout(StringIO()) as text:
        assert not main(arguments)
    return text.getvalue()


def test_the_default_follows_the_weights_and_never_rounds():
    assert storage(build()) == {}
    assert storage(build(params="bf16.safetensors")) == dict.fromkeys(MATRICES, "bf16")
    on_disk = safetensors.torch.load_file("model/frozen.safetensors")
    assert all(on_disk[name].dtype == torch.bfloat16 for name in HALVES)
    assert all(torch.equal(on_disk[name], HALVES[name]) for name in HALVES)

    model = runtime.load("model")
    before = model.get_params()
    assert bits({name: before[name] for name in EXACT}) == bits(EXACT)
    with pytest.raises(UserError, match=r"'head.weight' is frozen.*\nhelp: .*frozen=f32"):
        model.set_params({"body.bias": np.ones(48), "head.weight": WEIGHTS["head.weight"]})
    assert bits(model.get_params()) == bits(before)
    model.set_params({"head.weight": -EXACT["head.weight"]})
    assert np.array_equal(
        runtime.load(model.save()).get_params()["head.weight"], -EXACT["head.weight"]
    )

    assert storage(build(params="f32.npz", force=True)) == {}
    assert saved() == bits(WEIGHTS)


def test_new_weights_over_code_that_is_up_to_date_choose_again():
    build(params="bf16.safetensors")
    assert storage(build()) == dict.fromkeys(MATRICES, "bf16")
    assert storage(build(reinit="head.weight")) == {"body.weight": "bf16"}
    held = runtime.load("model").get_params()
    assert bits({name: held[name] for name in SHAPES}) == saved()


def test_a_weight_of_one_number_can_still_be_set():
    np.savez("zeros.npz", **EXACT | {"head.weight": np.zeros((16, 48))})
    assert storage(build(params="zeros.npz")) == {"body.weight": "bf16"}


def test_trying_int4_loses_nothing():
    model = trained("int4")
    tuned, predicted = model.get_params(), model.predict(X)
    assert not np.array_equal(tuned["body.weight"], WEIGHTS["body.weight"])
    assert tuned["body.lora_B.weight"].any()
    source = inodes()["frozen.safetensors"]

    assert bits(runtime.load(build("f32", "model")).get_params()) == bits(tuned | WEIGHTS)
    assert read_learned("model").counters.updates == 1
    assert inodes()["frozen.safetensors"] == source
    assert "quantised.safetensors" not in inodes()
    printed("revert", "model")
    assert np.array_equal(runtime.load("model").predict(X), predicted)
    assert bits(runtime.load(build("bf16", "model")).get_params()) == bits(
        tuned | {name: EXACT[name] for name in MATRICES}
    )
    assert saved() == bits(WEIGHTS)


def test_weights_that_are_trained_then_frozen_then_trained_keep_their_precision():
    trained("int4")
    overrides = {"frozen": "int4", "update": ["body.*"]}
    model = runtime.load(compiler.build("model", "model", overrides=overrides))
    assert storage() == {"head.weight": "int4"}
    assert np.array_equal(model.get_params()["body.weight"], WEIGHTS["body.weight"])
    model.step(X, Y)
    model.save()
    learned = model.get_params()["body.weight"]
    assert not np.array_equal(runtime.load(build("int4")).get_params()["body.weight"], learned)
    assert np.array_equal(read_learned("model").parameters["body.weight"], learned)


@pytest.mark.parametrize("frozen", ["bf16", "int4"])
def test_a_save_writes_only_what_trains(frozen, monkeypatch):
    model = runtime.load(build(frozen, params="f32.npz"))
    before = inodes()
    monkeypatch.delattr(encoding, "quantise")
    model.set_params(model.get_params())
    model.fit(X, Y, epochs=2, valid=(X, Y), patience=1, save=True, progress=False)
    rewritten = {name for name, inode in inodes().items() if inode != before[name]}
    assert rewritten == {"params.safetensors", "state.safetensors"}
    assert inodes("model/.previous") == before
    assert all(".lora_" in name for name in safetensors.torch.load_file("model/params.safetensors"))
    assert saved() == saved(model.save("copy")) == saved(build(frozen, "model", "again"))
    assert saved() == bits(WEIGHTS)
    for other in ("model", "copy", "again"):
        assert np.array_equal(runtime.load(other).predict(X), model.predict(X))


def test_set_params_rounds_in_memory_and_keeps_what_it_was_given():
    model, given = trained("int4"), WEIGHTS["head.weight"][::-1].copy()
    rounded = model.get_params()["head.weight"][::-1]
    model.set_params({"head.weight": given})
    given[:] = 0
    assert np.array_equal(model.get_params()["head.weight"], rounded)
    assert bits(runtime.load(model.save()).get_params()) == bits(model.get_params())
    assert saved() == bits(WEIGHTS | {"head.weight": WEIGHTS["head.weight"][::-1]})


def test_rounded_weights_that_come_back_as_a_file_leave_the_source():
    np.savez("rounded.npz", **trained("int4").get_params())
    assert saved(build("int4", params="rounded.npz")) == bits(WEIGHTS)


@pytest.mark.parametrize(
    ("frozen", "value", "shown"),
    [("int4", np.nan, "a NaN"), ("int4", -2e37, r"2e\+37"), ("bf16", 3.4e38, r"3.4e\+38")],
)
def test_a_weight_that_cannot_be_stored_is_refused_by_name(frozen, value, shown):
    model, spoiled = trained(frozen), WEIGHTS["head.weight"].copy()
    spoiled[3, 40], before = value, model.get_params()
    message = f"'head.weight' holds {shown}.*{frozen} cannot store"
    with pytest.raises(UserError, match=message):
        model.set_params({"body.weight": -WEIGHTS["body.weight"], "head.weight": spoiled})
    assert bits(model.get_params()) == bits(before)
    np.savez("spoiled.npz", **WEIGHTS | {"head.weight": spoiled})
    with pytest.raises(UserError, match=f"{message}|not finite: head.weight"):
        build(frozen, params="spoiled.npz", force=True)
    assert bits(runtime.load("model").get_params()) == bits(before)


@pytest.mark.parametrize(
    "damage", [lambda old: old[:-1] + bytes([old[-1] ^ 1]), lambda old: old[:9]]
)
def test_damaged_words_are_refused_and_a_build_makes_them_again(damage):
    predicted, path = trained("int4").predict(X), Path("model/quantised.safetensors")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ArtifactError, match=r"quantised\.safetensors is truncated or altered"):
        runtime.load("model")
    assert np.array_equal(runtime.load(build("int4", "model")).predict(X), predicted)


def test_a_damaged_source_stops_a_build_but_not_the_model():
    predicted = trained("int4").predict(X)
    path = Path(shutil.copytree("model", "copy"), "frozen.safetensors")
    path.write_bytes((old := path.read_bytes())[:-1] + bytes([old[-1] ^ 1]))
    assert np.array_equal(runtime.load("copy").predict(X), predicted)
    with pytest.raises(ArtifactError, match=r"frozen\.safetensors is truncated or altered"):
        build("f32", "copy", "copy")


def test_onnx_computes_what_the_model_does():
    predicted = trained("int4").predict(X)
    printed("export", "model", "-o", "model.onnx")
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": X})
    np.testing.assert_allclose(exported, predicted, atol=1e-5)


def test_the_tables_and_the_plan_show_the_storage():
    checked = printed("check", "tuned.tvmnet", "--set", "frozen=int4")
    assert [line.split()[-1] for line in checked.splitlines()[:3]] == ["storage", "[64]", "int4"]
    assert "3,840 frozen weights take about 2.5 KiB as int4" in checked
    assert "storage" not in printed("check", "tuned.tvmnet")
    wide = read_meta(build(params="f32.npz", out="wide"))["memory"]["params"]
    narrow = read_meta(build(params="bf16.safetensors"))["memory"]["params"]
    assert wide - narrow == 2 * 3840
    line = "3,840 frozen weights take 7.5 KiB as bf16, which loses nothing"
    assert line in printed("inspect", "model")
    assert line in printed("inspect", "model", "--target", "native")
    assert "take about 7.5 KiB as bf16" in printed("check", "model")
    assert "changes nothing" in printed(
        "check", "model", "--set", "frozen=int8", "--set", 'update="*"'
    )


def test_a_gpu_refuses_a_storage_that_it_cannot_read(monkeypatch):
    with pytest.raises(UserError, match=r"cannot read .* int8\nhelp: .*frozen=f32"):
        build("int8", target="cuda-sm80")
    asked = []
    monkeypatch.setattr(Recipe, "compile", lambda recipe: asked.append(recipe) or 1 / 0)
    for options in ({"target": "cuda-sm80"}, {"executor": "vm"}):
        with pytest.raises(ZeroDivisionError):
            build(params="bf16.safetensors", **options)
    assert [recipe.network.storage for recipe in asked] == [{}, {}]


def test_nothing_holds_a_whole_tensor():
    text = "model large { input x: f32[3000]; dense(3000) }\n"
    model = runtime.load(build("int4", text))
    assert json.loads(Path("model/meta.json").read_text())["memory"]["params"] < 6 * 2**20
    tracemalloc.start()
    try:
        runtime.load(build("int4", text, "other")).save("copy")
        assert tracemalloc.get_traced_memory()[1] < 17 * 2**20  # half of the matrix
    finally:
        tracemalloc.stop()
    x = np.ones((1, 3000), np.float32)
    assert np.array_equal(runtime.load("copy").predict(x), model.predict(x))
