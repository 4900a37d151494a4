"""The default executor: each entry is one call into a shared library, with no allocation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from errno import ENOMEM
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.artifact.streams import block_shapes
from runtime.errors import UserError
from runtime.executors.base import COUNT, Controls, Entry, input_name
from runtime.executors.format_1 import described_program
from runtime.executors.host import require_cpu, usable_cores
from runtime.executors.layout import gradient_span, pack, unpack
from runtime.executors.planned import PlannedExecutor
from runtime.executors.pool import LEAST_BYTES_FOR_HUGE_PAGES, Pool, needed_bytes

# With less to do than this, a thread costs more in waiting than it saves.
_LEAST_FLOPS_FOR_THREAD = 200_000


class StaticExecutor(PlannedExecutor):
    def __init__(self, directory: Path, meta: Mapping[str, Any], threads: int | None) -> None:
        require_cpu(directory, meta["target"])
        program = described_program(meta)
        threads = threads or usable_cores()
        threads = min(threads, program["threads"].get("most") or threads)  # of format 1
        try:
            self.pool = Pool(directory / program["library"], program, threads)
        except OSError as error:
            if error.errno != ENOMEM:
                raise
            size = needed_bytes(program, threads)
            raise UserError(
                f"out of memory: {directory} needs {size / 2**20:,.0f} MiB of address space"
            ) from error
        offsets = {name: tensor["offset"] for name, tensor in program["tensors"].items()}
        super().__init__(meta, program, self.pool.memory, offsets)
        self._gradients = np.frombuffer(self.pool.memory, np.uint8)[gradient_span(program)]
        self._entries = {}
        for name, entry in program["entries"].items():
            threads_for_batch = entry["flops"] / _LEAST_FLOPS_FOR_THREAD
            # The work of an entry that is fed nothing is the same for any number of samples.
            threads_by_samples = (
                (0, threads_for_batch / meta["batch"]) if entry["feeds"] else (threads_for_batch, 0)
            )
            if name == "decode":  # its samples are tokens
                threads_by_samples = 0, threads_for_batch / meta["generation"]["most_tokens"]
                self._only_decoding = meta["generation"]["spans"]
                for start, stop in self._only_decoding:  # a short text fills little of them
                    self.pool.choose_pages(start, stop - start, are_huge=False)
            self._entries[name] = entry["number"], *threads_by_samples
        for name, tensor in program["tensors"].items():
            if "values" in tensor:
                self._view(name)[...] = tensor["values"]
        self._mostly_zeros = program.get("mostly_zeros", ())
        for name in self._mostly_zeros:
            self.pool.choose_pages(offsets[name], self._view(name).nbytes, are_huge=False)
        # Short samples fill only the start of each buffer, so huge pages wait for a long batch.
        self._arena = program["arena"], meta["memory"]["arena"]
        is_large = meta["memory"]["arena"] >= LEAST_BYTES_FOR_HUGE_PAGES
        self._awaits_long_batch = is_large and len(self._lengths) > 1
        self.pool.choose_pages(*self._arena, are_huge=not self._awaits_long_batch)
        self._only_predicting, self._has_predicted = program.get("only_predicting"), False

    def _feed_pixels(self, name: str, pixels: NDArray[Any], view: NDArray[Any]) -> None:
        """Copy the bytes to the end of the floats' own memory, and widen them there."""
        floats, count = self._offsets[input_name(name)], pixels.size
        np.ndarray(pixels.shape, np.uint8, self.pool.memory, floats + 3 * count)[...] = pixels
        self.pool.widen_pixels(floats, floats + 3 * count, count)

    def repeat(
        self,
        entry: Entry,
        feeds: Mapping[str, NDArray[Any]],
        sizes: Mapping[str, Any],
        controls: Controls,
        calls: int,
        given: Mapping[str, NDArray[Any]],
    ) -> dict[str, NDArray[Any]]:
        inward, outward = self._copies(entry, feeds, sizes, controls, calls, given)
        loop = partial(self.pool.repeat, inward, [*outward.values()])
        self._execute(entry, [sizes["batch"] // calls], loop)
        return {name: copy.array for name, copy in outward.items()}

    def _execute(
        self, entry: Entry, lengths: list[int], loop: Callable[[int, int], None] | None = None
    ) -> None:
        if self._awaits_long_batch and self._is_half_full():
            self._awaits_long_batch = False
            self.pool.choose_pages(*self._arena, are_huge=True)
        if self._only_predicting:
            if self._has_predicted and entry != "predict":
                self.pool.release(*self._only_predicting)
            self._has_predicted = entry == "predict"
        number, fixed_threads, threads_per_sample = self._entries[entry]
        samples = lengths[0]
        if entry == "decode":
            samples = self._named_sizes[COUNT]
        elif self.cache_owner:
            self._drop_caches()
        wanted = int(fixed_threads + threads_per_sample * samples)
        threads = min(wanted, self.pool.threads) if wanted > 1 else 1
        if loop:
            loop(number, threads)
        else:
            self._call(entry, number, threads)

    def _drop_caches(self) -> None:
        if self.cache_owner:
            self.cache_owner = None
            for span in self._only_decoding:
                self.pool.release(*span)

    def _is_half_full(self) -> bool:
        names = [name for name, view in self._feeds.items() if view.size]
        fed, room = (sum(it[name].size for name in names) for it in (self._feeds, self._inputs))
        return 2 * fed >= room

    def _call(self, entry: Entry, number: int, threads: int) -> None:
        self.pool.run(number, threads)

    def read(self, name: str) -> NDArray[Any]:
        return unpack(self._view(name), self.program["tensors"][name], self._shapes[name])

    def write(self, name: str, array: NDArray[Any]) -> None:
        self._drop_caches()
        pack(array, self.program["tensors"][name], self._view(name))

    def blocks(self, name: str) -> Iterator[NDArray[Any]]:
        row = 0
        for shape in block_shapes(self._shapes[name]):
            yield unpack(self._view(name), self.program["tensors"][name], shape, row)
            row += prod(shape[:1])

    def fill(self, name: str, blocks: Iterator[NDArray[Any]]) -> None:
        self._drop_caches()
        row = 0
        for block in blocks:
            if name in self._mostly_zeros:
                _write_changed_rows(block, self._view(name)[row : row + len(block)])
            else:
                pack(block, self.program["tensors"][name], self._view(name), row)
            row += prod(block.shape[:1])

    def combine_gradients(self, combine: Callable[[NDArray[Any]], object]) -> None:
        combine(self._gradients.view(np.float32))

    def close(self) -> None:
        self.pool.close()


def _write_changed_rows(rows: NDArray[Any], out: NDArray[Any]) -> None:
    """Writing zeros over zeros would make their pages resident."""
    changed = (rows != out).any(axis=1)
    out[changed] = rows[changed]
