"""Runs the GPU kernels without a GPU: the same TIR as OpenCL, under the real executor."""

import ctypes
import os
import re
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import tirx

from compiler import backends
from compiler.backends.cuda import Cuda
from compiler.tir.builder import call

# What the PTX manual says that each does. Every thread of a block reaches a warp's instructions.
INTRINSICS = """
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define __fmul_rn(a, b) ((a) * (b))
#define __shfl_xor_sync(mask, value, bit) shuffle_xor(lanes, value, bit)
#define mma(...) warp_product(lanes, __VA_ARGS__)
// A GPU faults on a misaligned vector. Here it gets the wrong elements, which spoils the results.
#define ALIGNED(n, p) ((p) - (size_t)(p) / sizeof(float) % n)
#define LOAD(n, i, p) vload##n(i, ALIGNED(n, p))
#define STORE(n, value, i, p) vstore##n(value, i, ALIGNED(n, p))

double shuffle_xor(__local float* lanes, double value, int bit) {
  int thread = get_local_id(0);
  barrier(CLK_LOCAL_MEM_FENCE);
  vstore2(as_float2(value), thread, lanes);
  barrier(CLK_LOCAL_MEM_FENCE);
  return as_double(vload2(thread ^ bit, lanes));
}

void warp_product(__local float* lanes, float* c0, float* c1, float* c2, float* c3,
                  float a0, float a1, float a2, float a3, float b0, float b1) {
  int thread = get_local_id(0), quad = thread & ~3, columns = (thread & ~31) + (thread & 3) * 8;
  float own[6] = {a0, a1, a2, a3, b0, b1};
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int i = 0; i < 6; i++) lanes[thread * 6 + i] = as_float(as_uint(own[i]) & 0xffffe000);
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int term = 0; term < 8; term++) {
    __local float* a = lanes + (quad + term % 4) * 6 + term / 4 * 2;
    __local float* b = lanes + (columns + term % 4) * 6 + 4 + term / 4;
    *c0 += a[0] * b[0], *c1 += a[0] * b[24], *c2 += a[1] * b[0], *c3 += a[1] * b[24];
  }
}
"""


@cache
def command_queue():
    # Kernels run a few times each, so compiling them is most of the time.
    os.environ.setdefault("POCL_WORK_GROUP_METHOD", "loops")
    cl = pytest.importorskip("pyopencl")
    try:
        platforms = [one for one in cl.get_platforms() if "Portable" in one.name]
    except cl.LogicError:
        platforms = []
    if not platforms:
        pytest.skip("needs PoCL (apt install pocl-opencl-icd)")
    return cl, cl.CommandQueue(cl.Context(platforms[0].get_devices()[:1]))


def with_exact_floats(function):
    """TVM prints OpenCL's constants to 7 digits, which is too few for a float."""

    def as_bits(constant):
        dtype = constant.ty.dtype
        # As an int32, the bits of -0.0 would be printed as a literal of type long.
        whole = {"float32": "uint32", "float64": "int64"}[dtype]
        bits = int(np.array(constant.value, dtype).view(whole))
        cast = {"float32": "as_float", "float64": "as_double"}[dtype]
        return tirx.call_pure_extern(dtype, cast, tirx.IntImm(whole, bits))

    body = tvm_ffi.structural_map(function.body, (tirx.FloatImm, as_bits))
    return function.with_body(body)


def emulated_mma(sums, left, right):
    call("mma", *(one.address() for one in sums), *(one.expr for one in (*left, *right)))


class OpenClBackend(Cuda):
    @property
    def device(self):
        return tvm.target.Target({"kind": "opencl", "max_num_threads": 1024})

    def source(self, functions):
        return super().source({name: with_exact_floats(one) for name, one in functions.items()})

    def compile(self, source):
        # CUDA's barrier orders a block's accesses to device memory too.
        fences = "CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE"
        source = source.replace("CLK_LOCAL_MEM_FENCE", fences)
        # TVM makes OpenCL's vectors in CUDA's way.
        source = re.sub(r"\b(float[24])\(", r"(\1)(", source)
        source = re.sub(r"\bv(load|store)([24])\(", lambda m: f"{m[1].upper()}({m[2]}, ", source)
        # Local memory can be declared only in a kernel.
        source = re.sub(r"(__kernel [^;{]*\{)", r"\1 __local float lanes[6 * 512];", source)
        return (INTRINSICS + source).encode()


class OpenClDevice:
    """Has the methods of the CUDA driver's Device. PoCL's device memory is the host's."""

    capability = 90
    processors = 132

    def __init__(self):
        self.cl, self.queue = command_queue()
        self.kernels = {}
        self.rng = np.random.default_rng(0)

    def load(self, image, kernels):
        program = self.cl.Program(self.queue.context, image.decode())
        built = program.build(["-w", "-cl-opt-disable"])
        self.kernels |= {name: self.cl.Kernel(built, name) for name in kernels}

    def allocate(self, size):
        self.memory = np.zeros(size, np.uint8)
        return self.memory.ctypes.data

    def share(self, memory):
        return memory.ctypes.data

    def upload(self, address, array):
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, address, array):
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def instantiate(self, launches):
        return launches

    def run(self, launches):
        """In any order that the graph allows, so that a missing edge spoils the results."""
        done = set()
        while len(done) < len(launches):
            waiting = (number for number in range(len(launches)) if number not in done)
            number = self.rng.choice([n for n in waiting if done.issuperset(launches[n].after)])
            name, blocks, threads, arguments, _ = launches[number]
            self.kernels[name].set_args(*map(self._argument, arguments))
            self.cl.enqueue_nd_range_kernel(
                self.queue, self.kernels[name], [blocks * threads], [threads]
            )
            done.add(number)
        self.queue.finish()

    def _argument(self, argument):
        if isinstance(argument, ctypes.c_int):
            return np.int32(argument.value)
        return self.cl.SVM(np.ctypeslib.as_array((ctypes.c_uint8 * 1).from_address(argument.value)))

    def discard(self, graph):
        pass

    def close(self):
        pass


@contextmanager
def emulated_gpu():
    """Within this, the CUDA targets build and run on PoCL."""
    command_queue()
    with (
        patch.dict(backends._BACKENDS, {("cuda", "static"): OpenClBackend}),
        patch("runtime.executors.cuda.Device", OpenClDevice),
        patch("compiler.targets.Device", OpenClDevice),
        patch("compiler.kernels.gpu.tensor_cores.mma", emulated_mma),
    ):
        yield
