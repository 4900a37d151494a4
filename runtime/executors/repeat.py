"""The table by which `tvmnet_repeat` copies each call's tensors in and out of a model's memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# A row's columns. From EDGES on: where each call's part of the array starts, and the last one's
# end. All places are bytes from the start of the model's memory.
OFFSET, ARE_PIXELS, EDGES = range(3)


class Copy(NamedTuple):
    offset: int  # of the tensor
    array: NDArray[Any]  # contiguous, with a part for each call
    edges: NDArray[Any]  # of those parts, in elements
    are_pixels: bool = False  # bytes, to widen


def table_of(copies: Sequence[Copy], memory: int) -> NDArray[np.int64]:
    """`memory` is an address. The arrays must outlive the call."""
    table = np.empty((len(copies), EDGES + len(copies[0].edges)), np.int64)
    for row, (offset, array, edges, are_pixels) in zip(table, copies, strict=True):
        row[OFFSET], row[ARE_PIXELS] = offset, are_pixels
        row[EDGES:] = edges * array.itemsize + (array.ctypes.data - memory)
    return table
