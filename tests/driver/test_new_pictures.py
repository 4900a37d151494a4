"""The specs that `new` writes for folders of images."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tvmnet
from compiler.elaborate import read_network
from compiler.package.metadata import describe
from runtime import data
from runtime.errors import UserError


def save(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.uint8(pixels)).save(path)


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 100, shape)


def opened(task=None, **options):
    """The model's signature, and the data as its spec has it read."""
    network = read_network(tvmnet.new("m.tvmnet", data="set", task=task).read_text())
    assert not network.notes
    signature = data.Signature.from_meta(describe(network))
    return signature, data.open_training("set", signature, data.Reading(), data.Options(**options))


@pytest.mark.parametrize(
    ("shape", "fed", "crop"),
    [((8, 8), (1, 8, 8), 0), ((28, 28), (1, 28, 28), 2), ((100, 400, 3), (3, 32, 128), 2)],
)
def test_class_folders(shape, fed, crop):
    for index in range(20):
        save(f"set/{['cat', 'dog'][index % 2]}/{index}.png", noise(index, *shape))
    signature, found = opened()
    assert (signature.inputs[0].shape, signature.outputs[0].shape) == (fed, (2,))
    assert (found.train.augmentation.flip, found.train.augmentation.crop) == (True, crop)
    assert (len(found.train), len(found.valid), found.valid.augmentation) == (18, 2, None)
    assert opened(flip=False, crop=0)[1].train.augmentation is None


@pytest.mark.parametrize(("names", "stroke"), [(("6", "9"), 0), (("falling", "rising"), 150)])
def test_classes_that_a_mirror_would_change_are_not_flipped(names, stroke):
    for index in range(20):
        line = np.eye(32, k=index - 10)[:, :: 1 - 2 * (index % 2)]
        save(f"set/{names[index % 2]}/{index}.png", noise(index, 32, 32) + stroke * line)
    assert not opened()[0].data.flip


@pytest.mark.parametrize(
    ("levels", "classes"), [([0, 255], 2), ([0, 1, 4, 255], 5), ([1, 2, 3], 3)]
)
def test_masks(levels, classes):
    for index in range(6):
        part = "train" if index else "valid"
        save(f"set/{part}/images/{index}.jpg", noise(index, 30, 45, 3))
        save(f"set/{part}/masks/{index}.png", np.resize(levels, (30, 45)))
    signature, found = opened()
    assert (signature.inputs[0].shape, signature.outputs[0].shape) == (
        (3, 32, 48),
        (classes, 32, 48),
    )
    assert (len(found.train), len(found.valid)) == (5, 1)


def test_what_cannot_be_learned():
    save("set/images/a.png", noise(0, 16, 16))
    with pytest.raises(UserError, match="has no masks to segment by"):
        opened("segment")
    with pytest.raises(UserError, match="has one class to learn"):
        opened()
    save("set/masks/a.png", np.zeros((16, 16)))
    with pytest.raises(UserError, match="every pixel of every mask in masks/ has the same class"):
        opened()
    save("set/masks/a.png", noise(0, 16, 16, 3))
    with pytest.raises(UserError, match="256 colours, too many for classes"):
        opened()


def test_jpeg_masks_are_thresholded_only_if_they_have_two_classes():
    down, across = np.indices((48, 48))
    disc = np.hypot(down - 20, across - 20) < 13
    save("set/images/a.png", noise(0, 48, 48))
    save("set/masks/a.jpg", 255 * disc)
    assert opened()[0].outputs[0].shape == (2, 48, 48)
    Path("m.tvmnet").unlink()
    save("set/masks/a.jpg", np.where(disc, 255, 128 * (across > 35)))
    with pytest.raises(UserError, match=r"masks/a\.jpg has grey areas"):
        opened()
