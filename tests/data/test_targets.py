"""Data for declared targets, for none, and from several outputs. Nothing here is compiled."""

import csv
import json
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from compiler.elaborate import read_network
from compiler.package.metadata import describe
from runtime import data
from runtime.data import Given
from runtime.data.report import report
from runtime.errors import UserError


def model(body, loss):
    text = f"model m {{ {body} }}\ntrain {{ batch = 4; loss = {loss}; optimizer = sgd(lr=1) }}"
    return data.Signature.from_meta(describe(read_network(text, "m.tvmnet", {})))


def heads(weight=""):
    return model(
        """input x: f32[2]; target kind: i32[]; target size: i32[]; target box: f32[2]
        a: dense(3); b: dense(2) <- x; c: dense(2) <- x; output a, b, c""",
        f"cross_entropy(a, kind{weight}) + cross_entropy(b, size) + mse(c, box)",
    )


def classifier(shape="2", loss="cross_entropy(scores, label)", target="i32[]"):
    return model(f"input x: f32[{shape}]; target label: {target}; flatten; scores: dense(3)", loss)


def coder(count, loss="bce"):
    return model(f"input x: f32[{count}]; dense(2); back: dense({count})", f"{loss}(back, x)")


ROWS = "1,oak,.5,big,2,.25\n3,ash,.75,small,4,1\n5,elm,0,big,6,2\n7,oak,1,big,8,3\n"
X = [[1, 2], [3, 4], [5, 6], [7, 8]]
FEEDS = {
    "x": X,
    "kind": [2, 0, 1, 2],
    "size": [0, 1, 0, 0],
    "box": [[0.5, 0.25], [0.75, 1], [0, 2], [1, 3]],
}


@pytest.fixture
def table(tmp_path):
    def write(text):
        (tmp_path / "t.csv").write_text(text)
        return tmp_path / "t.csv"

    return write


@pytest.fixture
def feeds(whole):
    return lambda dataset: {name: one.tolist() for name, one in whole(dataset).feeds.items()}


def stored(opened, signature):
    kept = json.loads(json.dumps(opened.reading.to_json()))
    return data.Reading.from_stored(kept, opened.reading.files, signature, is_trained=True)


@pytest.mark.parametrize(
    ("header", "label"),
    [
        ("p,kind,box_0,size,q,box_1", None),
        ("p,Kind,box_x,SIZE,q,box_y", None),
        ("p,kind,box[0],size,q,box[1]", None),
        ("p,tree,box0,size,q,box1", "kind=tree"),
        ("p,tree,w,girth,q,h", "kind=tree,box=w,h,size=4"),
    ],
)
def test_columns_feed_targets_by_name(table, train, feeds, header, label):
    opened = train(table(f"{header}\n{ROWS}"), heads(), label=label)
    assert feeds(opened.train) == FEEDS
    reading = stored(opened, heads())
    assert reading.targets["kind"].classes == reading.classes == ("ash", "elm", "oak")
    assert reading.targets["size"].classes == ("big", "small")

    backwards = "\n".join(",".join(row.split(",")[::-1]) for row in [header, *ROWS.split()])
    assert feeds(data.open_evaluation(table(backwards), heads(), reading, data.Options())) == FEEDS
    later = data.open_prediction(table("q,p\n2,1\n"), heads(), reading, data.Options())
    assert feeds(later) == {"x": [[1, 2]]}


def test_numbered_columns_fill_a_vector_by_their_numbers(table, train, feeds):
    opened = train(table(f"p,kind,box_10,size,q,box_9\n{ROWS}"), heads())
    assert feeds(opened.train)["box"][0] == [0.25, 0.5]


def test_a_table_with_no_header_has_the_targets_last(table, train, feeds):
    opened = train(table("1,2,2,0,.5,.25\n3,4,0,1,.75,1\n"), heads())
    assert feeds(opened.train) == {name: rows[:2] for name, rows in FEEDS.items()}


@pytest.mark.parametrize(
    ("header", "label", "message"),
    [
        ("p,kinds,box_0,size,q,box_1", None, r"no column 'kind' \(did you mean 'kinds'"),
        ("p,kind,w,size,q,h", None, "(?s)2 columns named like 'box_0'.*--label box=COLUMN,COLUMN"),
        ("p,tree,w,size,q,h", "tree,w,h", "does not say which target 'tree' is for"),
        ("p,tree,box_0,size,q,box_1", "knid=tree", r"'knid' \(did you mean 'kind'"),
        ("p,kind,box_0,size,q,box_1", "box=box_0,box_1,q", "the model takes 2 numbers"),
    ],
)
def test_a_target_is_never_guessed_among_several(table, train, header, label, message):
    with pytest.raises(UserError, match=message):
        train(table(f"{header}\n{ROWS}"), heads(), label=label)


