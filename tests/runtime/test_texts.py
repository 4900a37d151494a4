"""Texts through an artifact's tokenizer, from files and from Python."""

import csv
import json
import shutil
import sys
from functools import cache

import numpy as np
import pandas as pd
import pytest

import compiler
import runtime
from runtime.artifact import ArtifactWriter, read_artifact
from runtime.cli import main
from runtime.data.tokens import TOKENIZER
from runtime.errors import UserError
from tests.data.tokenizer import library, sentences
from tests.runtime.support import bits

SPECS = {
    "classify": """
        model classify {
          input input_ids: i32[..12]; input token_type_ids: i32[..12]
          words: embedding(40, 8) <- input_ids; types: embedding(2, 8) <- token_type_ids
          add <- words, types; tanh; mean(0); dense(2)
        }
        train { batch = 8; loss = cross_entropy; optimizer = adam(lr=0.05); epochs = 2 }
        data { label = "mood"; columns = ["text"]; holdout = 0.25 }
    """,
    "regress": """
        model regress { input input_ids: i32[..12]; embedding(40, 8); mean(0); dense(1) }
        train { batch = 8; loss = mse; optimizer = adam(lr=0.05); epochs = 30 }
    """,
    "embed": """
        model embed {
          input input_ids: i32[..12]; target positive: i32[..12]
          vector: { embedding(40, 8); mean(0) }
          other: reuse(vector) <- positive
          output vector
        }
        train { batch = 8; loss = contrastive(vector, other); optimizer = adam; epochs = 2 }
        data { columns = ["question", "answer"] }
    """,
}
TEXTS = sentences(40)
MOODS = ["glad" if "good" in text else "sad" for text in TEXTS]


def padding_library():
    tokenizer = library()
    tokenizer.add_special_tokens(["[PAD]"])
    return tokenizer


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @cache
    def build(name):
        path = compiler.build(SPECS[name], out=tmp_path_factory.mktemp(name) / "a")
        artifact = read_artifact(path)
        files = {**artifact.files, TOKENIZER: padding_library().to_str().encode()}
        with ArtifactWriter(path) as writer:
            writer.write(artifact.meta, files, artifact.learned)
        return path

    return build


@pytest.fixture
def fresh(built, tmp_path):
    return lambda name, copy="a": str(shutil.copytree(built(name), tmp_path / f"{name}-{copy}"))


def saved(path, **columns):
    pd.DataFrame(columns).to_csv(path, index=False)
    return str(path)


def tokens(texts):
    tokenizer = library()
    tokenizer.enable_truncation(12)
    encodings = tokenizer.encode_batch(texts)
    return {
        "input_ids": [one.ids for one in encodings],
        "token_type_ids": [one.type_ids for one in encodings],
    }


@pytest.mark.parametrize(
    "kind", [list, tuple, np.array, pd.Series, lambda x: {"input_ids": x}, lambda x: {"Text": x}]
)
def test_texts_are_predicted_as_their_tokens_are(built, kind):
    model = runtime.load(built("classify"))
    np.testing.assert_array_equal(model.predict(kind(TEXTS)), model.predict(tokens(TEXTS)))


@pytest.mark.parametrize("dtype", [object, "str", "category"])
def test_a_missing_cell_is_an_empty_text(built, dtype):
    model, column = runtime.load(built("classify")), pd.Series([None, "good day"], dtype=dtype)
    for given in (column, column.to_frame("text")):
        np.testing.assert_array_equal(model.predict(given), model.predict(["", "good day"]))


def test_type_ids_may_be_left_out(built):
    model = runtime.load(built("classify"))
    np.testing.assert_array_equal(model.predict(tokens(TEXTS)["input_ids"]), model.predict(TEXTS))


def padded(texts, direction="right"):
    tokenizer = padding_library()
    tokenizer.enable_truncation(12)
    tokenizer.enable_padding(direction=direction, pad_id=tokenizer.token_to_id("[PAD]"), length=15)
    encodings = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([one.ids for one in encodings]),
        "token_type_ids": np.array([one.type_ids for one in encodings]),
        "attention_mask": np.array([one.attention_mask for one in encodings]),
    }


