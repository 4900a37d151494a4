import numpy as np
import pandas as pd
import pytest
from PIL import Image

from runtime import data
from runtime.data import Given
from runtime.errors import UserError
from runtime.executors.base import TARGET

RANDOM = np.random.default_rng(0)
SECONDS = 1_712_400_000 + RANDOM.integers(0, 600, 200)
PLACES = np.c_[RANDOM.normal(-122.4494, 0.004, 200), SECONDS, SECONDS * 1000, np.full(200, 0.1)]
PRICES = RANDOM.normal(2e5, 8e4, (200, 1))


@pytest.fixture
def model(signature):
    return lambda *layers, shape=(4,), loss="mse": signature(
        shape, target=[1], loss=loss, layers=layers or ["dense"]
    )


def test_a_table_is_scaled_exactly_and_by_its_training_rows_alone(tmp_path, model, train, whole):
    np.savetxt(tmp_path / "t.csv", np.c_[PLACES, PRICES], "%.17g", ",")
    opened = train(tmp_path / "t.csv", model(), valid_fraction=0.25)
    seen, rows = whole(opened.train), opened.train.indices
    np.testing.assert_allclose(np.c_[seen.x, seen.y].mean(axis=0), 0, atol=1e-6)
    np.testing.assert_allclose(np.c_[seen.x, seen.y].std(axis=0), [1, 1, 1, 0, 1], atol=1e-6)
    expected = (SECONDS[opened.valid.indices] - SECONDS[rows].mean()) / SECONDS[rows].std()
    np.testing.assert_allclose(whole(opened.valid).x[:, 1], expected, atol=1e-6)
    for given in (Given(PLACES, PRICES), Given(pd.DataFrame(PLACES), pd.Series(PRICES[:, 0]))):
        assert train(given, model(), valid_fraction=0.25).reading.scales == opened.reading.scales


def test_the_first_scale_is_kept(model, train):
    first = train(Given(PLACES, PRICES), model()).reading
    assert train(Given(2 * PLACES, 2 * PRICES), model(), first).reading.scales == first.scales


@pytest.mark.parametrize(
    ("layers", "stage", "scaled"),
    [
        (["dense"], "untrained", {"image", TARGET}),
        (["normalize", "dense"], "untrained", {TARGET}),
        (["flatten", "batch_norm", "dense"], "untrained", {TARGET}),
        (["dense", "normalize"], "untrained", {"image"}),
        (["dense", "sigmoid", "flatten"], "untrained", {"image"}),
        (["dense"], "unknown", set()),
        (["dense"], "0.1.0", set()),
    ],
)
def test_what_has_a_meaning_already_keeps_it(model, train, layers, stage, scaled):
    opened = train(Given(PLACES, PRICES), model(*layers), data.Reading(stage))
    assert opened.reading.scales.keys() == scaled


def test_ordinary_numbers_are_left_alone_and_tiny_ones_are_not(model, train):
    x, y = RANDOM.normal(3, 2, (50, 4)), RANDOM.normal(size=(50, 1))
    assert not train(Given(x, y), model()).reading.scales
    assert train(Given(x / 1e5, y / 1e5), model()).reading.scales.keys() == {"image", TARGET}


def test_a_target_stays_within_reach_of_a_last_relu(model, train, whole):
    y = whole(train(Given(PLACES, np.abs(PRICES)), model("dense", "relu")).train).y
    assert y.min() >= 0
    assert np.square(y).mean() == pytest.approx(1)


@pytest.mark.parametrize(
    ("shape", "layer", "count"),
    [((3, 4, 5), "conv2d", 3), ((3, 20), "conv1d", 3), ((20, 3), "gru", 3), ((100,), "dense", 1)],
)
def test_places_that_share_weights_or_are_pixels_share_a_scale(model, train, shape, layer, count):
    x = RANDOM.integers(256, size=(200, *shape))
    scales = train(Given(x, PRICES), model(layer, "dense", shape=shape)).reading.scales
    assert len(scales["image"].mean) == count