@pytest.mark.parametrize("text", ["label,p,q\n2,1,2\n", "p,q,digit\n1,2,2\n", "1,2,2\n"])
def test_a_lone_target_is_its_namesake_or_else_the_last_column(table, train, feeds, text):
    assert feeds(train(table(text), classifier()).train) == {"x": [[1, 2]], "label": [2]}


def test_the_report_says_what_feeds_each_target(table, train):
    signature = heads(', weight="balanced"')
    path = table(f"p,tree,box_0,size,q,box_1\n{ROWS.replace(',3', ',300')}")
    opened = train(path, signature, label="kind=tree")
    assert opened.reading.scales.keys() == {"box"}
    assert list(report(opened, signature))[3:] == [
        "target 'kind' from 'tree': the classes 'ash', 'elm', 'oak'",
        "target 'size': the classes 'big', 'small'",
        "target 'box' from 'box_0', 'box_1': numbers, scaled by 2 means and deviations of the "
        "training samples",
        "class weights of target 'kind': ash = 1.33, elm = 1.33, oak = 0.667",
        "note: the loss, also as it is reported, is computed on target 'box' as scaled",
    ]


def test_arrays_feed_targets_by_name(tmp_path, train, feeds):
    np.savez(tmp_path / "d.npz", **FEEDS)
    for name, rows in FEEDS.items():
        np.save(tmp_path / f"{name}.npy", rows)
        np.save(tmp_path / f"{name}_train.npy", rows)
    for path in (tmp_path / "d.npz", tmp_path, tmp_path / "x_train.npy"):
        assert feeds(train(path, heads()).train) == FEEDS

    np.savez(tmp_path / "e.npz", x=X, y=FEEDS["kind"], size=FEEDS["size"], box=FEEDS["box"])
    with pytest.raises(UserError, match=r"(?s)no array named 'kind'.*--label kind=ARRAY"):
        train(tmp_path / "e.npz", heads())
    assert feeds(train(tmp_path / "e.npz", heads(), label="kind=y").train) == FEEDS
    assert feeds(train(tmp_path / "e.npz", classifier()).train)["label"] == FEEDS["kind"]


def test_frames_feed_targets_by_name(table, train, feeds):
    frame = pd.read_csv(table(f"p,kind,box_0,size,q,box_1\n{ROWS}"))
    x, box = frame[["p", "q"]], frame[["box_0", "box_1"]]
    for given in (
        Given.for_loss(frame, None, heads()),
        Given(frame.rename(columns={"kind": "tree"}), {"kind": "tree"}),
        Given(x, frame[["size", "box_0", "box_1", "kind"]]),
        Given(frame, {"kind": frame["kind"], "size": frame["size"], "box": box}),
        Given(np.array(X), {"kind": list(frame["kind"]), "size": [0, 1, 0, 0], "box": box.values}),
    ):
        opened = train(given, heads())
        assert feeds(opened.train) == FEEDS
        assert opened.reading.targets["kind"].classes == ("ash", "elm", "oak")


def test_soft_targets_are_probabilities(train):
    signature = classifier(target="f32[3]")
    x, y = np.zeros((2, 2)), np.array([[0.5, 0.5, 0], [0.75, 0.25, 0]])
    assert len(train(Given(x, y), signature).train) == 2
    with pytest.raises(UserError, match="target 'label' takes probabilities, from 0 to 1"):
        train(Given(x, 2 * y), signature)


def test_class_weights_leave_out_ignored_and_held_out_samples(train, whole):
    signature = classifier(loss='cross_entropy(scores, label, weight="balanced")')
    y = np.repeat([0, 1, 2, -100], [21, 7, 3, 9])
    opened = train(Given(np.arange(80.0).reshape(40, 2), y), signature, valid_fraction=0.3)
    labels = whole(opened.train).feeds["label"]
    counts = np.bincount(labels[labels >= 0])
    assert opened.reading.class_weights["label"] == pytest.approx(counts.sum() / (3 * counts))


def test_a_model_with_no_target_ignores_a_tables_labels(table, train, feeds):
    signature = coder(64, "mse")
    opened = train(Path(__file__).parents[2] / "specs/digits.csv", signature)
    assert opened.reading.scales == {}
    assert "the model has no target, so it ignores 'digit'" in report(opened, signature)
    for text in ("label,p,q\n7,1,0\n8,0,1\n", "p,q,kind\n1,0,a\n0,1,b\n", "p,q\n1,0\n0,1\n"):
        assert feeds(train(table(text), coder(2)).train) == {"x": [[1, 0], [0, 1]]}


