"""The stored reading, through training, rebuilding and every way to run a model."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import compiler
import runtime
from benchmarks.workload import Batch
from compiler.cli import main
from runtime.errors import UserError
from tests.driver.support import samples, weights
from tests.targets.c_program import Library, RefusedError, build_library, needs

HOUSES = """
    model houses { input x: f32[2]; body: dense(16); tanh; head: dense(2) }
    train { batch = 32; loss = mse; optimizer = adam(lr=0.01); epochs = 60 }
"""
LOSSES = {
    "mse": torch.nn.MSELoss(),
    "l1": torch.nn.L1Loss(),
    "huber(delta=3)": torch.nn.HuberLoss(delta=3),
}


@pytest.fixture
def command(capsys, compilations):
    def run(words):
        status = main(words.split())
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return printed.out

    return run


def houses(count):
    """Its inputs are whole in float32, so that every way to give them can agree."""
    a, b = np.random.default_rng(count).integers(-50, 50, size=(2, count))
    columns = {"sold": 1_712_400_000 + 128 * a, "area": 900 + 10 * b}
    return pd.DataFrame({**columns, "price": 200_000 + 900 * a + 700 * b, "rooms": 4 + b / 25})


@pytest.fixture(params=LOSSES)
def scaled(request, command):
    """A model trained on a table of large numbers, new samples, and its loss in PyTorch."""
    Path("houses.tvmnet").write_text(HOUSES.replace("mse", request.param))
    houses(300).to_csv("train.csv", index=False)
    command("train houses.tvmnet --data train.csv -o houses")
    x, y = np.hsplit(houses(32).to_numpy(), 2)
    return runtime.load("houses"), x, y, LOSSES[request.param]


def test_large_numbers_train_well_and_every_path_gives_the_targets_units(scaled, command):
    model, x, y, loss = scaled
    predicted = model.predict(x)
    assert (np.abs(predicted - y).mean(axis=0) < 0.05 * y.std(axis=0)).all()
    houses(32).iloc[:, ::-1].to_csv("new.csv", index=False)
    command("predict houses --data new.csv -o out.csv")
    command("predict houses --data new.csv -o out.npy")
    command("export houses")
    (exported,) = onnxruntime.InferenceSession("houses.onnx").run(None, {"x": x.astype("f4")})
    for other in (
        pd.read_csv("out.csv")[["price", "rooms"]],
        np.load("out.npy"),
        model.predict(houses(32)),
        model.predict(np.tile(x, (3, 1)))[64:],
        exported,
    ):
        assert_allclose(other, predicted, rtol=1e-6)

    expected = pytest.approx(loss(torch.tensor(predicted).double(), torch.tensor(y)).item(), 1e-4)
    assert json.loads(command("eval houses --data new.csv --json"))["loss"] == expected
    assert model.evaluate(x, y)["loss"] == expected
    assert model.step(x, y, lr=0) == expected
    assert model.fit(x, y, 1, lr=0)[0]["loss"] == expected


@needs("gcc")
def test_target_c_scales_as_the_runtime_does(scaled):
    model, x, y, _ = scaled
    artifact = compiler.build("houses", "houses-c", target="c")
    library = Library(artifact, build_library(artifact, Path("model.so").absolute()))
    library["init"]()
    batch = Batch({"x": x}, y)
    assert library.loss("evaluate", batch) == pytest.approx(model.evaluate(x, y)["loss"], 1e-4)
    assert library.loss("step", batch) == pytest.approx(model.step(x, y), 1e-4)
    assert_allclose(library.predict(batch, y.shape), model.predict(x), rtol=1e-5)


@needs("gcc")
def test_channels_of_varying_length_are_scaled_alike_everywhere(command):
    Path("m.tvmnet").write_text("""
        model m { input x: f32[2, ..6]; conv1d(3, 2) }
        train { batch = 4; loss = l1; optimizer = sgd }""")
    random = np.random.default_rng(0)
    x, y = (random.normal(100, 9, (4, n, 8 - n)).cumsum(1).astype("f4") for n in (2, 3))
    with runtime.load(compiler.build("m.tvmnet", "m")) as model:
        model.fit(x, y)
        model.save()
        batch = Batch({"x": x[..., :4].copy()}, y[..., :3])
        expected = model.predict(batch.inputs)
    command("export m")
    assert_allclose(
        onnxruntime.InferenceSession("m.onnx").run(None, batch.inputs)[0], expected, 1e-6
    )
    artifact = compiler.build("m", "m-c", target="c")
    library = Library(artifact, build_library(artifact, Path("model.so").absolute()))
    library["init"]()
    assert_allclose(library.predict(batch, expected.shape, length_x=4), expected, 1e-6)


@pytest.mark.parametrize("scaled", ["mse"], indirect=True)
def test_a_new_head_gets_a_new_scale_and_the_inputs_keep_theirs(scaled, command):
    before = scaled[0].description.scales
    command("build houses -o houses --reinit head.*")
    houses(300).assign(price=lambda frame: frame["price"] * 1000).to_csv("train.csv", index=False)
    command("train houses --data train.csv")
    after = runtime.load("houses").description.scales
    assert after["x"] == before["x"]
    assert after["<target>"].mean[0] == pytest.approx(1000 * before["<target>"].mean[0])


@pytest.mark.parametrize("scaled", ["mse"], indirect=True)
def test_a_spec_that_comes_to_scale_its_input_is_not_scaled_twice(scaled, caplog):
    model, x, *_ = scaled
    scale = model.description.scales["x"]
    layer = f"normalize(mean={list(scale.mean)}, std={list(scale.std)})"
    Path("houses.tvmnet").write_text(HOUSES.replace("body:", f"{layer}; body:"))
    rebuilt = runtime.load(compiler.build("houses.tvmnet", "houses"))
    assert "input 'x' is no longer scaled" in caplog.text
    # That layer holds the mean of a timestamp in float32.
    assert_allclose(rebuilt.predict(x), model.predict(x), rtol=1e-2)


@pytest.fixture
def pets(spec, command):
    x, y = samples()
    frame = pd.DataFrame(x, columns=list("abcd")).assign(pet=np.array(["ant", "cat", "dog"])[y])
    frame.to_csv("three.csv", index=False)
    frame[y > 0].to_csv("two.csv", index=False)
    command(f"train {spec} --data three.csv -o pets --valid-fraction 0.25")


def test_a_table_trains_again_after_a_new_head(pets, command):
    command("build pets -o pets --reinit head.*")
    command("train pets --data three.csv")
    assert runtime.load("pets").description.classes == ("ant", "cat", "dog")


def test_imported_weights_for_fewer_classes_get_new_names(pets, command):
    np.savez(
        "w.npz",
        **{name: one[1:] if "head" in name else one for name, one in weights("pets").items()},
    )
    command("build pets -o fewer --set classes=2 --params w.npz")
    command("train fewer --data two.csv")
    assert runtime.load("fewer").description.classes == ("cat", "dog")


def test_eval_scores_the_held_out_rows_apart(pets, command):
    held_out = json.loads(command("train pets --data three.csv --valid-fraction 0.25 --json"))
    scores = json.loads(command("eval pets --data three.csv --json"))
    assert (scores["samples"], scores["held_out"]) == (64, held_out)
    assert command("eval pets --data three.csv").splitlines()[1].startswith("held out: loss")


def test_a_smaller_vocabulary_is_made_anew(command):
    Path("m.tvmnet").write_text("""
        let size = 300
        model m {
          input x: i32[4]
          first: embedding(size, 8); body: dense(8); last: dense(size); softmax
        }
        train { batch = 8; loss = cross_entropy; optimizer = adam(lr=0.05) }""")
    characters = "".join(map(chr, range(0x4E00, 0x4E00 + 300)))
    Path("large.txt").write_text(characters, encoding="utf-8")
    Path("small.txt").write_text(characters[-5:] * 99, encoding="utf-8")
    command("train m.tvmnet --data large.txt -o m")
    command("build m -o m --set size=5 --reinit first.* --reinit last.*")
    command("train m --data small.txt --steps 60")
    assert runtime.load("m").description.vocabulary == characters[-5:]
    # Were the probabilities taken for logits, even this model would often draw another character.
    written = command(f"sample m --prompt {characters[-5:]} --length 45 --temperature 0.5 --seed 0")
    assert written == characters[-5:] * 10 + "\n"


@pytest.mark.parametrize(("last", "even"), [("", 0), ("sigmoid", 0.5)])
def test_bce_has_an_accuracy_and_refuses_other_targets_on_every_path(compilations, last, even):
    Path("m.tvmnet").write_text(f"""
        model m {{ input x: f32[4]; dense(1); {last} }}
        train {{ batch = 64; loss = bce; optimizer = sgd }}""")
    model, x = runtime.load(compiler.build("m.tvmnet")), samples()[0]
    y = x[:, :1] > 0
    assert model.evaluate(x, y)["accuracy"] == np.mean((model.predict(x) > even) == y)
    for wrong in (np.uint8(255) * y, np.sign(x[:, :1])):
        for method in (model.step, model.fit, model.evaluate, model.gradients):
            with pytest.raises(UserError, match="takes probabilities for bce, from 0 to 1"):
                method(x, wrong)


@needs("gcc")
def test_target_c_refuses_them_too():
    Path("m.tvmnet").write_text(
        "model m { input x: f32[1]; dense(1) }\ntrain { batch = 2; loss = bce; optimizer = sgd }"
    )
    artifact = compiler.build("m.tvmnet", target="c")
    library = Library(artifact, build_library(artifact, Path("model.so").absolute()))
    library["init"]()
    with pytest.raises(RefusedError, match="BAD_LABEL"):
        library.loss("step", Batch({"x": np.zeros((2, 1))}, np.array([[1.0], [-1.0]])))
