import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from runtime import data
from runtime.errors import UserError


@pytest.fixture
def numbered(signature):
    def make(count):
        x = np.arange(count, dtype=np.float32)[:, None]
        return data.from_arrays(signature([1]), x, np.arange(count) % 3)

    return make


def test_an_epoch_has_each_sample_once_and_a_short_last_batch(numbered, joined):
    dataset = numbered(10)
    batches = list(dataset.shuffled(4, seed=1, epoch=0))
    assert [batch.sizes["batch"] for batch in batches] == [4, 4, 2]
    assert dataset.batch_count(4) == 3
    epoch = joined(batches)
    assert sorted(epoch.x.ravel()) == list(range(10))
    np.testing.assert_array_equal(epoch.y, epoch.x.ravel() % 3)


def test_order_depends_on_seed_and_epoch(numbered, joined):
    def order(seed, epoch):
        return tuple(joined(numbered(50).shuffled(4, seed=seed, epoch=epoch)).x.ravel())

    assert order(0, 1) == order(0, 1)
    assert len({order(0, 0), order(0, 1), order(1, 0), order(-1, 0)}) == 4


def test_resuming_anywhere_gives_the_same_augmented_batches(signature, joined):
    # Large enough that an epoch takes several gathers.
    x = np.random.default_rng(0).integers(256, size=(103, 3, 64, 64), dtype=np.uint8)
    dataset = data.from_arrays(signature([3, 64, 64]), x, np.arange(103) % 3, flip=True, crop=3)
    original = x.copy()
    epoch = joined(dataset.shuffled(5, seed=7, epoch=2))
    for start in range(21):
        rest = joined(dataset.shuffled(5, seed=7, epoch=2, start=start))
        np.testing.assert_array_equal(rest.x, epoch.x[5 * start :])
        np.testing.assert_array_equal(rest.y, epoch.y[5 * start :])
    assert list(dataset.shuffled(5, seed=7, epoch=2, start=21)) == []
    np.testing.assert_array_equal(x, original)
    np.testing.assert_array_equal(joined(dataset.batches(5)).x, original)


def test_flips_and_crops_are_all_and_only_the_shifts_and_mirrors(signature, joined):
    image = np.arange(1, 25, dtype=np.uint8).reshape(2, 3, 4)
    padded = np.pad(image, [(0, 0), (1, 1), (1, 1)])
    shifts = [padded[:, i : i + 3, j : j + 4] for i in range(3) for j in range(3)]
    expected = {one.tobytes() for shift in shifts for one in (shift, shift[..., ::-1])}
    x, y = np.broadcast_to(image, (400, 2, 3, 4)), np.broadcast_to(image[0], (400, 3, 4))
    dataset = data.from_arrays(signature([2, 3, 4], 13, target=[3, 4]), x, y, flip=True, crop=1)
    epoch = joined(dataset.shuffled(8, seed=0, epoch=0))
    assert {one.tobytes() for one in epoch.x} == expected
    moved = epoch.x[:, 0].astype(int)
    np.testing.assert_array_equal(epoch.y, np.where(moved == 0, -100, moved))


def test_only_images_are_augmented(signature):
    with pytest.raises(UserError, match="channels, height, width"):
        data.from_arrays(signature([4]), np.zeros((2, 4)), [0, 1], flip=True)


@pytest.mark.parametrize("crop", [-1, 1.5])
def test_a_crop_is_a_count_of_pixels(signature, crop):
    with pytest.raises(UserError, match="crop must be a whole number"):
        data.from_arrays(signature([1, 4, 4]), np.zeros((2, 1, 4, 4)), [0, 1], crop=crop)


def test_the_fingerprint_follows_content_split_and_augmentation(signature):
    def dataset(pixel=0, label=0, **options):
        x = np.zeros((9, 1, 4, 4), np.uint8)
        x[5, 0, 2, 1] = pixel
        return data.from_arrays(signature([1, 4, 4]), x, [0] * 8 + [label], **options)

    assert dataset().fingerprint == dataset().fingerprint
    parts = [dataset().part(np.arange(9) % 2 == odd) for odd in (0, 1)]
    all_kinds = [dataset(), dataset(1), dataset(0, 1), dataset(flip=True), *parts]
    assert len({one.fingerprint for one in all_kinds}) == 6


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e39])
def test_a_non_finite_value_is_named_before_training(signature, value):
    x = np.zeros((700, 2000))
    x[650, 3] = value
    with pytest.raises(UserError, match="sample 650: input 'image' holds"):
        data.from_arrays(signature([2000]), x)


def test_readers_libraries_load_only_when_needed():
    code = "import sys, runtime.data.readers; print({'duckdb', 'PIL'} & set(sys.modules))"
    root = Path(data.__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root).strip() == b"set()"