@pytest.mark.parametrize(
    "text",
    ["id,p,q\n0,1,0\n1,0,1\n", "n,p1,p2\n0,1,0\n1,0,1\n", "1,1,0\n0,1,0\n", "0,1,.5\n1,0,1\n"],
)
def test_a_spare_column_that_may_be_no_label_is_refused(table, train, feeds, text):
    with pytest.raises(UserError, match="--ignore"):
        train(table(text), coder(2))
    assert len(train(table(text), coder(2), ignore="1").train) == 2


def test_an_input_of_probabilities_is_checked_once_pixels_are_divided(train):
    pixels = np.arange(200, 208, dtype=np.uint8).reshape(4, 2)
    reading = train(Given(pixels), coder(2)).reading
    assert len(data.open_evaluation(Given(pixels * 1.0), coder(2), reading, data.Options())) == 4
    with pytest.raises(UserError, match=r"sample 0: value 200.0 .* input 'x' takes probabilities"):
        train(Given(pixels * 1.0), coder(2))


@pytest.fixture
def pictures(tmp_path):
    def save(*folders, size=(3, 2)):
        for index, folder in enumerate(folders):
            (tmp_path / folder).mkdir(exist_ok=True)
            Image.new("L", size, 51 * index).save(tmp_path / folder / f"{index}.png")
        return tmp_path

    return save


@pytest.mark.parametrize("folders", [("", "", ""), ("ash", "elm", "oak")])
def test_images_feed_a_model_with_no_target(pictures, train, feeds, folders):
    opened = train(pictures(*folders), coder(6))
    assert feeds(opened.train) == {"x": [[level] * 6 for level in (0, 51, 102)]}
    assert stored(opened, coder(6)).picture == (1, 2, 3)
    assert "the model has no target, so it ignores any labels" in report(opened, coder(6))
    assert train(pictures(), coder(12)).reading.picture == (3, 2, 2)
    with pytest.raises(UserError, match=r"images need an f32 input of shape"):
        train(pictures(), coder(7))


def test_class_folders_feed_one_declared_target(pictures, train, feeds):
    opened = train(pictures("oak", "ash", "elm"), classifier("1, 2, 3"))
    assert feeds(opened.train)["label"] == [0, 1, 2]
    assert opened.reading.targets["label"].classes == ("ash", "elm", "oak")
    with pytest.raises(UserError, match="images can feed one target, but the model has 'kind'"):
        train(pictures(), heads())


def test_idx_files_feed_one_target_or_none(tmp_path, train, feeds):
    images = struct.pack(">HBB3I", 0, 8, 3, 2, 1, 2) + bytes([1, 2, 3, 4])
    (tmp_path / "train-images-idx3-ubyte").write_bytes(images)
    assert feeds(train(tmp_path, coder(2)).train) == {"x": X[:2]}
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(struct.pack(">HBBI2B", 0, 8, 1, 2, 2, 0))
    assert feeds(train(tmp_path, classifier()).train) == {"x": X[:2], "label": [2, 0]}


def test_inputs_that_share_their_layers_share_their_scale(table, train, feeds):
    signature = model(
        """input left: f32[1]; input right: f32[1]; target same: f32[1]
        a: dense(2) <- left; b: reuse(a) <- right; gap = abs(a - b); alike: dense(1)""",
        "bce(alike, same)",
    )
    opened = train(table("same,p,q\nyes,100,1\nno,1,2\nno,2,100\nno,5,1\n"), signature)
    read = feeds(opened.train)
    assert read["same"] == [[1], [0], [0], [0]]
    assert read["left"][0] == read["right"][2] != [100]
    assert any(line.startswith("input 'right' from 'q'") for line in report(opened, signature))


@pytest.mark.parametrize(
    ("ending", "loss", "scaled"),
    [
        ("", "mse", {"x", "<target>"}),
        ("", "mse + 1e-4 * sum(y.weight ** 2)", {"x", "<target>"}),
        ("", "mse + mean(y ** 2)", {"x"}),
        ("; z = exp(y)", "mse", {"x"}),
        ("; z = y + x", "mse", set()),
    ],
)
def test_what_a_formula_computes_with_is_not_scaled(train, ending, loss, scaled):
    prices = 1000 * np.arange(4.0)[:, None]
    opened = train(Given(prices, prices), model(f"input x: f32[1]; y: dense(1){ending}", loss))
    assert set(opened.reading.scales) == scaled
    assert opened.far_from_unit.keys() == {"x", "<target>"} - scaled


