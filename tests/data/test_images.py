import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from PIL import Image

from runtime import data
from runtime.data.readers import image_sets
from runtime.errors import UserError


@pytest.fixture
def save(tmp_path):
    def write(name, image=None, **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (image or Image.new("RGB", (5, 5))).save(tmp_path / name, **options)
        return tmp_path / name

    return write


@pytest.fixture
def pixels(signature, whole):
    def read(path, shape=(3, 4, 6)):
        dataset = data.open_prediction(path, signature(shape), data.Reading(), data.Options())
        return whole(dataset).x[0]

    return read


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("a.BMP", Image.new("RGB", (40, 9), (10, 20, 30)), (10, 20, 30)),
        ("a.JPG", Image.new("L", (300, 200), 128), (128, 128, 128)),
        ("a.png", Image.new("RGBA", (2, 2), (0, 0, 0, 0)), (255, 255, 255)),
        ("a.png", Image.new("LA", (2, 2), (7, 255)), (7, 7, 7)),
        ("a.gif", Image.new("RGB", (7, 7), (200, 0, 50)).quantize(), (200, 0, 50)),
        ("a.tif", Image.new("CMYK", (7, 7), (255, 0, 0, 0)), (0, 255, 255)),
    ],
)
def test_any_size_and_mode(save, pixels, name, image, colour):
    expected = np.broadcast_to(np.array(colour, np.uint8)[:, None, None], (3, 4, 6))
    np.testing.assert_array_equal(pixels(save(name, image)), expected, strict=True)


def test_exif_rotation(save, pixels):
    upright = np.arange(24, dtype=np.uint8).reshape(4, 6)
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save("a.png", Image.fromarray(np.rot90(upright)), exif=exif)
    np.testing.assert_array_equal(pixels(path, (1, 4, 6)), upright[None])


def test_class_folders(tmp_path, save, signature, train, whole):
    for name in ["dog/1.png", "dog/more/2.PNG", "cat/3.png", ".cache/4.png", "__MACOSX/5.png"]:
        save(name)
    for name in ["cat/._3.png", ".DS_Store", "dog/Thumbs.db"]:
        (tmp_path / name).write_text("junk")
    (tmp_path / "dog" / "loop").symlink_to(tmp_path)
    opened = train(tmp_path, signature([3, 4, 4], 2))
    assert opened.reading.classes == ("cat", "dog")
    assert opened.train.names == ["cat/3.png", "dog/1.png", "dog/more/2.PNG"]
    assert whole(opened.train).y.tolist() == [0, 1, 1]
    assert "other files skipped: 1" in opened.train.summary


def test_train_and_valid_folders_are_not_classes(tmp_path, save, signature, train, whole):
    for name in ["train/cat/1.png", "train/dog/2.png", "val/dog/3.png"]:
        save(name)
    opened = train(tmp_path, signature([3, 4, 4], 2))
    assert (whole(opened.train).y.tolist(), whole(opened.valid).y.tolist()) == ([0, 1], [1])


def test_streamed_images_give_the_kept_ones_batches(
    tmp_path, save, signature, train, joined, monkeypatch
):
    for index in range(23):
        save(f"{index % 3}/{index}.png", Image.new("L", (3, 3), index))

    def epoch():
        dataset = train(tmp_path, signature([1, 400, 400]), flip=True, crop=2).train
        return dataset, joined(dataset.shuffled(2, seed=3, epoch=1, start=1))

    _, kept = epoch()
    monkeypatch.setattr(image_sets, "KEPT_BYTES", 0)
    dataset, streamed = epoch()
    assert isinstance(dataset.source, image_sets.ImageSource)
    np.testing.assert_array_equal(streamed.x, kept.x)
    np.testing.assert_array_equal(streamed.y, streamed.x[:, 0, 9, 9] % 3)
    save("0/new.png")
    assert epoch()[0].fingerprint != dataset.fingerprint


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_a_broken_image_is_named_on_opening(
    tmp_path, save, signature, train, monkeypatch, kept_bytes
):
    monkeypatch.setattr(image_sets, "KEPT_BYTES", kept_bytes)
    save("cat/1.png")
    save("dog/2.jpg").write_text("<html>")
    with pytest.raises(UserError, match=r"dog/2\.jpg is not an image"):
        train(tmp_path, signature([3, 4, 4], 2))


def test_training_needs_class_folders(tmp_path, save, signature, train):
    with pytest.raises(UserError, match="found no images"):
        train(tmp_path, signature([3, 4, 4]))
    save("1.png")
    with pytest.raises(UserError, match="a folder for each class"):
        train(tmp_path, signature([3, 4, 4]))


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        ("Train", "Test"),
        ("training", "validation"),
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("pets/train", "pets/val"),
        ("archive/pets", None),
    ],
)
def test_parts_and_wrappings_are_not_classes(tmp_path, save, signature, train, training, held_out):
    for name in [f"{training}/cat/1.png", f"{training}/dog/2.png"]:
        save(name)
    if held_out:
        save(f"{held_out}/dog/3.png")
    opened = train(tmp_path, signature([3, 4, 4], 2))
    assert (opened.reading.classes, len(opened.train)) == (("cat", "dog"), 2)
    assert (opened.valid and opened.valid.names) == (held_out and ["dog/3.png"])


