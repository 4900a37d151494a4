"""Runs on a GPU. All state stays there, and each call is one launch of a CUDA graph."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Mapping
from ctypes import c_int, c_uint64
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.errors import UserError
from runtime.executors.base import OUTPUT, Entry, input_name, lengths_name, output_name
from runtime.executors.cuda_architectures import can_run, fitting_target
from runtime.executors.cuda_driver import Argument, Device, Launch
from runtime.executors.format_1 import described_program
from runtime.executors.host import rebuilding_help
from runtime.executors.layout import gradient_span, pack, unpack
from runtime.executors.planned import PlannedExecutor

CONTROLS = "<controls>"  # the header, as a graph's uploads name it

_COUNTS = "<counts>"
_WORD_BYTES = 4
_MOST_GRAPHS = 256  # there is one for each entry and each number of samples


class CudaExecutor(PlannedExecutor):
    def __init__(self, directory: Path, meta: Mapping[str, Any], threads: int | None) -> None:
        program = described_program(meta)
        tensors = program["tensors"]
        # Feeds and results pass through pinned pages, which the graph's kernels read and write.
        offsets, end = {CONTROLS: 0}, mmap.PAGESIZE
        passed = [
            name
            for entry in program["entries"].values()
            for name in (*map(input_name, entry["feeds"]), *entry["results"])
        ]
        passed += [name for name in map(lengths_name, program["lengths"]) if name in tensors]
        for name in dict.fromkeys(passed):
            offsets[name] = end
            end += _whole_pages(prod(tensors[name]["shape"]))
        # Last come the numbers of words to move, for the tensors whose lengths vary.
        self._count_numbers = {name: number for number, name in enumerate(offsets)}
        offsets[_COUNTS] = end
        end += _whole_pages(len(offsets))
        super().__init__(meta, program, np.frombuffer(mmap.mmap(-1, end), np.uint8), offsets)
        self._counts = self._memory[offsets[_COUNTS] :].view(np.int32)
        self._counted = {
            name: [_moved(node) for node in nodes if "counted" in node]
            for name, nodes in program["graphs"].items()
        }
        self._graphs: dict[tuple[Entry, tuple[int, ...]], Any] = {}
        self._downloads = {
            name: frozenset(node["download"] for node in nodes if "download" in node)
            for name, nodes in program["graphs"].items()
        }
        self._fetched: frozenset[str] = frozenset()  # the last run's results that the host has
        self._device = _open_device(directory, meta["target"])
        try:
            for module, kernels in program["modules"].items():
                self._device.load((directory / module).read_bytes(), kernels)
            self._base = self._device.allocate(program["bytes"])
            self._pinned = self._device.share(self._memory)
            for name, tensor in tensors.items():
                if "values" in tensor:
                    self.write(name, np.array(tensor["values"]))
        except BaseException:
            self.close()
            raise

    def _execute(self, entry: Entry, lengths: list[int]) -> None:
        key = entry, tuple(lengths[: len(self.program["graph_sizes"])])
        if key not in self._graphs:
            if len(self._graphs) == _MOST_GRAPHS:
                self._device.discard(self._graphs.pop(next(iter(self._graphs))))
            nodes = self.program["graphs"][entry]
            self._graphs[key] = self._device.instantiate([self._launch(n, lengths) for n in nodes])
        for name in self._counted[entry]:
            self._counts[self._count_numbers[name]] = prod(self._shape(name, lengths))
        self._fetched = self._downloads[entry]
        self._device.run(self._graphs[key])

    def _launch(self, node: Mapping[str, Any], lengths: list[int]) -> Launch:
        if "kernel" not in node:
            return self._transfer(node, lengths)
        sizes = dict(zip(self._lengths, lengths, strict=True))
        arguments = [
            c_int(sizes[argument]) if isinstance(argument, str) else c_uint64(self._base + argument)
            for argument in node["arguments"]
        ]
        return Launch(node["kernel"], node["blocks"], node["threads"], arguments, node["after"])

    def _transfer(self, node: Mapping[str, Any], lengths: list[int]) -> Launch:
        name, copy = _moved(node), self.program["copy"]
        if name == CONTROLS:
            address, words = self._base, self._header.size // _WORD_BYTES
        else:
            address, words = self._address(name), prod(self._shape(name, lengths))
        ends = c_uint64(address), c_uint64(self._pinned + self._offsets[name])
        count: Argument = c_int(words)
        if "counted" in node:
            copy = copy | self.program["counted_copy"]
            words = prod(self.program["tensors"][name]["shape"])
            place = self._offsets[_COUNTS] + self._count_numbers[name] * _WORD_BYTES
            count = c_uint64(self._pinned + place)
        blocks = min(-(-words // copy["threads"]), copy.get("blocks", words))
        arguments = (*(ends if "upload" in node else ends[::-1]), count)
        return Launch(copy["kernel"], blocks, copy["threads"], arguments, node["after"])

    def output(self, name: str = OUTPUT) -> NDArray[Any]:
        output, tensor = super().output(name), output_name(name)
        if tensor not in self._fetched:
            self._device.download(self._address(tensor), output)
            self._fetched |= {tensor}
        return output

    def read(self, name: str) -> NDArray[Any]:
        tensor = self.program["tensors"][name]
        stored = np.empty(tensor["shape"], tensor["dtype"])
        self._device.download(self._address(name), stored)
        return unpack(stored, tensor, self._shapes[name])

    def write(self, name: str, array: NDArray[Any]) -> None:
        tensor = self.program["tensors"][name]
        stored = np.zeros(tensor["shape"], tensor["dtype"])
        pack(array, tensor, stored)
        self._device.upload(self._address(name), stored)

    def combine_gradients(self, combine: Callable[[NDArray[Any]], object]) -> None:
        span = gradient_span(self.program)
        gradients = np.empty((span.stop - span.start) // _WORD_BYTES, np.float32)
        self._device.download(self._base + span.start, gradients)
        combine(gradients)
        self._device.upload(self._base + span.start, gradients)

    def close(self) -> None:
        while self._graphs:
            self._device.discard(self._graphs.popitem()[1])
        self._device.close()

    def _address(self, name: str) -> int:
        return int(self._base + self.program["tensors"][name]["offset"])


def _whole_pages(words: int) -> int:
    """In bytes."""
    return -(-words * _WORD_BYTES // mmap.PAGESIZE) * mmap.PAGESIZE


def _moved(transfer: Mapping[str, Any]) -> str:
    return str(transfer.get("upload") or transfer["download"])


def _open_device(directory: Path, target: Mapping[str, Any]) -> Device:
    try:
        device = Device()
    except UserError as error:
        problem, remedy = f"needs a GPU, but {error}", "native"
    else:
        if can_run(device.capability, int(target["cpu"].removeprefix("sm_"))):
            return device
        device.close()
        problem = f"was built for {target['cpu']}, but this GPU is sm_{device.capability}"
        remedy = fitting_target(device.capability) or "native"
    raise UserError(f"{directory} {problem}\n{rebuilding_help(directory, remedy)}")