@pytest.mark.parametrize("name", ["classify", "regress"])
@pytest.mark.parametrize("direction", ["left", "right"])
def test_padding_is_dropped_by_its_mask_or_else_refused(built, name, direction):
    model, given = runtime.load(built(name)), padded(TEXTS, direction)
    lists = tokens(TEXTS)
    lists["attention_mask"] = [[1] * len(ids) for ids in lists["input_ids"]]
    for x in (given, lists):
        np.testing.assert_array_equal(model.predict(x), model.predict(TEXTS))
    assert model.evaluate(given, [0, 1] * 20) == model.evaluate(TEXTS, [0, 1] * 20)
    for batches in [(given, [0, 1] * 20)], [(TEXTS[:8], [0, 1] * 4), (TEXTS[8:], [0, 1] * 16)]:
        assert model.evaluate(batches) == pytest.approx(model.evaluate(TEXTS, [0, 1] * 20))
    for x in (given["input_ids"], given["input_ids"].tolist()):
        with pytest.raises(UserError, match=r"(?s)sample 0: .* is padded.*'attention_mask'"):
            model.predict(x)
    with pytest.raises(UserError, match="'attention_mask' has another shape"):
        model.predict({**given, "attention_mask": given["attention_mask"][:, 1:]})


def test_a_second_text_loses_its_padding_too(built):
    model, pair = runtime.load(built("embed")), (TEXTS[:8], TEXTS[8:16])
    assert model.evaluate(*map(padded, pair)) == model.evaluate(*pair)


def test_a_renamed_label_column_trains_on_the_stored_classes(fresh, tmp_path, capsys):
    path = fresh("classify")
    assert main(["train", path, "--data", saved(tmp_path / "a.csv", text=TEXTS, mood=MOODS)]) == 0
    renamed = ["train", path, "--data", saved(tmp_path / "b.csv", text=TEXTS, Humeur=MOODS)]
    assert main(renamed) != 0
    assert "give --label COLUMN" in capsys.readouterr().err
    assert main([*renamed, "--label", "Humeur"]) == 0
    reading = runtime.load(path).description
    assert (reading.labels, reading.classes) == (("Humeur",), ("glad", "sad"))


@pytest.mark.parametrize(
    ("labels", "change"),
    [(["glad", "sad", "calm", "calm"], "give the spec 3 outputs, "), (["up", "down"] * 2, "")],
)
def test_new_classes_get_their_recipe(fresh, labels, change):
    model = runtime.load(fresh("classify"))
    model.fit(TEXTS, MOODS, progress=False)
    (head,) = model.meta["outputs"][0]["heads"]
    with pytest.raises(UserError, match=f"for new classes, {change}build with --reinit '{head}"):
        model.fit(TEXTS[:4], labels)


def test_pairs_are_encoded_together(built, caplog):
    model, pairs = runtime.load(built("classify")), list(zip(TEXTS, TEXTS[::-1], strict=True))
    for _ in range(2):
        np.testing.assert_array_equal(model.predict(pairs), model.predict(tokens(pairs)))
    cut = sum(len(one) > 12 for one in library().encode_batch(pairs))
    assert caplog.text.count(f"{cut} of 40 pairs of texts were cut") == 1
    assert model.predict([]).shape == (0, 2)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ("one text", "give texts in a list"),
        (("a", "b"), "could be one pair"),
        (["a", None], "sample 1: None is neither a text nor a pair"),
        (["a", ("b", "c", "d")], "sample 1: .* is neither"),
        (["a", "b \ud83d"], r"sample 1: the text holds '\\ud83d'"),
    ],
)
def test_what_is_no_text_is_refused(built, x, message):
    with pytest.raises(UserError, match=message):
        runtime.load(built("classify")).predict(x)


@pytest.mark.parametrize(
    ("learned", "other", "message"),
    [(["a"], [("good", "day")], "this is a pair"), (["a", "b"], ["good"], "this is one text")],
)
def test_a_model_keeps_to_single_texts_or_to_pairs(fresh, learned, other, message):
    model = runtime.load(fresh("regress"))
    frame = pd.DataFrame({**dict.fromkeys(learned, TEXTS), "y": np.linspace(0, 1, len(TEXTS))})
    model.fit(frame, "y", epochs=1)
    with pytest.raises(UserError, match=f"sample 0: .*{message}"):
        model.predict(other)


