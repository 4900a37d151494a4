"""Samples of different lengths, through the Python API and the commands."""

import csv
import json
import shutil
from functools import cache

import numpy as np
import pandas as pd
import pytest

import compiler
import runtime
from runtime.cli import main
from runtime.errors import UserError
from tests.runtime.support import bits, loss_and_accuracies, saved_state, signal_at_call

SPECS = {
    "tagger": """
        model tagger { input ids: i32[..9]; embedding(12, 8); attention(2); dense(3) }
        train { batch = 4; loss = cross_entropy(weight=[1, 2, 4]); optimizer = sgd(lr=0.1) }
    """,
    "tied": """
        model tied {
          input ids: i32[..9]; input extra: f32[..9, 8]
          words: embedding(12, 8) <- ids; add <- words, extra; mean(0); dense(3)
        }
        train { batch = 4; loss = cross_entropy; optimizer = adam(lr=0.05) }
    """,
    "filter": """
        model filter { input x: f32[2, ..9]; conv1d(2, 3) }
        train { batch = 4; loss = mse; optimizer = sgd(lr=0.1) }
    """,
    "pooled": """
        model pooled { input x: f32[..4, 2]; dense(4); dropout(0.2); mean(0); dense(2) }
        train { batch = 4; loss = cross_entropy; optimizer = adam(lr=0.05) }
    """,
}
SPECS["formula"] = """
    model formula {
      input ids: i32[..9]; target tags: i32[dim(ids, 0)]
      words: embedding(12, 8); scores: dense(3)
    }
    train {
      batch = 4; optimizer = sgd(lr=0.1)
      loss = cross_entropy(scores, tags) + mse(scores, words[:, :3])
    }
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return cache(lambda name: compiler.build(SPECS[name], out=tmp_path_factory.mktemp(name) / "a"))


@pytest.fixture
def fresh(built, tmp_path):
    return lambda name, copy="a": shutil.copytree(built(name), tmp_path / f"{name}-{copy}")


def tagged(count, seed=0):
    random = np.random.default_rng(seed)
    ids = [random.integers(12, size=length) for length in random.integers(1, 10, count)]
    return ids, [one % 3 for one in ids]


def signals(count):
    random = np.random.default_rng(0)
    x = [500 + 40 * random.normal(size=(2, n)) for n in random.integers(3, 10, count)]
    return x, [3 * one[::-1, 1:-1] for one in x]


def lines(path, *samples):
    path.write_text("".join(json.dumps(one) + "\n" for one in samples))
    return str(path)


def test_each_sample_is_predicted_as_it_would_be_alone(fresh):
    model, (ids, _) = runtime.load(fresh("tagger")), tagged(11)
    together = model.predict([one.tolist() for one in ids])
    assert type(together) is list
    for one, output in zip(ids, together, strict=True):
        np.testing.assert_allclose(output, model.predict(one[None])[0], atol=1e-6)


def test_an_output_is_a_list_if_the_samples_were_and_it_varies(fresh):
    tagger, tied = runtime.load(fresh("tagger")), runtime.load(fresh("tied"))
    rectangle = [[1, 2], [3, 4]]
    assert type(tagger.predict(rectangle)) is list
    np.testing.assert_array_equal(tagger.predict(rectangle), tagger.predict(np.array(rectangle)))
    assert tagger.predict([]) == []
    pooled = tied.predict({"ids": [[1, 2], [3]], "extra": [np.ones((2, 8)), np.ones((1, 8))]})
    assert pooled.shape == (2, 3)
    assert tied.predict({"ids": rectangle, "extra": np.ones((2, 2, 8))}).shape == (2, 3)


def test_scores_are_over_all_real_positions(fresh):
    model, (ids, tags) = runtime.load(fresh("tagger")), tagged(11)
    scores, labels = np.concatenate(model.predict(ids)), np.concatenate(tags)
    losses = np.log(np.exp(scores).sum(1)) - scores[np.arange(len(labels)), labels]
    assert loss_and_accuracies(model.evaluate(ids, tags)) == pytest.approx(
        {
            "loss": np.average(losses, weights=np.take([1, 2, 4], labels)),
            "accuracy": np.mean(scores.argmax(1) == labels),
        }
    )


@pytest.mark.parametrize("name", ["tagger", "formula"])
def test_accumulated_batches_update_as_one_would(built, tmp_path, name):
    halved = SPECS[name].replace("batch = 4", "batch = 2; accumulate = 2")
    whole, parts = runtime.load(built(name)), runtime.load(compiler.build(halved, tmp_path / "a"))
    (ids, tags), before = tagged(4), whole.get_params()
    gradients = whole.gradients(ids, tags)
    assert parts.evaluate(ids, tags) == pytest.approx(whole.evaluate(ids, tags))
    parts.step(ids[:2], tags[:2])
    parts.step(ids[2:], tags[2:])
    for own, after in parts.get_params().items():
        np.testing.assert_allclose(after, before[own] - 0.1 * gradients[own], atol=1e-6)


def test_numbers_are_scaled_by_their_real_positions(fresh):
    model, (x, y) = runtime.load(fresh("filter")), signals(30)
    model.fit(x, y, epochs=30, progress=False)
    scale = model.description.scales["x"]
    assert scale.mean == pytest.approx(np.hstack(x).mean(1))
    assert scale.std == pytest.approx(np.hstack(x).std(1))
    errors = np.hstack(model.predict(x)) - np.hstack(y)
    assert np.abs(errors).max() < 1
    assert model.evaluate(x, y)["loss"] == pytest.approx(np.mean(errors**2), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "x", "y", "message"),
    [
        ("tagger", [[1], [2] * 10], None, "sample 1: input 'ids' is too long: .* 10, .* 1 to 9"),
        ("tagger", [[1], [2, 3], []], None, "sample 2: input 'ids' is empty"),
        ("tagger", [[1], [[2, 3]]], None, r"sample 1: input 'ids' has shape \[1, 2\], .* \[1..9\]"),
        ("tagger", [[1], [2, 3.5]], None, "sample 1: input 'ids' takes integers, not float64"),
        ("tagger", [[1, 2], [3], [12, 1]], None, "sample 2: token 12 is out of range"),
        ("tagger", [[1, 2], [3]], [[0, 1], [3]], "sample 1: label 3 is out of range"),
        ("tagger", [[1, 2], [3]], [[0, 1], [0, 1]], "sample 1: the target has length 2, but"),
        ("tagger", [[1, 2], [3, 4]], [[0, 1], [0]], "sample 1: the target has length 1, but"),
        ("tagger", [[1, 2], [3]], [[0, 1]], "the target has 1 samples, but input 'ids' has 2"),
        ("tagger", 5, [[0, 1], [0]], r"input 'ids' has shape \[\]"),
        ("tagger", ["some text"], None, "the artifact has no tokenizer"),
        ("filter", [np.ones((2, 3)), np.ones((2, 2))], None, "sample 1: input 'x' is too short"),
        ("filter", [np.ones((2, 3)), np.ones((3, 4))], None, r"sample 1: .* shape \[3, 4\]"),
        (
            "tied",
            {"ids": [[1, 2], [3]], "extra": np.ones((2, 2, 8))},
            None,
            "sample 1: input 'extra' has length 2, but input 'ids' has 1",
        ),
    ],
)
def test_a_mistake_names_its_sample(built, name, x, y, message):
    model = runtime.load(built(name))
    with pytest.raises(UserError, match=message):
        model.predict(x) if y is None else model.step(x, y)


def test_a_sample_that_is_not_finite_is_named(built):
    x, y = signals(5)
    x[3][1, 2] = np.nan
    with pytest.raises(UserError, match="sample 3: input 'x' holds nan"):
        runtime.load(built("filter")).evaluate(x, y)


def test_a_sample_trained_on_in_a_rectangle_is_never_held_out_of_a_list(fresh):
    model, random = runtime.load(fresh("pooled")), np.random.default_rng(0)
    seen, new = random.normal(size=(20, 3, 2)), random.normal(size=(4, 4, 2))
    model.fit(seen, np.arange(20) % 2, epochs=1, progress=False)
    history = model.fit([*new, *seen], np.arange(24) % 2, 1, valid_fraction=0.5, progress=False)
    assert history[0]["samples"] == 20


def test_an_interrupted_run_ends_bit_for_bit_alike(fresh, monkeypatch):
    random = np.random.default_rng(0)
    x, y = [random.normal(size=(n, 2)) for n in random.integers(1, 5, 30)], np.arange(30) % 2
    paths = fresh("pooled"), fresh("pooled", "b")

    def fit(path):
        runtime.load(path).fit(x, y, 3, valid_fraction=0.2, save=True, progress=False)

    fit(paths[0])
    signal_at_call(monkeypatch, "learn", 9)
    with pytest.raises(KeyboardInterrupt):
        fit(paths[1])
    fit(paths[1])
    assert saved_state(paths[0]) == saved_state(paths[1])


def test_json_lines_train_as_lists_do(fresh, tmp_path, capsys):
    (ids, tags), paths = tagged(10), (fresh("tagger"), fresh("tagger", "b"))
    pairs = zip(ids, tags, strict=True)
    samples = [{"id": "a", "tags": y.tolist(), "ids": x.tolist()} for x, y in pairs]
    data = lines(tmp_path / "a.jsonl", *samples)
    assert main(["train", str(paths[0]), "--data", data, "--label", "tags", "--epochs", "2"]) == 0
    assert "input 'ids': tokens, of lengths from 1 to 8" in capsys.readouterr().err
    model = runtime.load(paths[1])
    model.fit(ids, tags, 2, progress=False)
    assert bits(runtime.load(paths[0]).get_params()) == bits(model.get_params())
    assert main(["eval", str(paths[0]), "--data", data, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {**model.evaluate(ids, tags), "samples": 10}


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"ids": [1] * 10}, "line 2: input 'ids' is too long"),
        ({"ids": [1, 40]}, "line 2: token 40 is out of range"),
        ({"other": 1}, "line 2, column 'ids': the field is missing"),
        ([1, 2], "line 2 is not an object"),
    ],
)
def test_a_mistake_in_json_lines_names_its_line(built, tmp_path, capsys, second, message):
    data = lines(tmp_path / "a.jsonl", {"ids": [1]}, second)
    assert main(["predict", str(built("tagger")), "--data", data]) == 2
    assert message in capsys.readouterr().err


def test_varying_outputs_in_files(built, tmp_path, capsys):
    x = [one / 500 for one in signals(6)[0]]
    x[5] = x[4]  # so that the last batch is a rectangle
    data = lines(tmp_path / "a.jsonl", *({"x": one.tolist()} for one in x))
    expected = runtime.load(built("filter")).predict(x)

    def written(name):
        status = main(["predict", str(built("filter")), "--data", data, "-o", str(tmp_path / name)])
        return status or tmp_path / name

    for line, one in zip(written("o.jsonl").read_text().splitlines(), expected, strict=True):
        np.testing.assert_allclose(json.loads(line)["output"], one, atol=1e-6)
    archive = np.load(written("o.npz"))
    assert archive["output.lengths"].tolist() == [one.shape[1] for one in expected]
    np.testing.assert_allclose(archive["output"], np.hstack(expected).T, atol=1e-6)
    header, *rows = csv.reader(written("o.csv").read_text().splitlines())
    assert header == ["sample", "position", "output_0", "output_1"]
    wanted = [[i, at, *row] for i, one in enumerate(expected) for at, row in enumerate(one.T)]
    np.testing.assert_allclose(np.array(rows, float), wanted, atol=1e-6)
    assert written("o.npy") == 2
    assert "a .npy file holds samples of one length" in capsys.readouterr().err


def test_empty_cells_end_a_sample_only_at_its_end(fresh, tmp_path, capsys):
    path, table = str(fresh("pooled")), tmp_path / "a.csv"
    table.write_text("a,b,c,d,e,f,label\n1,2,3,4,5,6,0\n1,2,,,,,1\n3,2,1,0,,,1\n")
    assert main(["eval", path, "--data", str(table), "--json"]) == 0
    x = [[[1, 2], [3, 4], [5, 6]], [[1, 2]], [[3, 2], [1, 0]]]
    expected = runtime.load(path).evaluate(x, [0, 1, 1])
    assert json.loads(capsys.readouterr().out) == {**expected, "samples": 3}
    for row, column in (("1,2,3,,,,1", "d"), ("1,2,,,5,6,1", "c"), (",,,,,,1", "a")):
        table.write_text(f"a,b,c,d,e,f,label\n1,2,3,4,5,6,0\n1,2,3,4,5,6,0\n{row}\n")
        assert main(["eval", path, "--data", str(table)]) == 2
        assert f"row 4, column '{column}': the cell is empty" in capsys.readouterr().err


def test_a_tagger_takes_and_writes_names(fresh, tmp_path, capsys):
    names, ids = ["B", "I", "O"], [[5, 9, 2], [7], [1, 3], [4, 4, 8, 0]]
    numbers = [[0, 1, -100], [2], [2, 0], [2, 2, 0, 1]]
    tags = [[names[n] if n >= 0 else n for n in own] for own in numbers]
    plain, frame = runtime.load(fresh("tagger")), pd.DataFrame({"ids": ids, "tags": tags})
    plain.fit(ids, numbers, progress=False)
    path, lines = str(fresh("tagger", "file")), str(tmp_path / "a.jsonl")
    frame.to_json(lines, orient="records", lines=True)
    assert main(["train", path, "--data", lines]) == 0
    models = [runtime.load(path)]
    for index, given in enumerate([(ids, tags), (frame, "tags"), (frame, frame.tags)]):
        models.append(runtime.load(fresh("tagger", index)))
        models[-1].fit(*given, progress=False)
    for model in models:
        assert bits(model.get_params()) == bits(plain.get_params())
        assert model.description.classes == tuple(names)
    capsys.readouterr()
    assert main(["predict", path, "--data", lines]) == 0
    written = [row["prediction"] for row in csv.DictReader(capsys.readouterr().out.splitlines())]
    assert written == [names[n] for own in model.predict(frame) for n in own.argmax(1)]
    with pytest.raises(UserError, match="sample 1: 'X' is not a class"):
        model.evaluate(ids[:2], [["O", "O", "O"], ["X"]])


def test_words_for_numbers_are_called_text(built):
    with pytest.raises(UserError, match="takes real numbers, not text"):
        runtime.load(built("pooled")).predict([[["a", "b"]]])
