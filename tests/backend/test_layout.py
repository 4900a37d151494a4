"""The runtime's copies and the generated code's indices agree on where each element lies."""

import numpy as np
import pytest

from runtime.executors.layout import pack, unpack
from runtime.executors.panels import Panels

CASES = {
    "plain": ((5, 3), {"shape": [5, 3]}),
    "dense": ((7, 3), {"shape": [2, 3, 4], "panels": [1, 7, 3, 1]}),
    "grouped": ((10, 2, 3), {"shape": [4, 6, 4], "panels": [2, 5, 2, 3]}),
    "transposed": ((3, 7), {"shape": [2, 3, 4], "panels": [1, 7, 3, 1], "transposed": True}),
}


@pytest.mark.parametrize(("shape", "tensor"), CASES.values(), ids=CASES)
def test_rows_pass_to_their_places_and_back_a_few_at_a_time(shape, tensor):
    array = np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)
    stored = np.zeros(tensor["shape"], np.float32)
    for first in range(0, len(array), 2):
        pack(array[first : first + 2], tensor, stored, first)
    places = Panels.of(tensor).place_of(np.arange(array.size))
    np.testing.assert_equal(stored.ravel()[places], array.ravel())
    assert np.count_nonzero(stored) == array.size
    np.testing.assert_equal(unpack(stored, tensor, (2, *shape[1:]), 1), array[1:3])


def test_a_transposed_matrix_lies_as_its_transpose_would():
    array = np.random.default_rng(0).random((7, 3), np.float32)
    direct, transposed = np.zeros((2, 2, 3, 4), np.float32)
    pack(array, CASES["dense"][1], direct)
    pack(array.T, CASES["transposed"][1], transposed)
    np.testing.assert_equal(transposed, direct)
    np.testing.assert_equal(direct[0], array[:4].T)