def test_a_missing_library_is_named(built, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    model = runtime.load(built("classify"))
    assert model.predict([[1, 2]]).shape == (1, 2)
    with pytest.raises(UserError, match="pip install tokenizers"):
        model.predict(["a"])


def test_a_file_a_frame_and_lists_train_alike(fresh, tmp_path, capsys):
    path, data = fresh("classify"), saved(tmp_path / "a.csv", mood=MOODS, id=range(40), text=TEXTS)
    assert main(["train", path, "--data", data]) == 0
    said, cut = capsys.readouterr().err, sum(len(one) > 12 for one in library().encode_batch(TEXTS))
    assert "validating on 10 samples" in said
    assert "input 'input_ids': the tokens of 'text'" in said
    assert "target 'mood': the classes 'glad', 'sad'" in said
    assert f"{cut} of 40 texts were cut at the model's context of 12 tokens" in said
    trained, frame = runtime.load(path), pd.read_csv(data)
    assert trained.description.texts == ("text",)
    for index, given in enumerate([(frame,), (frame, "mood"), (frame, frame.mood), (TEXTS, MOODS)]):
        model = runtime.load(fresh("classify", index))
        model.fit(*given, progress=False)
        assert bits(model.get_params()) == bits(trained.get_params())
        assert model.evaluate(*given) == trained.evaluate(TEXTS, MOODS)
        np.testing.assert_array_equal(model.predict(frame), trained.predict(TEXTS))
    assert main(["eval", path, "--data", data, "--json"]) == 0
    captured = capsys.readouterr()
    assert json.loads(captured.out)["held_out"]["samples"] == 10
    assert f"{cut} of 40 texts were cut" in captured.err


def test_valid_replaces_the_holdout_which_then_gives_way(fresh, tmp_path, capsys):
    path, data = fresh("classify"), saved(tmp_path / "a.csv", text=TEXTS, mood=MOODS)
    assert main(["train", path, "--data", data, "--valid", data]) == 0
    assert "training on 40 samples" in capsys.readouterr().err
    assert main(["train", path, "--data", data]) == 0
    assert "held out to validate on, since all have been trained on" in capsys.readouterr().err


def test_predictions_have_a_row_for_each_row(fresh, tmp_path, capsys):
    path, texts = fresh("classify"), [*TEXTS, "", 'a "good", day']
    model = runtime.load(path)
    model.fit(TEXTS, MOODS, progress=False, save=True)
    scores = model.predict(texts)
    (tmp_path / "a.txt").write_text("\n".join(texts) + "\n")
    for data in (saved(tmp_path / "a.csv", comment=texts), str(tmp_path / "a.txt")):
        assert main(["predict", path, "--data", data]) == 0
        captured = capsys.readouterr()
        assert "1 of the texts is empty" in captured.err
        header, *rows = csv.reader(captured.out.splitlines())
        assert header == ["prediction", "p(glad)", "p(sad)"]
        assert [row[0] for row in rows] == np.take(["glad", "sad"], scores.argmax(1)).tolist()
        chances = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
        np.testing.assert_allclose(np.array([row[1:] for row in rows], float), chances, atol=1e-6)


def test_a_regression_is_scaled(fresh, tmp_path):
    prices = np.array([5000 + 1000 * (mood == "glad") for mood in MOODS])
    path, data = fresh("regress"), saved(tmp_path / "a.csv", note=TEXTS, price=prices)
    assert main(["train", path, "--data", data]) == 0
    model = runtime.load(path)
    assert model.description.scales["<target>"].mean == pytest.approx((prices.mean(),))
    assert np.abs(model.predict(TEXTS)[:, 0] - prices).mean() < 250


def test_embedding_trains_on_pairs_and_predicts_from_one_text(fresh, tmp_path):
    answers = [" ".join(text.split()[::-1][:4]) for text in TEXTS]
    path, data = fresh("embed"), saved(tmp_path / "a.csv", answer=answers, question=TEXTS)
    assert main(["train", path, "--data", data]) == 0
    trained, pairs = runtime.load(path), list(zip(TEXTS, answers, strict=True))
    ways = [(pairs,), (TEXTS, answers), (TEXTS, {"positive": answers}), (pd.read_csv(data),)]
    for index, given in enumerate(ways):
        model = runtime.load(fresh("embed", index))
        model.fit(*given, valid=pairs[:2], progress=False)
        assert bits(model.get_params()) == bits(trained.get_params())
    ids = [tokens(texts[:8])["input_ids"] for texts in (TEXTS, answers)]
    assert model.step(pairs[:8]) == trained.step(*ids)
    vectors = runtime.load(path).predict(TEXTS)
    for given in (data, saved(tmp_path / "b.csv", sentence=TEXTS)):
        assert main(["predict", path, "--data", given, "-o", str(tmp_path / "v.npy")]) == 0
        np.testing.assert_array_equal(np.load(tmp_path / "v.npy"), vectors)
    assert main(["predict", path, "--data", data, "-o", str(tmp_path / "v.tsv")]) == 0
    np.testing.assert_array_equal(np.loadtxt(tmp_path / "v.tsv", np.float32, skiprows=1), vectors)
    with pytest.raises(UserError, match="sample 0: the model learns from pairs"):
        model.step(TEXTS[:2])
    with pytest.raises(UserError, match="5 is not a list of texts"):
        model.step(TEXTS[:2], 5)
