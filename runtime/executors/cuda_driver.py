"""The little of NVIDIA's driver API that running a graph takes."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

from numpy.typing import NDArray

from runtime.errors import UserError

_LIBRARY = "libcuda.so.1"
_ATTRIBUTES = 75, 76, 16  # the major and minor compute capability, and the multiprocessors
_NON_BLOCKING_STREAM = 1
_DEVICE_MAPPED = 2

Argument = c_uint64 | c_int  # an address, or a number


class Launch(NamedTuple):
    kernel: str
    blocks: int
    threads: int
    arguments: Sequence[Argument]
    after: Sequence[int]  # earlier launches of its graph


class _KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("dynamic_shared_bytes", c_uint),
        ("arguments", POINTER(c_void_p)),
        ("extra", c_void_p),
    )


class Device:
    """The first visible GPU, and all that one model holds on it."""

    def __init__(self) -> None:
        try:
            self._driver = ctypes.CDLL(_LIBRARY)
        except OSError as error:
            raise UserError(f"NVIDIA's driver is not installed ({error})") from None
        self._process = os.getpid()
        self._releases: list[tuple[str, Any]] = []
        self._functions: dict[str, c_void_p] = {}
        self._call("cuInit", 0)
        self._device = self._new("cuDeviceGet", 0, kind=c_int)
        major, minor, self.processors = (
            self._new("cuDeviceGetAttribute", attribute, self._device, kind=c_int).value
            for attribute in _ATTRIBUTES
        )
        self.capability: int = 10 * major + minor
        self._context = self._new("cuDevicePrimaryCtxRetain", self._device)
        self._releases.append(("cuDevicePrimaryCtxRelease_v2", self._device))
        self._enter()
        self._stream = self._new("cuStreamCreate", _NON_BLOCKING_STREAM)
        self._releases.append(("cuStreamDestroy_v2", self._stream))

    def load(self, image: bytes, kernels: Sequence[str]) -> None:
        module = self._new("cuModuleLoadData", image)
        self._releases.append(("cuModuleUnload", module))
        for name in kernels:
            self._functions[name] = self._new("cuModuleGetFunction", module, name.encode())

    def allocate(self, size: int) -> int:
        """The address of zeroed device memory."""
        address = self._new("cuMemAlloc_v2", c_size_t(size), kind=c_uint64)
        self._releases.append(("cuMemFree_v2", address))
        self._finish("cuMemsetD8Async", address, 0, c_size_t(size))
        return int(address.value)

    def share(self, memory: NDArray[Any]) -> int:
        """Pin whole pages of host memory, and give their address for kernels."""
        start = c_void_p(memory.ctypes.data)
        self._call("cuMemHostRegister_v2", start, c_size_t(memory.nbytes), _DEVICE_MAPPED)
        self._releases.append(("cuMemHostUnregister", start))
        return int(self._new("cuMemHostGetDevicePointer_v2", start, 0, kind=c_uint64).value)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        data, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
        self._finish("cuMemcpyHtoDAsync_v2", c_uint64(address), data, size)

    def download(self, address: int, array: NDArray[Any]) -> None:
        data, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
        self._finish("cuMemcpyDtoHAsync_v2", data, c_uint64(address), size)

    def instantiate(self, launches: Sequence[Launch]) -> Any:
        self._enter()
        graph = self._new("cuGraphCreate", 0)
        try:
            nodes: list[c_void_p] = []
            for kernel, blocks, threads, arguments, after in launches:
                addresses = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
                node = _KernelNode(
                    self._functions[kernel], (blocks, 1, 1), (threads, 1, 1), 0, addresses
                )
                earlier = (c_void_p * len(after))(*(nodes[number] for number in after))
                nodes.append(
                    self._new(
                        "cuGraphAddKernelNode", graph, earlier, c_size_t(len(after)), byref(node)
                    )
                )
            return self._new("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        finally:
            self._driver.cuGraphDestroy(graph)

    def run(self, graph: Any) -> None:
        self._finish("cuGraphLaunch", graph)

    def discard(self, graph: Any) -> None:
        if self._process == os.getpid():
            self._driver.cuGraphExecDestroy(graph)

    def close(self) -> None:
        """Errors are ignored: after a fault, or as the process ends, every call gives one."""
        if self._process == os.getpid() and self._releases:
            self._driver.cuCtxSetCurrent(self._context)
            while self._releases:
                release, handle = self._releases.pop()
                getattr(self._driver, release)(handle)

    def _enter(self) -> None:
        """Any thread may be the caller."""
        if self._process != os.getpid():
            raise UserError("CUDA does not survive a fork: start this process with 'spawn' instead")
        self._call("cuCtxSetCurrent", self._context)

    def _finish(self, name: str, *arguments: object) -> None:
        """Put work on the stream, and wait for it."""
        self._enter()
        self._call(name, *arguments, self._stream)
        self._call("cuStreamSynchronize", self._stream)

    def _new(self, name: str, *arguments: object, kind: Any = c_void_p) -> Any:
        result = kind()
        self._call(name, byref(result), *arguments)
        return result

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            text = c_char_p()
            self._driver.cuGetErrorString(status, byref(text))
            raise UserError(f"CUDA: {(text.value or b'unknown error').decode()} ({name}: {status})")