def test_predictions_have_every_output(tmp_path, table, train):
    opened = train(table(f"p,kind,box_0,size,q,box_1\n{ROWS}"), heads())
    dataset = data.open_prediction(Given(np.array(X[:2])), heads(), opened.reading, data.Options())
    one = {"a": [[0, 0, 99]], "b": [[0, 0]], "c": [[1.5, 2]]}
    outputs = {name: np.array(rows, np.float32) for name, rows in one.items()}

    def write(name):
        data.write_predictions([outputs] * 2, dataset, heads(), opened.reading, tmp_path / name)
        return tmp_path / name

    row, _ = csv.DictReader(write("p.csv").read_text().splitlines())
    assert list(row)[:5] == ["a", "p(a=ash)", "p(a=elm)", "p(a=oak)", "b"]
    assert [row[key] for key in ("a", "p(b=small)", "c_0", "c_1")] == ["oak", "0.5", "1.5", "2.0"]
    with np.load(write("p.npz")) as archive:
        assert {name: archive[name].tolist() for name in archive} == {n: one[n] * 2 for n in one}
    with pytest.raises(UserError, match="holds one array, and the model has the outputs 'a'"):
        write("p.npy")


def test_a_table_cannot_hold_positions_beside_another_output(tmp_path):
    signature = model(
        "input x: f32[5, 2]; target tag: i32[5]; h: dense(4); tags: dense(3); output tags, h",
        "cross_entropy(tags, tag)",
    )
    dataset = data.from_arrays(signature, np.zeros((1, 5, 2)))
    with pytest.raises(UserError, match=r"'tags' has a class for each position.*\.npz"):
        data.write_predictions([], dataset, signature, data.Reading(), tmp_path / "p.csv")
    assert not list(tmp_path.iterdir())


def test_every_target_with_a_plane_moves_with_its_image(whole):
    signature = model(
        """input x: f32[1, 3, 3]; target kind: i32[3, 3]; target depth: f32[1, 3, 3]
        a: conv2d(2, 1); b: conv2d(1, 1) <- x""",
        "cross_entropy(a, kind, axis=0) + mse(b, depth)",
    )
    x = np.random.default_rng(0).random((4, 1, 3, 3), np.float32) + 1
    y = {"kind": np.ones((4, 3, 3), int), "depth": x}
    (batch,) = data.from_arrays(signature, x, y, flip=True, crop=1).shuffled(4, seed=0, epoch=0)
    np.testing.assert_array_equal(batch.feeds["depth"], batch.feeds["x"])
    np.testing.assert_array_equal(batch.feeds["kind"], np.where(batch.feeds["x"][:, 0], 1, -100))


def test_a_formula_that_scales_the_prediction_gets_no_warning(train):
    prices = 1000 * np.arange(4.0)[:, None]
    scaling = model("input x: f32[1]; y: dense(1); z = y * 1000", "mse")
    assert not train(Given(prices, prices), scaling).far_from_unit


@pytest.mark.parametrize("last", ["softplus", "exp", "abs"])
def test_a_target_stays_within_reach_of_a_positive_function(train, last):
    prices = 1000 * np.arange(4.0)[:, None]
    opened = train(Given(prices, prices), model(f"input x: f32[1]; dense(1); {last}", "mse"))
    assert opened.reading.scales["<target>"].mean == (0,)


@pytest.mark.parametrize(
    ("body", "loss", "remedy"),
    [
        ("z: dense(1)", "(z - y) ** 2", "use (y - 1500) / 1118 in its place"),
        ("dense(1); z = it * 1118 + 1500", "(z - y) ** 2", None),
        ("z: dense(1)", "(z - (y - 1500) / 1118) ** 2", None),
        ("n = x + x; z: dense(1)", "mse(z, y)", "use (x - [1500, 2]) / [1118, 2] in its place"),
        ("n = (x - [1500, 2]) / [1118, 2]; z: dense(1)", "mse(z, y)", None),
    ],
)
def test_a_warning_gives_the_scale_that_the_spec_lacks(train, body, loss, remedy):
    signature = model(f"input x: f32[2]; target y: f32[1]; {body}", loss)
    prices = 1000 * np.arange(4.0)[:, None]
    lines = report(train(Given(np.c_[prices, [2] * 4], prices), signature), signature)
    helps = [line.partition("help: ")[2] for line in lines if line.startswith("warning")]
    assert [line.partition(", or give")[0] for line in helps] == [remedy] * bool(remedy)


