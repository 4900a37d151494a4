import gzip
import struct
import tracemalloc

import numpy as np
import pytest

from runtime import data
from runtime.errors import UserError

X = np.arange(6 * 12, dtype=np.uint8).reshape(6, 3, 4)
Y = np.array([0, 1, 2, 2, 1, 0], np.uint8)


@pytest.mark.parametrize("name", ["x", "image"])
@pytest.mark.parametrize("shape", [(3, 4), (12,), (1, 3, 4), (3, 4, 1)])
def test_npz(tmp_path, signature, train, whole, name, shape):
    np.savez(tmp_path / "d.npz", **{name: X.reshape(6, *shape)}, y=Y[:, None])
    opened = train(tmp_path / "d.npz", signature([1, 3, 4]))
    samples = whole(opened.train)
    np.testing.assert_array_equal(samples.x, X[:, None], strict=True)
    np.testing.assert_array_equal(samples.y, Y)
    assert opened.valid is None


def test_classes_saved_as_whole_floats(tmp_path, signature, train, whole):
    np.savez(tmp_path / "d.npz", x=X, y=Y[:, None].astype(float))
    assert whole(train(tmp_path / "d.npz", signature([3, 4])).train).y.tolist() == Y.tolist()


def test_npz_with_several_inputs_and_a_validation_fraction(tmp_path, signature, train, whole):
    np.savez(tmp_path / "d.npz", b=X[:, 0], a=X, y=Y)
    opened = train(tmp_path / "d.npz", signature({"a": [3, 4], "b": [4]}), valid_fraction=0.5)
    held = whole(opened.valid)
    assert sorted(held.y) == [0, 1, 2]
    np.testing.assert_array_equal(held.feeds["a"][:, 0], held.feeds["b"])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X}, "d.npz: no array named 'y', for the target; it has 'x'"),
        ({"x": X.transpose(0, 2, 1), "y": Y}, r"has shape \[6, 4, 3\]"),
        ({"x": X, "y": Y + 1}, "sample 2: label 3"),
        ({"x": X, "y": Y + 0.5}, "the target takes integers"),
        ({"x": X, "y": Y * np.nan}, "the target takes integers"),
        ({"x": X.astype(object), "y": Y}, "'x' is damaged, or is not an array of numbers"),
    ],
)
def test_npz_mistakes(tmp_path, signature, train, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(UserError, match=message):
        train(tmp_path / "d.npz", signature([1, 3, 4]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.npz", b"PK\3\4 cut short", "damaged"),
        ("x.npy", b"not an array", "damaged"),
        ("x.npy", b"\x93NUMPY\1\0\x0e\0{b'a':1,'b':2}", "damaged"),
        ("d.csv", b"", "empty"),
        ("d.numbers", b"PK", "export it as .xlsx or CSV"),
        ("d.pickle", b"{}", "not a kind of data"),
        ("missing.npz", None, "No such file"),
    ],
)
def test_unreadable_files(tmp_path, signature, train, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}: .*{message}"):
        train(tmp_path / name, signature([4]))


def test_npy_files_pair_up_by_name(tmp_path, signature, train, whole):
    for name, array in {"X_train": X, "y_train": Y, "x": X[:2], "y": Y[2:4], "other": X}.items():
        np.save(tmp_path / name, array)
    opened = train(tmp_path / "X_train.npy", signature([12]), valid=tmp_path)
    assert whole(opened.train).y.tolist() == Y.tolist()
    assert whole(opened.valid).y.tolist() == [2, 2]
    with pytest.raises(UserError, match="no targets beside it"):
        train(tmp_path / "other.npy", signature([12]))


def test_npy_streams(tmp_path, signature, train):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (8192, 4096)).flush()
    np.save(tmp_path / "y.npy", np.zeros(8192, int))
    tracemalloc.start()
    dataset = train(tmp_path, signature([4096])).train
    count = sum(batch.sizes["batch"] for batch in dataset.shuffled(64, seed=0, epoch=0))
    assert dataset.fingerprint
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 8192
    assert peak < 16 << 20  # of 128 MiB


def write_idx(folder, suffix=""):
    for pair, part in {"train": slice(4), "t10k": slice(4, None)}.items():
        for role, array in {"images": X[part], "labels": Y[part]}.items():
            content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            content += array.tobytes()
            file = folder / f"{pair}-{role}-idx{array.ndim}-ubyte{suffix}"
            file.write_bytes(gzip.compress(content) if suffix else content)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_trains_on_one_pair_and_scores_the_other(tmp_path, signature, train, whole, suffix):
    write_idx(tmp_path, suffix)
    model = signature([1, 3, 4])
    opened = train(tmp_path, model)
    np.testing.assert_array_equal(whole(opened.train).x, X[:4, None], strict=True)
    assert whole(opened.valid).y.tolist() == [1, 0]
    unlabelled = whole(data.open_prediction(tmp_path, model, opened.reading, data.Options()))
    np.testing.assert_array_equal(unlabelled.x, X[4:, None])
    assert unlabelled.y is None


def test_an_autoencoder_reconstructs_idx_images(tmp_path, signature, train, whole):
    write_idx(tmp_path)
    samples = whole(train(tmp_path, signature([1, 3, 4], target=[12], loss="mse")).train)
    np.testing.assert_allclose(samples.y, X[:4].reshape(4, 12) / 255, rtol=1e-6)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_truncated_idx_file_is_named(tmp_path, signature, train, suffix):
    write_idx(tmp_path, suffix)
    file = tmp_path / f"train-images-idx3-ubyte{suffix}"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UserError, match=f"{file.name} is cut short"):
        train(tmp_path, signature([1, 3, 4]))


def test_a_fortran_ordered_file_streams_when_its_samples_are_flattened(tmp_path, signature, train):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (4096, 64, 64), True)
    x[0] = sample = np.arange(4096).reshape(64, 64)
    x.flush()
    np.save(tmp_path / "y.npy", np.zeros(4096, int))
    tracemalloc.start()
    dataset = train(tmp_path, signature([4096])).train
    first = next(dataset.batches(4)).feeds["image"][0]
    assert dataset.fingerprint
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(first, sample.ravel())
    assert peak < 16 << 20  # of 64 MiB


@pytest.mark.parametrize("y", [Y * 127, Y - 1.0])
def test_bce_takes_only_probabilities(tmp_path, signature, train, y):
    np.savez(tmp_path / "d.npz", x=X, y=y)
    with pytest.raises(UserError, match=r"out of range; the target takes probabilities for bce"):
        train(tmp_path / "d.npz", signature([12], target=[1], loss="bce"))
