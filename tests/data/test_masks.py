import numpy as np
import pytest
from PIL import Image

from runtime import data
from runtime.data.readers import image_sets
from runtime.errors import UserError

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