PIXELS = RANDOM.integers(256, size=(6, 1, 4, 4), dtype=np.uint8)
CLASSES = np.arange(6) // 2
FORMATS = ["uint8", "int64", "float32", "table", "frame", "images"]


@pytest.fixture
def pixels_as(tmp_path):
    def write(kind):
        rows = np.c_[PIXELS.reshape(6, 16), CLASSES]
        if kind == "table":
            np.savetxt(tmp_path / "t.csv", rows, "%d", ",")
            return tmp_path / "t.csv"
        if kind == "images":
            for index, (image, label) in enumerate(zip(PIXELS, CLASSES, strict=True)):
                (tmp_path / str(label)).mkdir(exist_ok=True)
                Image.fromarray(image[0]).save(tmp_path / str(label) / f"{index}.png")
            return tmp_path
        if kind == "frame":
            return Given(pd.DataFrame(PIXELS.reshape(6, 16)), CLASSES)
        return Given(PIXELS / 255 if kind == "fractions" else PIXELS.astype(kind), CLASSES)

    return write


def as_the_model_sees(x):
    return x / 255 if x.dtype == np.uint8 else x


@pytest.mark.parametrize("layer", ["normalize", "conv2d"])
@pytest.mark.parametrize("first", [*FORMATS, "fractions"])
def test_pixels_reach_a_model_as_they_did_in_training(
    signature, train, whole, pixels_as, first, layer
):
    model = signature([1, 4, 4], layers=[layer, "dense"])
    opened = train(pixels_as(first), model)
    are_fractions = first in ("uint8", "images", "fractions")
    expected = as_the_model_sees(whole(opened.train).x)
    if are_fractions or layer == "normalize":
        np.testing.assert_allclose(expected, PIXELS / (255 if are_fractions else 1), 1e-6)
    for later in FORMATS + ["fractions"] * are_fractions:
        dataset = data.open_evaluation(pixels_as(later), model, opened.reading, data.Options())
        np.testing.assert_allclose(
            as_the_model_sees(whole(dataset).x), expected, 1e-6, err_msg=later
        )


def test_numbers_that_are_neither_bytes_nor_fractions_are_refused(signature, train):
    reading = train(Given(PIXELS, CLASSES), signature([1, 4, 4])).reading
    with pytest.raises(UserError, match="whole numbers up to 255, or fractions up to 1"):
        data.open_prediction(Given(PIXELS * 0.9), signature([1, 4, 4]), reading, data.Options())


@pytest.mark.parametrize(("order", "is_far"), [([0, 1, 2, 3], False), ([1, 0, 2, 3], True)])
def test_columns_that_have_slipped_get_a_warning(model, train, caplog, order, is_far):
    reading = train(Given(PLACES, PRICES), model()).reading
    data.open_prediction(Given(PLACES[:, order]), model(), reading, data.Options())
    assert ("deviations from its mean" in caplog.text) == is_far


def test_another_target_is_not_trained_under_the_stored_ones_scale(tmp_path, model, train):
    path, rows = tmp_path / "t.csv", np.c_[PLACES, PRICES, PRICES / 1000]
    np.savetxt(path, rows, "%.17g", ",", header="a,b,c,d,price,thousands", comments="")
    reading = train(path, model(), label="price", ignore="thousands").reading
    assert train(path, model(), reading, label="PRICE").reading.labels == ("price",)
    with pytest.raises(UserError, match="target is 'price', not 'thousands'"):
        train(path, model(), reading, label="thousands")


def test_a_lone_target_needs_no_axis_of_its_own(model, train, whole):
    flat, column = (whole(train(Given(PLACES, y), model()).train).y for y in (PRICES[:, 0], PRICES))
    np.testing.assert_array_equal(flat, column)
