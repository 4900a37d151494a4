import csv
from dataclasses import replace

import numpy as np
import pytest

from runtime import data
from runtime.errors import UserError
from runtime.executors.base import OUTPUT, TARGET


@pytest.fixture
def write(tmp_path, signature):
    def write(model, outputs, name="out.csv", names=(), classes=(), labels=(), vocabulary=""):
        outputs = np.array(outputs, np.float32)
        dataset = data.from_arrays(signature([1]), np.zeros((len(outputs), 1)))
        dataset = replace(dataset, names=names, path=tmp_path)
        path = name and tmp_path / name
        parts = np.array_split(outputs, 2) if len(outputs) > 1 else [outputs]
        reading = data.Reading(vocabulary=vocabulary).with_names(
            TARGET, columns=labels, classes=classes
        )
        data.write_predictions([{OUTPUT: part} for part in parts], dataset, model, reading, path)
        if name and name.endswith(".csv"):
            with path.open(encoding="utf-8", newline="") as file:
                return list(csv.reader(file))
        return path

    return write


def test_classes_and_probabilities(write, signature):
    rows = write(signature([1], 2), [[0, 1e4], [np.log(3), 0]], classes=("a, b", "é"))
    assert rows[:2] == [["prediction", "p(a, b)", "p(é)"], ["é", "0.0", "1.0"]]
    assert rows[2][0] == "a, b"
    assert [float(cell) for cell in rows[2][1:]] == pytest.approx([0.75, 0.25])


def test_formulas_stay_text(write, signature):
    classes = ("=1+1", "@SUM(A1)", "-2+3", "+A1", "-1")
    files = [" =x.png", "b", "c", "d", "e"]
    rows = write(signature([1], 5), np.eye(5), names=files, classes=classes)
    assert [row[1] for row in rows[1:]] == ["'=1+1", "'@SUM(A1)", "'-2+3", "'+A1", "-1"]
    assert [rows[0][0], rows[1][0]] == ["file", "' =x.png"]
    regression = signature([1], target=[1], loss="mse")
    assert write(regression, [[-0.1]], labels=("=price",)) == [["'=price"], ["-0.1"]]


def test_bce(write, signature):
    binary = signature([1], target=[1], loss="bce")
    assert write(binary, [[1e4]], classes=("no", "yes"))[1] == ["yes", "0.0", "1.0"]
    several = signature([1], target=[2], loss="bce")
    assert write(several, [[0, -1e4]], labels=("a", "b")) == [["p(a)", "p(b)"], ["0.5", "0.0"]]


def test_a_row_for_each_position(write, signature):
    rows = write(signature([1], 2, target=[2]), [[[99, 0], [0, 99]]], vocabulary="\na")
    assert rows[1:] == [["0", "0", "\n", "1.0"], ["0", "1", "a", "1.0"]]


def test_npy_holds_the_raw_outputs(write, signature):
    outputs = np.arange(15, dtype=np.float32).reshape(5, 3)
    np.testing.assert_array_equal(np.load(write(signature([1]), outputs, "o.NPY")), outputs)


def test_standard_output(write, signature, capsys):
    write(signature([1], target=[2], loss=None), [[1, 2]], None)
    assert capsys.readouterr().out == "output_0,output_1\n1.0,2.0\n"


def test_nothing_is_lost(tmp_path, signature):
    model, old = signature([1]), tmp_path / "old.csv"
    old.write_text("a\n1\n")
    dataset = data.open_prediction(old, model, data.Reading(), data.Options())

    def interrupted():
        yield {OUTPUT: np.zeros((1, 3), np.float32)}
        raise KeyboardInterrupt

    def write(dataset, path):
        data.write_predictions(interrupted(), dataset, model, data.Reading(), path)

    for name, message in {
        "old.csv": "the data itself",
        "a.json": "csv",
        "old.csv/b.csv": "cannot write",
    }.items():
        with pytest.raises(UserError, match=message):
            write(dataset, tmp_path / name)
    with pytest.raises(KeyboardInterrupt):
        write(replace(dataset, path=None), old)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["a\n1\n"]


def test_probabilities_from_the_last_layer_are_not_squashed_again(write, signature):
    classes = signature([1], 2, activation="softmax")
    assert write(classes, [[0.25, 0.75]])[1] == ["1", "0.25", "0.75"]
    binary = signature([1], target=[1], loss="bce", activation="sigmoid")
    assert write(binary, [[0.25]])[1] == ["0", "0.75", "0.25"]
    several = signature([1], target=[2], loss="bce", activation="sigmoid")
    assert write(several, [[0.25, 1]])[1] == ["0.25", "1.0"]


@pytest.mark.parametrize(
    ("text", "width"), [("a,b\n1,0\n,\n\n3,0\n , \n,\n6,0\n,\n", 2), ("a\n1\n\n3\n\n\n6\n\n", 1)]
)
def test_an_empty_row_gets_an_empty_prediction(tmp_path, signature, text, width):
    model = signature([width], target=[1], loss=None)
    (tmp_path / "in.csv").write_text(text)
    dataset = data.open_prediction(tmp_path / "in.csv", model, data.Reading(), data.Options())
    for name in ("out.csv", "out.npy"):
        outputs = (
            {OUTPUT: batch.feeds["image"][:, :1].astype("f4")} for batch in dataset.batches(2)
        )
        data.write_predictions(outputs, dataset, model, data.Reading(), tmp_path / name)
    assert (tmp_path / "out.csv").read_text().split()[1:] == ["1.0", '""', "3.0", '""', '""', "6.0"]
    np.testing.assert_array_equal(
        np.load(tmp_path / "out.npy").T, [[1, np.nan, 3, np.nan, np.nan, 6]]
    )
