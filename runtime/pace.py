"""How many batches go into one foreign call. It depends on the clock, and changes no result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from math import inf, prod
from time import perf_counter

from runtime.artifact import Meta
from runtime.data.batch import Batch
from runtime.executors.base import Entry

_SECONDS = 0.01  # of one call, during which a signal waits
_LEAST_CALLS = 6  # fewer do not make up for the table. Measured on a tiny model
_GROWTH = 8  # from one call to the next, since a quick batch may have been a short one
_RESULT_BYTES = 1 << 19  # of one call, which then stay in the cache until they are scored


class Pace:
    def __init__(self, meta: Meta) -> None:
        program = meta["program"]
        # Python has work between pieces. With `accumulate` it has too, and there is no `step`.
        entries = program["entries"] if program.get("repeats") and not program["pieces"] else {}
        self._most = {
            name: _RESULT_BYTES // (4 * sum(prod(program["tensors"][n]["shape"]) for n in results))
            for name, entry in entries.items()
            if (results := entry["results"])
        }
        self._due = dict.fromkeys(self._most, 1.0)

    def forbid(self) -> None:
        """From now on, each batch is a call."""
        self._most = {}

    def cut(
        self, entry: Entry, batches: Iterable[Batch], limit: Callable[[], float] = lambda: inf
    ) -> Iterator[Batch]:
        """Joined batches, in parts for one call each. `limit` is asked before each part."""
        most = self._most.get(entry, 1)
        for joined in batches:
            if min(joined.calls, most) < _LEAST_CALLS:
                yield from joined.apart()
                continue
            first = 0
            while first < joined.calls:
                count = int(min(self._due[entry], most, limit(), joined.calls - first))
                count = count if count >= _LEAST_CALLS else 1
                started = perf_counter()
                yield joined.some(first, count)
                fitting = count * _SECONDS / (perf_counter() - started)
                self._due[entry] = min(fitting, count * _GROWTH)
                first += count
