import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from runtime import data
from runtime.data.picture_survey import survey_pictures
from runtime.data.readers import image_sets
from runtime.errors import UserError
from runtime.executors.base import OUTPUT

CLASSES = np.array([[[0, 1], [1, 2]], [[2, 2], [0, 0]], [[1, 0], [0, 0]]], np.uint8)
COLOURS = np.array([[0, 0, 0], [0, 200, 0], [200, 0, 0]], np.uint8)


def with_palette(classes):
    image = Image.fromarray(classes)
    image.putpalette(COLOURS[::-1].tobytes())
    return image


@pytest.fixture
def pairs(tmp_path):
    def write(paint, images="images", masks="masks", name="{}.png"):
        for folder in (images, masks):
            (tmp_path / folder).mkdir(parents=True)
        for index, classes in enumerate(CLASSES):
            Image.new("L", (4, 4), index).save(tmp_path / images / f"{index}.bmp")
            mask = paint(classes.repeat(3, 0).repeat(3, 1))
            mask = mask if isinstance(mask, Image.Image) else Image.fromarray(mask)
            mask.save(tmp_path / masks / name.format(index))
        return tmp_path

    return write


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
@pytest.mark.parametrize(
    ("paint", "names"),
    [
        (lambda classes: classes, ()),
        (with_palette, ()),
        (lambda classes: classes + 1, ("1", "2", "3")),
        (lambda classes: np.uint8([0, 128, 255])[classes], ("0", "128", "255")),
        (lambda classes: COLOURS[classes], ("#000000", "#00c800", "#c80000")),
        (
            lambda classes: Image.fromarray(COLOURS[classes]).quantize(),
            ("#000000", "#00c800", "#c80000"),
        ),
    ],
)
def test_a_class_for_each_pixel(
    pairs, signature, train, whole, monkeypatch, paint, names, kept_bytes
):
    monkeypatch.setattr(image_sets, "KEPT_BYTES", kept_bytes)
    folder, model = pairs(paint), signature([1, 2, 2], target=[2, 2])
    opened = train(folder, model)
    samples = whole(opened.train)
    assert (samples.x[:, 0, 0, 0].tolist(), opened.reading.classes) == ([0, 1, 2], names)
    np.testing.assert_array_equal(samples.y, CLASSES)
    for file in folder.glob("*/[01].*"):
        file.unlink()
    later = data.open_evaluation(folder, model, opened.reading, data.Options())
    np.testing.assert_array_equal(whole(later).y, CLASSES[2:])


@pytest.mark.parametrize("white", [1, 255])
@pytest.mark.parametrize(
    ("loss", "target"), [("bce", [1, 2, 2]), ("bce", [4]), ("cross_entropy", [2, 2])]
)
def test_two_classes(pairs, signature, train, whole, loss, target, white):
    folder = pairs(lambda classes: np.uint8(classes > 0) * white, name="{}_mask.png")
    model = signature([1, 2, 2], 2, target=target, loss=loss)
    np.testing.assert_array_equal(whole(train(folder, model).train).y.reshape(3, 2, 2), CLASSES > 0)
    assert len(data.open_prediction(folder, model, data.Reading(), data.Options())) == 3


def test_a_regression_takes_the_mask_as_a_picture(pairs, signature, train, whole):
    folder = pairs(lambda classes: np.full_like(classes, 51))
    y = whole(train(folder, signature([1, 2, 2], target=[1, 2, 2], loss="mse")).train).y
    np.testing.assert_allclose(y, np.full((3, 1, 2, 2), 0.2), 1e-6)


def test_255_beside_class_numbers_is_ignored(pairs, signature, train, whole):
    folder = pairs(lambda classes: np.uint8([0, 2, 255])[classes])
    y = whole(train(folder, signature([1, 2, 2], target=[2, 2])).train).y
    np.testing.assert_array_equal(y, np.array([0, 2, -100])[CLASSES])


@pytest.mark.parametrize("layout", ["{part}/{kind}", "{kind}/{part}", "set/{part}/{kind}"])
def test_parts(pairs, signature, train, whole, layout):
    for part, paint in {"train": np.copy, "val": np.zeros_like}.items():
        folder = pairs(
            paint, *(layout.format(part=part, kind=kind) for kind in ("images", "masks"))
        )
    opened = train(folder, signature([1, 2, 2], target=[2, 2]))
    assert (whole(opened.train).y.tolist(), whole(opened.valid).y.max()) == (CLASSES.tolist(), 0)


def test_mistakes(pairs, signature, train):
    folder, model = pairs(lambda classes: classes * 2), signature([1, 2, 2], 4, target=[2, 2])
    with pytest.raises(UserError, match=r"masks/0\.png: label 4 is out of range"):
        train(folder, model)
    (folder / "masks/1.png").unlink()
    with pytest.raises(UserError, match=r"no mask with the name of '1\.bmp'"):
        train(folder, model)


def test_to_a_classifier_they_are_two_classes(pairs, signature, train):
    assert train(pairs(np.copy), signature([1, 2, 2], 2)).reading.classes == ("images", "masks")


def test_a_mask_that_ignores_its_photos_orientation_is_refused(pairs, signature, train):
    folder, exif = pairs(lambda classes: classes[:4]), Image.Exif()
    exif[0x0112] = 6
    (folder / "images" / "0.bmp").unlink()
    Image.new("L", (6, 4)).save(folder / "images" / "0.jpg", exif=exif)
    with pytest.raises(
        UserError, match=r"0\.jpg is 4x6 as a viewer shows it, and masks/0\.png is 6x4"
    ):
        train(folder, signature([1, 2, 2], target=[2, 2]))


