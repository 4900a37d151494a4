"""Data frames and class names, on every call of the Python API."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import runtime
from runtime.cli import main
from runtime.errors import UserError
from tests.runtime.support import bits, clusters, line

X, Y = clusters(40)
NAMES = np.array(["cat", "dog", "eel"])
FRAME = pd.DataFrame(X, columns=list("abcdef")).assign(pet=NAMES[Y])
SHUFFLED = FRAME[["pet", *"fedcba"]].assign(note="hello")


@pytest.mark.parametrize("first", ["table", "column's name", "series", "step"])
def test_columns_go_by_name_on_every_path(fresh, tmp_path, first):
    directory = fresh("classifier")
    if first == "table":
        FRAME.to_csv(tmp_path / "t.csv")
        assert main(["train", str(directory), "--data", str(tmp_path / "t.csv")]) == 0
    else:
        with runtime.load(directory) as model:
            if first == "step":
                model.step(FRAME[:8], "pet")
            else:
                model.fit(FRAME, FRAME["pet"] if first == "series" else "pet")
            model.save()
    model, twin = runtime.load(directory), runtime.load(directory)
    assert (model.description.labels, model.description.classes) == (("pet",), tuple(NAMES))
    assert_array_equal(model.predict(SHUFFLED), twin.predict(X))
    assert model.predict(SHUFFLED[:0]).shape == (0, 3)
    for y in ("pet", SHUFFLED["pet"], SHUFFLED[["pet"]], NAMES[Y], list(NAMES[Y]), Y, pd.Series(Y)):
        assert model.evaluate(SHUFFLED, y) == twin.evaluate(X, Y)
    assert bits(model.gradients(SHUFFLED[:8], "pet")) == bits(twin.gradients(X[:8], Y[:8]))
    assert model.step({"x": SHUFFLED[:8]}, Y[:8]) == twin.step(X[:8], Y[:8])
    model.fit(SHUFFLED, "pet", valid=(SHUFFLED, "pet"))
    twin.fit(X, Y)
    assert bits(model.get_params()) == bits(twin.get_params())


@pytest.mark.parametrize("columns", [list("abcd"), range(4)])
def test_several_targets_go_by_name_too(load, columns):
    model, (x, y) = load("linear"), line(20)
    inputs, targets = pd.DataFrame(x, columns=columns), pd.DataFrame(y, columns=["p", "q"])
    model.fit(inputs, targets)
    assert model.evaluate(inputs.iloc[:, ::-1], targets[["q", "p"]]) == model.evaluate(x, y)


def test_a_frame_for_one_input_keeps_its_names(load):
    model, (x, y) = load("linear"), line(20)
    frame = pd.DataFrame(x, columns=list("abcd"))
    model.fit({"x": frame}, y)
    for given in ({"x": frame[list("dcba")]}, frame[list("dcba")]):
        assert_array_equal(model.predict(given), model.predict(x))


def test_a_frames_columns_are_never_pixels(load):
    model, counts = load("linear"), np.array([[0, 1, 128, 255]])
    assert_array_equal(model.predict(pd.DataFrame(counts, dtype="uint8")), model.predict(counts))


def test_numbers_that_name_classes_are_never_taken_for_indices(load):
    model, frame = load("classifier"), FRAME.assign(pet=Y + 1)
    model.fit(frame, "pet")
    expected = model.evaluate(frame, "pet")
    for y in (Y, Y + 1, frame["pet"], (Y + 1).astype(str)):
        assert model.evaluate(X, y) == expected
    with pytest.raises(UserError, match="could be the names of the classes '1', '2', '3', or"):
        model.evaluate(X[Y > 0], Y[Y > 0])


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME.rename(columns={"c": "cc"}), "there is no column 'c'"),
        (FRAME.assign(b=FRAME["b"].shift()), "sample 0, column 'b': the cell is empty"),
        (FRAME.assign(b=pd.array([1, None] * 20)), "sample 1, column 'b': the cell is empty"),
        (FRAME.assign(b="tall"), "sample 0, column 'b': 'tall' is not a finite number"),
        (FRAME.assign(pet=["cat", None] * 20), "sample 1, column 'pet': the label is empty"),
        (FRAME.assign(pet="cats"), "'cats' is not a class"),
        (X, "x is not a data frame"),
    ],
)
def test_mistakes(load, frame, message):
    model = load("classifier")
    model.fit(FRAME, "pet", epochs=1)
    with pytest.raises(UserError, match=message):
        model.evaluate(frame, "pet")


def test_fit_says_how_it_reads_before_the_first_step(load, capsys):
    load("classifier").fit(FRAME, "pet", valid_fraction=0.25)
    said = capsys.readouterr().err.partition("epoch 1/")[0]
    assert "target 'pet': the classes 'cat', 'dog', 'eel'\n" in said
    assert "validating on 10 samples" in said
    load("classifier").fit(FRAME, "pet", progress=False)
    assert not capsys.readouterr().err
