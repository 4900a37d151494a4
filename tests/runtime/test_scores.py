"""Every score against scikit-learn, on the model's own predictions."""

import json

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

import compiler
import runtime
from runtime.artifact import read_learned
from runtime.cli import main
from runtime.errors import UserError
from runtime.plotting import draw_history
from runtime.scores import tally
from runtime.scores.confusion import Confusion
from runtime.scores.ranking import Ranking
from tests.runtime.support import clusters, three_targets, write_npz

# Samples differ in length, and classes or labels come before it.
SEQUENCES = """
    model sequences {
      input x: f32[2, ..9]
      target tags: i32[dim(x, 1)]; target marks: f32[3, dim(x, 1)]; target wave: f32[2, dim(x, 1)]
      tag: conv1d(2, 1) <- x; mark: conv1d(3, 1) <- x; level: conv1d(2, 1) <- x
      output tag, mark, level
    }
    train {
      batch = 4; optimizer = sgd(lr=0.1)
      loss = cross_entropy(tag, tags, axis=0) + bce(mark, marks) + huber(level, wave)
    }
"""
PICTURES = """
    model pictures {
      input x: f32[2, 4, 5]; target mask: i32[4, 5]; target spots: f32[1, 4, 5]; target one: i32[]
      part: conv2d(4, 1) <- x; conv2d(1, 1) <- x; spot: sigmoid; flatten <- x; many: dense(300)
      output part, spot, many
    }
    train {
      batch = 4; optimizer = sgd(lr=0.1)
      loss = (cross_entropy(part, mask, axis=0, ignore_index=255) + bce(spot, spots)
        + cross_entropy(many, one))
    }
"""


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Some batches wait, and others are a block by themselves."""
    monkeypatch.setattr(tally, "_BLOCK_BYTES", 200)


def of_classes(actual, chosen):
    f1 = metrics.f1_score(actual, chosen, average="macro", zero_division=0)
    return {"accuracy": np.mean(actual == chosen), "f1": f1}


def of_numbers(actual, predicted):
    rmse = metrics.root_mean_squared_error(actual, predicted)
    return {"rmse": rmse, "mae": metrics.mean_absolute_error(actual, predicted)}


def assert_scores(scores, **by_output):
    """The first output that has a kind gives it its plain name."""
    expected = {}
    for output, own in by_output.items():
        for kind, score in own.items():
            expected.setdefault(kind, score)
            if sum(kind in other for other in by_output.values()) > 1:
                expected[f"{kind}_{output}"] = score
    assert scores == pytest.approx({"loss": scores["loss"], **expected}, rel=1e-6)


def test_several_outputs_with_ignored_and_scaled_targets(load):
    model, (x, y) = load("heads"), three_targets(61)
    y["width"] = y["width"] * [1e3, 7] + 5e3
    model.fit(x, y, 1, progress=False)
    assert "width" in model.description.scales
    out, is_kept = model.predict(x), y["label"] >= 0
    labels, chances = y["label"][is_kept], softmax(out["kind"][is_kept].astype(float), axis=1)
    scores = model.evaluate(x, y)
    assert_scores(
        scores,
        kind=of_classes(labels, chances.argmax(1))
        | {"auc": metrics.roc_auc_score(labels, chances, multi_class="ovr")},
        mark=of_classes(y["flag"], out["mark"] > 0)
        | {"auc": metrics.roc_auc_score(y["flag"], out["mark"])},
        size=of_numbers(y["width"], out["size"]),
    )
    confusions = model.confusion(x, y)
    assert (confusions["kind"].counts == metrics.confusion_matrix(labels, chances.argmax(1))).all()
    assert (confusions["mark"].counts == metrics.confusion_matrix(y["flag"], out["mark"] > 0)).all()

    (still,) = model.fit(x, y, 1, valid=(x, y), lr=0, progress=False)
    assert {name: still[f"valid_{name}"] for name in scores} == scores
    for name in ("f1_kind", "f1_mark", "rmse", "mae"):
        assert still[name] == pytest.approx(scores[name])
    assert still["auc_mark"] == pytest.approx(scores["auc_mark"]) and "auc" not in still


def test_samples_of_different_lengths(tmp_path):
    model, random = runtime.load(compiler.build(SEQUENCES, tmp_path)), np.random.default_rng(0)
    x = [random.normal(size=(2, length)) for length in (3, 3, 3, 3, 1, 9, 4, 2, 7, 5, 5)]
    y = {
        "tags": [np.where(one[1] > 1, -100, one[0] > 0) for one in x],
        "marks": [one[[0, 1, 1]] > [[0], [0.5], [-0.5]] for one in x],
        "wave": [one * [[100], [3000]] for one in x],
    }
    model.fit(x, y, 1, progress=False)
    joined = {n: np.concatenate(one, -1).T for n, one in (model.predict(x) | y).items()}
    tags, tag = (joined[name][joined["tags"] >= 0] for name in ("tags", "tag"))
    assert_scores(
        model.evaluate(x, y),
        tag=of_classes(tags, tag.argmax(1))
        | {"auc": metrics.roc_auc_score(tags, softmax(tag.astype(float), axis=1)[:, 1])},
        mark=of_classes(joined["marks"], joined["mark"] > 0)
        | {"auc": metrics.roc_auc_score(joined["marks"], joined["mark"])},
        level=of_numbers(joined["wave"].ravel(), joined["level"].ravel()),
    )


def test_masks_and_very_many_classes(tmp_path):
    model, random = runtime.load(compiler.build(PICTURES, tmp_path)), np.random.default_rng(0)
    x = random.normal(size=(10, 2, 4, 5))
    mask = np.where(x[:, 1] > 1, 255, np.digitize(x[:, 0], [0, 1]))
    y = {"mask": mask, "spots": x[:, :1] > 0.5, "one": np.arange(10) % 3 * 100}
    model.fit(x, y, 1, progress=False)
    out = model.predict(x)

    def of_mask(*pair):
        return of_classes(*pair) | {"iou": metrics.jaccard_score(*pair, average="macro")}

    assert_scores(
        model.evaluate(x, y),
        part=of_mask(mask[mask < 255], out["part"].argmax(1)[mask < 255]),
        spot=of_mask(y["spots"].ravel(), out["spot"].ravel() > 0.5),
        many=of_classes(y["one"], out["many"].argmax(1)),
    )


def test_a_scaled_loss_and_its_errors_are_in_the_targets_units(load):
    model, x = load("linear"), np.random.default_rng(0).normal(size=(50, 4))
    y = x[:, :2] * [1e4, 50] + 1e5
    model.fit(x, y, progress=False)
    predicted = model.predict(x)
    loss = metrics.mean_squared_error(y, predicted)
    assert model.evaluate(x, y) == pytest.approx({"loss": loss} | of_numbers(y, predicted), 1e-4)
    with pytest.raises(UserError, match="no output of this model chooses"):
        model.confusion(x, y)


def test_an_auc_leaves_out_absent_classes_and_needs_two(load):
    model, (x, y) = load("classifier"), clusters(30)
    chances, y = softmax(model.predict(x).astype(float), axis=1), y % 2
    areas = [metrics.roc_auc_score(y == one, chances[:, one]) for one in (0, 1)]
    assert model.evaluate(x, y)["auc"] == pytest.approx(np.mean(areas))
    assert "auc" not in model.evaluate(x, y * 0)


@pytest.mark.parametrize(("buckets", "tolerance"), [(1 << 16, 1e-12), (1 << 12, 1e-4)])
def test_a_ranking_is_bounded_and_the_same_however_its_scores_come(buckets, tolerance):
    random = np.random.default_rng(0)
    is_positive = random.random((20_000, 2)) < [0.5, 0.05]
    scores = (random.normal(size=is_positive.shape) + is_positive).astype(np.float32)
    scores[::3], scores[:50] = scores[::3].round(), -0.0
    whole, odd, even = Ranking(buckets), Ranking(buckets), Ranking(buckets)
    whole.add(scores, is_positive)
    for number, part in enumerate(np.array_split(random.permutation(len(scores)), 37)):
        (odd if number % 2 else even).add(scores[part], is_positive[part])
    odd.absorb(even)
    assert odd.area() == whole.area()
    assert whole.area() == pytest.approx(metrics.roc_auc_score(is_positive, scores), abs=tolerance)
    assert len(odd.keys) <= buckets


def test_a_few_classes_are_a_grid():
    assert str(Confusion.of("kind", ["no", "猫\n"], np.array([[1200, 0], [5, 0]]))).split("\n") == [
        "kind:",
        "actual \\ predicted     no  猫\\n  recall",
        "no                  1,200     0   1.000",
        "猫\\n                    5     0   0.000",
        "precision           0.996     -",
    ]


def test_many_classes_are_a_line_each_and_a_picture_with_room_for_their_names():
    names, counts = [f"intent_$^_{number}$" for number in range(77)], 30 * np.eye(77, dtype=int)
    counts[4, :4] = 1, 2, 4, 3
    confusion = Confusion.of("<output>", names, counts)
    _, *lines = str(confusion).split("\n")
    assert len(lines) == 77
    assert lines[-1].split(None, 5) == [
        *(names[4], "40", "0.750", "1.000", "0.857"),
        f"{names[2]} (4), {names[3]} (3), {names[1]} (2), others (1)",
    ]
    figure = draw_history([{"epoch": 1, "loss": 1.0}], "title", [confusion])
    figure.draw_without_rendering()
    labels = figure.axes[-1].get_yticklabels()
    boxes = [label.get_window_extent() for label in labels]
    assert [label.get_text() for label in labels] == names
    assert boxes[1].y1 <= boxes[0].y0 and min(box.x0 for box in boxes) >= 0


def test_eval_and_plot_give_the_confusion_of_the_kept_weights(fresh, tmp_path, capsys):
    directory, (x, y), names = str(fresh("classifier")), clusters(60), ("cat", "dog", "eel")
    model, valid = runtime.load(directory), clusters(40, seed=1)
    model.fit(x, np.take(names, y), 20, valid, lr=0.3, monitor="f1", save=True, progress=False)
    expected = metrics.confusion_matrix(valid[1], model.predict(valid[0]).argmax(1))
    (stored,) = map(Confusion.from_stored, read_learned(directory).confusion["matrices"])
    assert stored.classes == names and (stored.counts == expected).all()

    data = ["--data", write_npz(tmp_path / "valid.npz", valid)]
    assert main(["eval", directory, *data]) == 0
    assert capsys.readouterr().out.endswith(f"samples 40\n\n{stored}\n")
    assert main(["eval", directory, *data, "--json", "--confusion"]) == 0
    printed = json.loads(capsys.readouterr().out)["confusion"]
    assert printed == [{"classes": list(names), "counts": expected.tolist()}]
    for options, caption in ([], "validation, epoch"), (data, "valid.npz"):
        assert main(["plot", directory, *options, "-o", str(tmp_path / "p.svg")]) == 0
        assert all(word in (tmp_path / "p.svg").read_text() for word in (caption, "eel"))