@pytest.mark.parametrize("name", ["mask_{}.png", "{}.bmp.png", "{}_Mask.gif", "Label{}.TIF"])
def test_names_that_differ_by_their_roles(pairs, signature, train, whole, name):
    opened = train(pairs(np.copy, name=name), signature([1, 2, 2], target=[2, 2]))
    np.testing.assert_array_equal(whole(opened.train).y, CLASSES)


@pytest.mark.parametrize(
    "paint",
    [
        lambda is_on: is_on,
        lambda is_on: np.uint16(is_on) * 65535,
        lambda is_on: np.uint8([[0, 0, 0, 0], [0, 0, 0, 255]])[is_on * 1],
        lambda is_on: np.uint8([[255, 0], [255, 255]])[is_on * 1],
        lambda is_on: np.uint8([[0, 0, 0, 255], [255, 0, 0, 255]])[is_on * 1],
    ],
)
def test_two_classes_as_editors_save_them(pairs, signature, train, whole, paint):
    opened = train(
        pairs(lambda classes: paint(classes > 0)), signature([1, 2, 2], 2, target=[2, 2])
    )
    np.testing.assert_array_equal(whole(opened.train).y, CLASSES > 0)


def predict_truth(folder, model, opened, destination, data_path=None):
    """Writes what a model that is always right would."""
    dataset = data.open_prediction(data_path or folder, model, opened.reading, data.Options())
    (batch,) = opened.train.batches(4)
    y = list(batch.feeds.values())[-1][: len(dataset)]
    scores = np.eye(model.lone_target.class_count)[y] if y.dtype.kind == "i" else 2 * y - 1
    outputs = [{OUTPUT: scores.astype(np.float32)}]
    data.write_predictions(outputs, dataset, model, opened.reading, destination)


@pytest.mark.parametrize(
    ("paint", "count"),
    [
        (np.copy, 3),
        (with_palette, 3),
        (lambda classes: classes + 1, 3),
        (lambda classes: np.uint8([0, 128, 255])[classes], 3),
        (lambda classes: np.uint16([0, 300, 9000])[classes], 3),
        (lambda classes: COLOURS[classes], 3),
        (lambda classes: np.uint8(classes > 0), 2),
        (lambda classes: np.uint8(classes > 0) * 255, 2),
    ],
)
def test_predictions_are_coded_as_the_training_masks(pairs, signature, train, paint, count):
    folder, model = pairs(paint), signature([1, 2, 2], count, target=[2, 2])
    assert survey_pictures(folder).mask_classes(2, 2) == count
    for index in range(3):
        Image.new("L", (6, 6), index).save(folder / f"images/{index}.bmp")
    opened = train(folder, model)
    stored = data.Reading.from_stored(opened.reading.to_json(), {}, model, True)
    predict_truth(folder, model, opened._replace(reading=stored), folder / "out")
    for index in range(3):
        name = f"{index}.png"
        with (
            Image.open(folder / "out" / name) as found,
            Image.open(folder / "masks" / name) as true,
        ):
            assert (found.mode, found.getpalette()) == (true.mode, true.getpalette())
            # Where three classes meet, resizing the scores rounds a corner.
            np.testing.assert_array_equal(np.array(found)[1::3], np.array(true)[1::3])


def test_printed_masks_come_after_a_note(pairs, signature, train, capsys):
    folder, model = pairs(np.copy), signature([1, 2, 2], target=[2, 2])
    predict_truth(folder, model, train(folder, model), None)
    printed = capsys.readouterr()
    assert "`-o FOLDER` writes PNG masks" in printed.err and printed.out.startswith("sample,")


def test_a_mask_is_as_large_as_its_upright_image(pairs, signature, train):
    folder, exif = pairs(lambda classes: np.uint8(classes > 0) * 255), Image.Exif()
    model = signature([1, 2, 2], target=[1, 2, 2], loss="bce")
    exif[0x0112] = 6
    Image.new("L", (30, 20)).save(folder / "photo.jpg", exif=exif)
    predict_truth(folder, model, train(folder, model), folder / "one.png", folder / "photo.jpg")
    with Image.open(folder / "one.png") as found:
        assert found.size == (20, 30)
        assert np.array(found)[::29, ::19].tolist() == [[0, 255], [255, 255]]


def test_predictions_replace_only_untouched_predictions(pairs, signature, train):
    folder, model = pairs(np.copy, name="{}_mask.png"), signature([1, 2, 2], target=[2, 2])
    opened = train(folder, model)
    for _ in range(2):
        predict_truth(folder, model, opened, folder / "out")
    with Image.open(folder / "out/1.png") as corrected:
        marks = PngImagePlugin.PngInfo()
        for key, text in corrected.text.items():
            marks.add_text(key, text)
        corrected.point(lambda level: level + 1).save(folder / "out/1.png", pnginfo=marks)
    before = {file: file.read_bytes() for file in folder.rglob("*.*")}
    for destination, cause in {
        "out": r"1\.png is no earlier prediction",
        "masks": r"_mask\.png is no earlier prediction",
        "images": "would be taken for images",
        "images/new": "would be taken for images",
        "all.png": "one file for 3 images",
    }.items():
        with pytest.raises(UserError, match=cause):
            predict_truth(folder, model, opened, folder / destination)
    assert before == {file: file.read_bytes() for file in folder.rglob("*.*")}
    Image.new("L", (4, 4)).save(folder / "images/0.jpg")
    with pytest.raises(UserError, match=r"0\.bmp and 0\.jpg would both have the mask"):
        predict_truth(folder, model, opened, folder / "new")
