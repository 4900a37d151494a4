"""Sets with a file for each sample, which threads decode: all at the start, and ahead of a step."""

from __future__ import annotations

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from runtime.data.dataset import Feeds
from runtime.data.ragged import Feed, flat
from runtime.data.signature import Array
from runtime.errors import UserError
from runtime.executors.host import usable_cores

# A set whose samples come to no more than this is decoded once and kept.
KEPT_BYTES = 512 << 20
_RUNS_AHEAD = 3
_FILES_AHEAD = 16  # for each thread
_MOST_NAMED = 100

Result = TypeVar("Result")


def each_file(
    read: Callable[[int], Result], count: int, kind: str = "images"
) -> Iterator[tuple[int, Result]]:
    """Each index with its result, in order. At the end, an error names every file that failed."""
    pool, ahead, problems = _pool(), _FILES_AHEAD * usable_cores(), []
    coming: deque[Future[Result]] = deque()
    try:
        for index in tqdm(range(count), f"reading {kind}", delay=1, leave=False, disable=None):
            coming += (
                pool.submit(read, i) for i in range(count)[index + len(coming) : index + ahead]
            )
            try:
                result = coming.popleft().result()
            except UserError as error:
                problems.append(str(error))
            else:
                yield index, result
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    if len(problems) > 1:
        more = [f"and {len(problems) - _MOST_NAMED:,} more"] * (len(problems) > _MOST_NAMED)
        lines = [f"{len(problems):,} {kind} cannot be read:", *problems[:_MOST_NAMED], *more]
        raise UserError("\n  ".join(lines))
    if problems:
        raise UserError(problems[0])


def read_ahead(
    runs: Iterator[Array],
    readers: Mapping[str, Callable[[int], Array]],
    labels: Mapping[str, Feed],
    join: Callable[[list[Array]], Feed],
) -> Iterator[Feeds]:
    """`Source.read`, given a function for each feed that reads one sample of it."""
    pool = _pool()
    started: deque[tuple[Array, dict[str, Iterator[Array]]]] = deque()

    def finish() -> Feeds:
        indices, coming = started.popleft()
        own = {name: feed[indices] for name, feed in labels.items()}
        return {**{name: join(list(arrays)) for name, arrays in coming.items()}, **own}

    try:
        for run in runs:
            started.append((run, {name: pool.map(one, run) for name, one in readers.items()}))
            if len(started) > _RUNS_AHEAD:
                yield finish()
        while started:
            yield finish()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def file_hash(path: Path) -> int:
    """By which a sample is known under any name."""
    with path.open("rb") as file:
        return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8])


def listing_digest(root: Path, names: Sequence[str], labels: Mapping[str, Feed]) -> bytes:
    digest = hashlib.sha256(b"".join(flat(feed).tobytes() for feed in labels.values()))
    for name in names:
        digest.update(os.fsencode(f"{name}\0{(root / name).stat().st_size}\0"))
    return digest.digest()


def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(usable_cores(), thread_name_prefix="tvmnet-decode")
