import numpy as np
import pytest
import torch

from runtime.errors import UserError
from runtime.executors.base import TARGET

IMAGES = np.zeros((2, 3, 4, 5), np.float32)


def test_takes_dlpack_lists_and_any_sensible_dtype(signature):
    x = torch.arange(8, dtype=torch.float64).reshape(2, 4).T
    batch = signature([2]).check(x, [0, 1, 2, -100])
    np.testing.assert_array_equal(batch.feeds["image"], x.numpy())
    assert batch.feeds[TARGET].tolist() == [0, 1, 2, -100]
    assert batch.sizes == {"batch": 4}


def test_only_inputs_are_pixels(signature):
    ones = np.ones((2, 1), np.uint8)
    feeds = signature([1], target=[1], loss="bce").check(ones, ones).feeds
    assert (feeds["image"].dtype, feeds[TARGET].dtype) == (np.uint8, np.float32)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (IMAGES[0], [0], r"takes \[samples, 3, 4, 5\]; add a leading axis"),
        (np.zeros((2, 4, 5, 3)), [0, 0], "channels come first"),
        (IMAGES, [0, 3], "sample 1: label 3 is out of range; the target takes 0 to 2"),
        (IMAGES, [-1, 0], "sample 0: label -1"),
        (IMAGES, [0, 2**32], "sample 1: label 4294967296"),
        (IMAGES, [0.0, 1.0], "the target takes integers, not float64"),
        (IMAGES, [0], "the target has 1 samples, but input 'image' has 2"),
        (IMAGES[:0], np.zeros(0, int), "no samples"),
        (IMAGES.astype(complex), [0, 0], "real numbers"),
        (torch.zeros(1, dtype=torch.bfloat16), [0], r"\(torch.bfloat16\) is not an array"),
        (torch.zeros(1, requires_grad=True), [0], "detach"),
        ([[1], [1, 2]], [0, 0], "sample 0: input .image. has shape"),
        ({"picture": IMAGES}, [0, 0], r"inputs \['image'\], not a dict of \['picture'\]"),
    ],
)
def test_refuses(signature, x, y, message):
    with pytest.raises(UserError, match=message):
        signature([3, 4, 5]).check(x, y)


def test_lengths_come_from_the_inputs_and_size_the_target(signature):
    steps = {"constant": 1, "terms": [[1, "T"]]}
    half = {"max": 4, "size": {"constant": 0, "terms": [[1, {"dividend": steps, "divisor": 2}]]}}
    model = signature({"a": ["T"], "b": ["T"]}, tokens=9, target=[half], lengths={"T": (2, 8)})

    def check(a, b, target):
        x = {"b": np.zeros((1, b), int), "a": np.zeros((1, a), int)}
        return model.check(x, np.zeros((1, target), int)).sizes

    assert check(5, 5, 3) == {"batch": 1, "T": 5}
    for sizes, wanted in [((9, 9, 5), "2..8"), ((1, 1, 1), "2..8"), ((5, 4, 3), 5), ((5, 5, 2), 3)]:
        with pytest.raises(UserError, match=rf"takes \[samples, {wanted}\]"):
            check(*sizes)


def test_a_token_is_checked_on_every_call(signature):
    model = signature([2], tokens=9)
    model.check([[0, 8]])
    with pytest.raises(UserError, match="sample 0: token 9 is out of range"):
        model.check([[0, 9]])


@pytest.mark.parametrize(
    ("shape", "sample", "message"),
    [(["n"], [1], "build it again"), (["n", "m"], [[1]], "no other varying axis")],
)
def test_lengths_that_a_batch_must_share(signature, shape, sample, message):
    model = signature(shape, lengths=dict.fromkeys(shape, (1, 4)))
    assert model.check([sample, sample]).sizes["n"] == 1
    with pytest.raises(UserError, match=f"(?s)sample 2: .* another length.*{message}"):
        model.check([sample, sample, sample * 2])