@pytest.mark.parametrize(
    ("paint", "numbers", "said"),
    [
        ([0, 128], [0, 1], "the classes '0', '128', as 0 to 1"),
        ([(0, 0, 0), (200, 0, 0)], [0, 1], "the classes '#000000', '#c80000', as 0 to 1"),
        ([0, 128, 255], [0, 1, 2], "the classes '0', '128', '255', as 0 to 2"),
        ([0, 255], [0, 1], "whole numbers from 0 to 1"),
        ([0, 1, 3, 255], [0, 1, 3, 255], "whole numbers from 0 to 255"),
    ],
)
def test_masks_give_classes_to_a_target_that_only_a_formula_reads(
    tmp_path, train, feeds, paint, numbers, said
):
    signature = model("input x: f32[1, 2, 2]; target y: i32[2, 2]; p: conv2d(1, 1)", "p * (y == 1)")
    places = np.arange(4).reshape(2, 2) % len(paint)
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
        Image.fromarray(np.uint8(paint)[places]).save(tmp_path / folder / "0.png")
    opened = train(tmp_path, signature)
    assert feeds(opened.train)["y"] == [np.take(numbers, places).tolist()]
    assert f"target 'y': {said}" in report(opened, signature)
    Image.fromarray(np.uint8(paint)[np.ones_like(places)]).save(tmp_path / "masks/0.png")
    later = data.open_evaluation(tmp_path, signature, stored(opened, signature), data.Options())
    assert feeds(later)["y"] == [[[1, 1], [1, 1]]]


@pytest.mark.parametrize(
    "loss", ["scores * (label == [0, 1, 2])", 'x * cross_entropy(scores, label, reduction="none")']
)
@pytest.mark.parametrize("names", [("ash", "elm", "oak"), ("1", "2", "3")])
def test_classes_have_names_under_a_formula(table, train, feeds, loss, names):
    signature = classifier("1", loss)
    opened = train(table("p,label\n1,{2}\n2,{0}\n3,{1}\n".format(*names)), signature)
    assert feeds(opened.train)["label"] == [2, 0, 1]
    assert stored(opened, signature).classes == names
    assert len(signature.choices) == ("cross_entropy" in loss)
    with pytest.raises(UserError, match="label 3 is out of range"):
        signature.check(np.zeros((1, 1)), np.array([3]))


@pytest.mark.parametrize(
    ("target", "loss"),
    [
        ("i32[]", "scores * (label == [1, 2, 3])"),
        ("i32[]", "scores * (label == [0, 1, 2]) * (label != 4)"),
        ("f32[1]", "scores * label"),
    ],
)
def test_other_formulas_take_numbers_as_they_are(table, train, feeds, target, loss):
    signature = classifier("1", loss, target)
    opened = train(table("p,label\n1,4\n2,1\n"), signature)
    assert np.ravel(feeds(opened.train)["label"]).tolist() == [4, 1]
    said = "whole numbers from 1 to 4" if "i32" in target else "numbers"
    assert f"target 'label': {said}" in report(opened, signature)
    with pytest.raises(
        UserError, match=r"'oak' is a name.*\nhelp: .*reduction=\"none\""
    ) as refusal:
        train(table("p,label\n1,oak\n2,ash\n"), signature)
    assert "--label" not in str(refusal.value)


WEIGHED = "input weight: f32[]; input x: f32[2]; z: dense(1) <- x"


@pytest.mark.parametrize("text", ["a,b,Weight,price\n1,2,3,4\n", "a,b,price,weight\n1,2,4,3\n"])
def test_a_column_feeds_the_input_of_its_name(table, train, feeds, text):
    signature = model(WEIGHED, 'weight * mse(reduction="none")')
    opened = train(table(text), signature)
    assert feeds(opened.train) == {"weight": [3], "x": [[1, 2]], "<target>": [[4]]}
    reading = stored(opened, signature)
    for given in ({"b": 2, "weight": 3, "a": 1}, {"b": [2], "weight": [3], "a": np.ones(1)}):
        later = data.open_prediction(Given(given), signature, reading, data.Options())
        assert feeds(later) == {"weight": [3], "x": [[1, 2]]}
    with pytest.raises(UserError, match=r"help: only the loss .* `target weight`"):
        data.open_prediction(table("a,b\n1,2\n"), signature, reading, data.Options())


def test_python_is_advised_in_its_own_terms(table, train, feeds):
    frame = pd.read_csv(table(f"p,KIND,box_0,SIZE,q,box_1\n{ROWS}"))
    assert feeds(train(Given(frame, "KIND,SIZE"), heads()).train) == FEEDS
    with pytest.raises(UserError, match=r'give y=\{"kind": "COLUMN"\}'):
        train(Given(frame.rename(columns={"KIND": "tree"}), "SIZE"), heads())
