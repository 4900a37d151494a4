"""Scales and class names stay with the trained weights, whatever else a spec changes."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import compiler
import runtime
from benchmarks.workload import Batch
from compiler.cli import main
from runtime.errors import UserError
from tests.targets.c_program import Library, build_library, needs

pytestmark = pytest.mark.usefixtures("compilations")

BODY = "input x: f32[2]; h: { dense(4); tanh }; z: dense(1)"
X = np.random.default_rng(0).normal(3000, 900, (8, 2)).astype("f4")
Y = 70 * X[:, :1]
KINDS = ["ash", "elm", "oak", "ash"] * 2
HEADS = f"target y: f32[]; target kind: i32[]; {BODY}; c: dense(3) <- h; output c, z"


def spec(body=BODY, loss="mse"):
    training = f"train {{ batch = 8; loss = {loss}; optimizer = sgd }}" if loss else ""
    return f"model m {{ {body} }}\n{training}"


def trained(text, y):
    with runtime.load(compiler.build(text, "m")) as model:
        model.fit(X, y, progress=False)
        model.save()
        return model.predict(X)


def predicted(artifact):
    with runtime.load(artifact) as model:
        outputs = model.predict(X)
    return outputs["z"] if isinstance(outputs, dict) else outputs


@pytest.mark.parametrize(
    ("body", "loss"),
    [
        (BODY, "mse + 1e-4 * sum(z.weight ** 2)"),
        (f"target price: f32[1]; {BODY}", "mse(z, price)"),
        (f"target price: f32[1]; {BODY}", "abs(z - price)"),
        (f"{BODY}; output h, z", None),
        (BODY.replace("h:", "n = x + 0.01 * randn_like(x); h:"), "mse"),
        (BODY.replace("x:", "renamed:") + "; dropout(0.1); last: flatten", "mse"),
    ],
)
def test_an_edit_that_keeps_the_weights_keeps_the_predictions(body, loss):
    expected = trained(spec(), Y)
    assert expected.min() > 1e4
    shutil.copy("m/params.safetensors", "copy.safetensors")
    for number, params in enumerate(["m"] + ["copy.safetensors"] * ("renamed" not in body)):
        built = compiler.build(spec(body, loss), f"other{number}", params=params)
        assert_allclose(predicted(built), expected, 1e-6)
    for text in (spec(body, loss), spec()):
        assert_allclose(predicted(compiler.build(text, "m")), expected, 1e-6)
        with runtime.load("m") as model:
            if model.meta["training"]:
                assert 0 < np.abs(model.gradients(X, Y)["z.bias"]) < 3


@pytest.mark.parametrize(
    ("body", "loss", "fault"),
    [
        (f"{BODY}; k = z / 1000", "mse", "is not an output now"),
        (f"{BODY}; k = z / 1000; output z, k", None, "'k' is computed from it"),
        (BODY, "bce", "does not fit the new spec"),
        (f"target a: f32[1]; target b: f32[1]; {BODY}", "z * a + b", "cannot be told"),
        (BODY.replace("h:", "normalize(5, 2); h:"), "mse", "scaled twice"),
        (BODY.replace("[2];", "[1, 2]; flatten;"), "mse", "has another shape"),
    ],
)
def test_a_build_that_would_lose_a_scale_is_refused_with_a_way_out(body, loss, fault):
    expected = trained(spec(), Y)
    with pytest.raises(UserError, match=fault) as refusal:
        compiler.build(spec(body, loss), "m")
    assert_allclose(predicted("m"), expected, 0)
    compiler.build(
        spec(body, loss), "m", reinit=str(refusal.value).split("--reinit '")[1].split("'")[0]
    )


@needs("gcc")
def test_a_declared_target_is_scaled_alike_everywhere():
    text = spec(f"target y: f32[]; {BODY}; output h, z", "mse(z, y)")
    expected, y = trained(text, Y[:, 0])["z"], Y[:, 0].copy()
    assert expected.min() > 1e4
    loss = pytest.approx(np.square(expected - Y).mean(), 1e-4)
    assert runtime.load("m").evaluate(X, y)["loss"] == loss
    assert main(["export", "m"]) == 0
    assert_allclose(onnxruntime.InferenceSession("m.onnx").run(["z"], {"x": X})[0], expected, 1e-5)
    artifact = compiler.build("m", "m-c", target="c")
    library = Library(artifact, build_library(artifact, Path("model.so").absolute()))
    library["init"]()
    batch = Batch({"x": X}, {"y": y})
    assert library.loss("evaluate", batch) == loss
    assert_allclose(library.predict_several(batch, {"h": None, "z": (8, 1)})["z"], expected, 1e-5)


@pytest.mark.parametrize("ending", ["output c, z", "p: softmax <- c; output p, z"])
def test_a_model_that_only_predicts_writes_the_same_table(ending):
    trained(spec(HEADS, "cross_entropy(c, kind) + mse(z, y)"), {"y": Y[:, 0], "kind": KINDS})
    compiler.build(spec(HEADS.replace("output c, z", ending), None), "small", params="m")
    np.save("x.npy", X)
    for name in ("m", "small"):
        assert main(["predict", name, "--data", "x.npy", "-o", f"{name}.csv"]) == 0
    expected, found = pd.read_csv("m.csv"), pd.read_csv("small.csv")
    assert set(expected["c"]) <= set(KINDS)
    assert expected["z"].min() > 1e4
    found.columns = [name.replace("p=", "c=") if name != "p" else "c" for name in found]
    pd.testing.assert_frame_equal(found, expected, rtol=1e-5)
