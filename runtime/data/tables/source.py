"""A described table's rows as a model takes them."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from runtime.data.dataset import Feeds
from runtime.data.holdout import hashes_of, mixed
from runtime.data.slots import Array, Slot
from runtime.data.tables.collecting import Collected
from runtime.data.tables.encoding import Encoding
from runtime.data.tables.layout import Role

_BYTES_AT_ONCE = 1 << 20
_FORGOTTEN_SHARE = 0.01


@dataclass(frozen=True, eq=False)
class TableSource:
    rows: Collected
    inputs: Mapping[Role, Slot]
    targets: Mapping[str, Array]
    encoding: Encoding

    @property
    def lengths(self) -> Mapping[str, int]:
        return {}

    @property
    def sample_bytes(self) -> int:
        return sum(one[:1].nbytes for one in (*self.rows.arrays.values(), *self.targets.values()))

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, runs: Iterator[Array]) -> Iterator[Feeds]:
        for indices in runs:
            feeds: Feeds = {
                self.inputs[role].name: self._encoded(role, array.take(indices, axis=0))
                for role, array in self.rows.arrays.items()
            }
            yield feeds | {name: array[indices] for name, array in self.targets.items()}

    def digest(self) -> bytes:
        return f"{len(self)} {zlib.crc32(self.hashes.data)}".encode()

    @cached_property
    def hashes(self) -> Array:
        """Of what each row says, whatever its format and whatever has been learned."""
        rows = self.rows
        categories, words = _checksums(list(chain(*rows.categories))), _checksums(rows.words)
        convert: dict[Role, Callable[[Array], Array]] = {
            "numbers": _bits,
            "categories": lambda codes: categories[codes + self.category_starts],
            "words": words.__getitem__,
        }
        blocks = []
        for own in self.runs(len(self)):
            parts = [convert[role](array[own]) for role, array in rows.arrays.items()]
            parts += [_bits(array[own]) for array in self.targets.values()]
            blocks.append(hashes_of(np.hstack([part.reshape(len(part), -1) for part in parts])))
        return np.concatenate(blocks)

    @cached_property
    def category_starts(self) -> Array:
        """Of each column's, among the table's own lists end to end."""
        return np.cumsum([0, *map(len, self.rows.categories)], dtype=np.int32)[:-1]

    def runs(self, count: int) -> Iterator[slice]:
        """Of so many rows, few enough at a time to stay in the cache."""
        step = max(1, _BYTES_AT_ONCE // self.sample_bytes)
        return (slice(first, first + step) for first in range(0, count, step))

    def unknown_categories(self) -> Iterator[tuple[int, str]]:
        """Each column that has any, with the first of them."""
        pairs = zip(self.rows.categories, self.encoding.category_rows, strict=False)
        for column, (own, known) in enumerate(pairs):
            if (name := next((name for name in own if name not in known), None)) is not None:
                yield column, name

    def _encoded(self, role: Role, block: Array) -> Array:
        if role == "numbers":
            np.copyto(block, self._fills, where=np.isnan(block))
            if self.encoding.bounds:
                dates = block[:, self.encoding.layout.date_entries]
                np.clip(dates, *np.transpose(self.encoding.bounds), out=dates)
            return block
        if role == "categories":
            return self._category_rows.take(block + self.category_starts)
        return self._word_rows.take(block)

    @cached_property
    def _fills(self) -> Array:
        return np.array(self.encoding.fills or 0.0)

    @cached_property
    def _category_rows(self) -> Array:
        known = self.encoding.category_rows or [{}] * len(self.rows.categories)
        each = enumerate(self.rows.categories)
        return np.array([known[i].get(name, i) for i, own in each for name in own], np.int32)

    @cached_property
    def _word_rows(self) -> Array:
        known = self.encoding.word_rows
        return np.array([known.get(word, 0) for word in self.rows.words], np.int32)


@dataclass(frozen=True)
class Forgetting:
    """Training hides a few categories, so that the model learns what to do with an unknown one."""

    feed: str

    @property
    def feeds(self) -> Sequence[str]:
        return (self.feed,)

    def draw(
        self, random: np.random.Generator, count: int
    ) -> Callable[[dict[str, Array], Array], None]:
        seed = random.integers(2**63, dtype=np.uint64)

        def apply(feeds: dict[str, Array], here: Array) -> None:
            columns = np.arange(feeds[self.feed].shape[1], dtype=np.int32)
            cells = (here[:, None] * len(columns) + columns).astype(np.uint64)
            is_hidden = mixed(cells + seed) < np.uint64(_FORGOTTEN_SHARE * 2**64)
            np.copyto(feeds[self.feed], columns, where=is_hidden)

        return apply


def _checksums(names: Sequence[str]) -> Array:
    return np.array([zlib.crc32(name.encode(errors="surrogatepass")) for name in names], np.uint32)


def _bits(numbers: Array) -> Array:
    # Adding 0 turns -0 into 0, and NaNs differ in their bits.
    floats: Array = np.where(np.isnan(numbers), np.inf, numbers + 0).astype(np.float32)
    return floats.view(np.uint32)
