"""Samples that have been through the frozen front, which a run computes once and then keeps.

To the run they are just another data set. A sample that is not kept, yet or for lack of room, goes
through the front as it is read. So resumed runs, rollbacks and ranks need no care of their own.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise, tee
from typing import Any, TypeAlias

import numpy as np

from runtime.data import Batch, Dataset
from runtime.data.conversion import Conversion
from runtime.data.dataset import GATHER_BYTES, Feeds
from runtime.data.ragged import Ragged, edges_of
from runtime.data.signature import Signature
from runtime.data.slots import Array, axis_size
from runtime.executors.base import lengths_name
from runtime.training.front import Front
from runtime.training.shelves import Shelf

# All that the rest of the entry takes of a sample: its part of each feed, and its lengths.
_Record: TypeAlias = Sequence[memoryview]
_NOWHERE = -1


class KeptSource:
    """Nothing is read from the first data set, or decoded, for a sample that is kept."""

    def __init__(
        self, dataset: Dataset, front: Front, signature: Signature, shelves: Sequence[Shelf]
    ) -> None:
        self._dataset, self._front, self.shelves = dataset, front, shelves
        names = *front.rest_reads, *(term.target for term in signature.terms if term.target)
        self._axes = {name: signature.slots[name].shape for name in names} | front.kept
        self._dtypes: dict[str, np.dtype[np.generic]] = {}  # of a record's parts, in their order
        self._shelf_of = np.full(len(dataset), _NOWHERE, np.int8)
        self._edges = np.zeros((0, 1), np.int64)  # of each record's parts, on its shelf

    def as_dataset(self) -> Dataset:
        conversion = Conversion({}, {}, self._dataset.conversion.target_scale)
        return replace(Dataset.of(self), conversion=conversion, share=self._dataset.share)

    @property
    def kept(self) -> int:
        return int(np.count_nonzero(self._is_kept(slice(None))))

    @property
    def lengths(self) -> Mapping[str, int]:
        return self._dataset.source.lengths

    @property
    def sample_bytes(self) -> int:
        """While any is missing it is so much that one batch is read at a time."""
        if self.kept < len(self):
            return GATHER_BYTES
        return int((self._edges[:, -1] - self._edges[:, 0]).mean())

    def __len__(self) -> int:
        return len(self._dataset)

    def digest(self) -> bytes:
        return self._dataset.source.digest()

    def read(self, runs: Iterator[Array]) -> Iterator[Feeds]:
        pairs, ahead = tee((run, run[~self._is_kept(run)]) for run in runs)
        upcoming = self._dataset.at(missing for _, missing in ahead if missing.size)
        for run, missing in pairs:
            batch = next(upcoming) if missing.size else None
            # A shelf may have been given up since the files were asked for.
            if len(lacking := run[~self._is_kept(run)]) > len(missing):
                (batch,) = self._dataset.at(iter([lacking]))
            fresh = dict(zip(lacking.tolist(), self._records(batch) if batch else (), strict=True))
            feeds = self._feeds([fresh.get(index) or self._fetch(index) for index in run.tolist()])
            for index, record in fresh.items():
                self._store(index, record)
            yield feeds

    def _is_kept(self, samples: Array | slice) -> Array:
        is_in_use = np.array([*(shelf.used > 0 for shelf in self.shelves), False])
        is_kept: Array = is_in_use[self._shelf_of[samples]]
        return is_kept

    def _records(self, batch: Batch) -> Iterator[_Record]:
        for piece, results in self._front.run(batch):
            count, feeds = piece.sizes["batch"], {**piece.feeds, **results}
            ragged = {lengths_name(n): one for n, one in piece.sizes.items() if np.ndim(one)}
            arrays = {name: feeds[name] for name in self._axes} | ragged
            self._dtypes = {name: array.dtype for name, array in arrays.items()}
            columns = []
            for name, array in arrays.items():
                edges = edges_of(self._axes.get(name, ()), piece.sizes, count) * array.itemsize
                contents = memoryview(array.tobytes())
                columns.append([contents[start:stop] for start, stop in pairwise(edges.tolist())])
            yield from zip(*columns, strict=True)

    def _feeds(self, records: Sequence[_Record]) -> Feeds:
        columns = zip(self._dtypes.items(), zip(*records, strict=True), strict=True)
        flat = {name: np.frombuffer(b"".join(parts), dtype) for (name, dtype), parts in columns}
        sizes: dict[str, Any] = {
            name: flat.get(lengths_name(name), least) for name, least in self.lengths.items()
        }
        feeds: Feeds = dict(flat)
        for name, axes in self._axes.items():
            shape = [axis_size(axis, sizes) for axis in axes]
            if np.ndarray in map(type, shape):
                feeds[name] = Ragged.of(flat[name], axes, {**sizes, "batch": len(records)})
            else:
                feeds[name] = flat[name].reshape(-1, *shape)
        return feeds

    def _store(self, index: int, record: _Record) -> None:
        if not len(self._edges):
            self._edges = np.zeros((len(self), len(record) + 1), np.int64)
        for number, shelf in enumerate(self.shelves):
            if (start := shelf.put(record)) is not None:
                self._shelf_of[index] = number
                self._edges[index] = [*accumulate(map(len, record), initial=start)]
                return

    def _fetch(self, index: int) -> _Record:
        edges, shelf = self._edges[index].tolist(), self.shelves[self._shelf_of[index]]
        contents = memoryview(shelf.get(edges[0], edges[-1] - edges[0]))
        return [contents[start - edges[0] : stop - edges[0]] for start, stop in pairwise(edges)]
