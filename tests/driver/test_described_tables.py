"""A spec that lists a table's columns, from training to its exports."""

import csv
import json
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import compiler
import runtime
from compiler.cli import main
from compiler.diagnostics import SpecError
from compiler.elaborate import read_network
from compiler.starter import new
from runtime.errors import UserError

SPEC = """
model rents {
  input numbers: f32[2]; input categories: i32[1]
  town: { embedding(5, 2); flatten } <- categories
  concat <- numbers, town
  dense(1)
}
data { label = "rent"; numbers = ["area"]; gaps = ["area"]; categories = ["town"] }
train { batch = 16; epochs = 60; loss = mse; optimizer = adam(lr=0.05); schedule = cosine }
"""
AREA, TOWN = np.arange(20.0, 116), np.resize(["Leeds", "York", "Hull"], 96)
RENT = 10 * AREA + 500 * (TOWN == "York")
FRAME = pd.DataFrame({"ref": [f"00{n}" for n in range(96)], "town": TOWN, "area": AREA})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rents")
    shutil.copytree(compiler.build(SPEC, folder / "untrained"), folder / "trained")
    FRAME.assign(rent=[f"${one:,.2f}" for one in RENT]).to_csv(folder / "rents.csv", index=False)
    assert main(["train", str(folder / "trained"), "--data", str(folder / "rents.csv")]) == 0
    return folder


def test_predict_gives_a_row_for_each_row_beside_its_id(folder, tmp_path):
    (tmp_path / "new.csv").write_text('area,town,ref\n50,YORK,007\n,,\n,Paris,"=1,2"\n')
    words = ["predict", str(folder / "trained"), "--data", str(tmp_path / "new.csv"), "--id", "ref"]
    assert main([*words, "-o", str(tmp_path / "out.csv")]) == 0
    header, known, empty, unknown = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert (header, known[0], empty, unknown[0]) == (["ref", "rent"], "007", ["", ""], "'=1,2")
    assert float(known[1]) == pytest.approx(1000, abs=30)
    assert main([*words, "-o", str(tmp_path / "out.jsonl")]) == 0
    assert json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])["ref"] == "007"
    assert main([*words, "-o", str(tmp_path / "out.npy")]) == 2


@pytest.mark.parametrize("y", ["rent", None, "array"])
def test_a_frame_trains_as_its_file_does(folder, y):
    model, trained = runtime.load(folder / "untrained"), runtime.load(folder / "trained")
    with pytest.raises(UserError, match="call fit first"):
        model.step(FRAME[:4], RENT[:4])
    frame, y = (FRAME, RENT) if y == "array" else (FRAME.assign(rent=RENT), y)
    model.fit(frame, y, progress=False)
    assert_array_equal(model.predict(FRAME), trained.predict(FRAME))
    assert_array_equal(model.predict({"town": "York", "area": 21}), model.predict(FRAME[1:2]))
    assert_array_equal(model.predict(FRAME.iloc[1]), model.predict(FRAME[1:2]))
    assert model.predict(FRAME[:0]).shape == (0, 1)
    loss = model.evaluate(FRAME[:4], RENT[:4])["loss"]
    assert model.step(FRAME[:4], RENT[:4]) == pytest.approx(loss, rel=0.01)


def test_new_says_what_to_do_with_a_frame(tmp_path):
    with pytest.raises(UserError, match=r"not a DataFrame\nhelp: .*to_csv"):
        new(tmp_path / "rents.tvmnet", data=FRAME, label="area")


def test_a_rebuild_learns_only_the_input_that_is_new(folder, tmp_path):
    artifact = shutil.copytree(folder / "trained", tmp_path / "rents")
    compiler.build(SPEC.replace("embedding(5", "embedding(3"), artifact, reinit="town.*")
    model = runtime.load(artifact)
    model.fit(FRAME[1:6], RENT[1:6], steps=1, progress=False)
    assert model.description.table.categories == (("hull", "york"),)
    assert model.description.table.fills == (np.median(AREA), 0)


def test_exports_say_what_their_inputs_mean(folder, tmp_path):
    artifact = shutil.copytree(folder / "trained", tmp_path / "rents")
    assert main(["export", str(artifact), "-o", str(tmp_path / "rents.onnx")]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "rents.onnx")
    legend = json.loads(session.get_modelmeta().custom_metadata_map["legend"])
    (area, _), (town,) = (legend["inputs"][name]["entries"] for name in ("numbers", "categories"))
    feeds = {
        "numbers": np.array([[50, 0], [area["if_missing"], 1]], np.float32),
        "categories": np.array([[town["codes"]["york"]], [town["unknown"]]], np.int32),
    }
    expected = runtime.load(artifact).predict({"area": [50, None], "town": ["York", "Paris"]})
    assert_allclose(session.run(None, feeds)[0], expected, rtol=1e-5)
    assert main(["build", str(artifact), "--target", "c", "-o", str(artifact)]) == 0
    assert json.loads((artifact / "c" / "legend.json").read_text()) == legend


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("f32[2]", "f32[3]", r"feed `input numbers: f32\[2\]; input categories: i32\[1\]`"),
        ('gaps = ["area"]', 'gaps = ["town"]', "`gaps` has 'town', which is not among"),
        ('= ["town"]', '= ["area"]', "lists the column 'area' twice"),
        ("embedding(5", "embedding(1", "of 2 rows or more"),
    ],
)
def test_the_lists_must_fit_the_model(old, new, message):
    with pytest.raises(SpecError, match=message):
        read_network(SPEC.replace(old, new))


def test_new_mentions_columns_for_a_text_beside_dates(tmp_path, capsys):
    rows = (f"my card is {'so ' * n}late,2024-01-{n + 1:02},{'ab'[n % 2]}\n" for n in range(28))
    (tmp_path / "t.csv").write_text("text,on,label\n" + "".join(rows))
    assert main(["new", "--data", str(tmp_path / "t.csv"), "-o", str(tmp_path / "t.tvmnet")]) == 0
    assert "--columns" in capsys.readouterr().err