@pytest.mark.parametrize("inner", ["train", "train/steam"])
def test_a_class_may_be_called_train(tmp_path, save, signature, train, inner):
    for name in ["bus/1.png", "car/2.png", f"{inner}/3.png"]:
        save(name)
    opened = train(tmp_path, signature([3, 4, 4]))
    assert opened.reading.classes == ("bus", "car", "train")
    later = data.open_evaluation(tmp_path, signature([3, 4, 4]), opened.reading, data.Options())
    assert len(later) == 3


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train/cat.1 train/dog.2 test/cat.3", "no labels"),
        ("bus/1 train/steam/2 train/diesel/3", "could be the training set, or a class"),
        ("pets/1 pets/2", "all images are in 'pets'"),
    ],
)
def test_doubtful_folders_are_refused(tmp_path, save, signature, train, names, message):
    for name in names.split():
        save(f"{name}.png")
    with pytest.raises(UserError, match=message):
        train(tmp_path, signature([3, 4, 4], 2))


def test_imported_weights_ask_for_the_order_of_numbered_folders(
    tmp_path, save, signature, train, whole
):
    for number in range(12):
        save(f"{number}/a.png", Image.new("L", (1, 1), number))
    model, imported = signature([1, 1, 1], 12), data.Reading("unknown")

    def folders_by_class(reading, **options):
        samples = whole(train(tmp_path, model, reading, **options).train)
        return samples.x.ravel()[samples.y.argsort()].tolist()

    with pytest.raises(UserError, match=r"--class-order text.*--class-order numeric"):
        folders_by_class(imported)
    assert folders_by_class(imported, class_order="text") == sorted(range(12), key=str)
    assert folders_by_class(imported, class_order="numeric") == list(range(12))
    assert folders_by_class(data.Reading()) == list(range(12))
    for order, key in {"text": str, "numeric": int}.items():
        reading = train(tmp_path, model, imported, class_order=order).reading
        assert folders_by_class(reading) == sorted(range(12), key=key)


def test_a_stray_array_is_passed_over(tmp_path, save, signature, train):
    for name in ["cat/1.png", "dog/2.png"]:
        save(name)
    np.save(tmp_path / "mean.npy", np.zeros(3))
    assert train(tmp_path, signature([3, 4, 4], 2)).reading.classes == ("cat", "dog")


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_every_cut_image_is_named(tmp_path, save, signature, train, monkeypatch, kept_bytes):
    monkeypatch.setattr(image_sets, "KEPT_BYTES", kept_bytes)
    save("cat/1.png")
    for name in ["cat/2.jpg", "dog/3.jpg"]:
        path = save(name, Image.effect_noise((64, 64), 90))
        path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(UserError, match=r"2 images cannot be read:\n.*cat/2.jpg.*\n.*dog/3.jpg"):
        train(tmp_path, signature([3, 4, 4], 2))


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_all_16_bits_are_read_beside_other_images(
    tmp_path, save, signature, train, whole, monkeypatch, kept_bytes
):
    monkeypatch.setattr(image_sets, "KEPT_BYTES", kept_bytes)
    save("a/1.png", Image.new("L", (3, 3), 51))
    save("a/2.png", Image.new("I;16", (3, 3), 7))
    save("b/3.png", Image.new("RGB", (3, 3), (255, 0, 51)))
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0),
        b"IDAT": zlib.compress(struct.pack(">BHHH", 0, 3, 258, 65535)),
        b"IEND": b"",
    }
    content = b"\x89PNG\r\n\x1a\n"
    for kind, body in chunks.items():
        content += struct.pack(">I", len(body)) + kind + body + zlib.crc32(kind + body).to_bytes(4)
    (tmp_path / "b/4.png").write_bytes(content)
    x = whole(train(tmp_path, signature([3, 2, 2], 2)).train).x[:, :, 0, 0]
    expected = [[13107] * 3, [7] * 3, [65535, 0, 13107], [3, 258, 65535]]
    np.testing.assert_allclose(x * 65535, expected, 1e-6)


def test_images_that_use_only_low_bits_are_scaled(tmp_path, save, signature, train, whole):
    for name, level in {"a/1.png": 10, "b/2.png": 3000}.items():
        save(name, Image.new("I;16", (3, 3), level))
    x = whole(train(tmp_path, signature([1, 1, 1], 2, layers=["conv2d"])).train).x
    np.testing.assert_allclose(x.ravel(), [-1, 1], 1e-6)


@pytest.mark.parametrize(("stroke", "ground"), [(255, 0), (0, 255)])
def test_strokes_show_on_a_transparent_ground(save, pixels, stroke, ground):
    image = np.zeros((4, 6, 4), np.uint8)
    image[1] = stroke, stroke, stroke, 255
    rows = pixels(save("a.png", Image.fromarray(image)))[0, :, 0]
    assert rows.tolist() == [ground, stroke, ground, ground]


def test_an_odd_exif_tag_does_not_stop_the_rotation(save, pixels):
    tags = struct.pack("<HHIHH", 274, 3, 1, 3, 0) + struct.pack("<HHI", 282, 2, 3) + b"72\0\0"
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    turned = pixels(save("a.jpg", Image.linear_gradient("L"), exif=exif))
    assert turned[0, 0, 0] > 200 > 50 > turned[0, -1, 0]


def test_a_photo_of_200_megapixels(save, pixels):
    path = save("a.jpg", Image.new("L", (16320, 12240), 128))
    assert np.unique(pixels(path)).tolist() == [128]


def test_grey_images_are_kept_once_for_three_channels(tmp_path, save, signature, train):
    for index in range(40):
        save(f"{index % 2}/{index}.png", Image.new("L", (4, 4), index))
    tracemalloc.start()
    opened = train(tmp_path, signature([3, 512, 512], 2))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 1.2 * 40 * 512 * 512
    assert next(opened.train.batches(2)).feeds["image"].shape == (2, 3, 512, 512)
