"""Each source printer takes the arithmetic that formulas are made of, and gives NumPy's results."""

import ctypes
import math
from itertools import product

import numpy as np
import pytest

from compiler.backends.cuda import Cuda
from compiler.codegen.c.printer import print_function
from compiler.codegen.c.rendering import render
from compiler.targets import TARGETS
from compiler.tir.builder import Function, loop
from compiler.tir.memory import Pointer
from compiler.tir.vector import Vec
from runtime.executors.cuda_driver import Launch
from tests.gpu.opencl import OpenClBackend, OpenClDevice
from tests.targets.c_program import STRICT, needs, run

NUMBERS = [-math.inf, -3, -2.5, -0.0, 0, 0.3, 1, 2, 7.5, math.inf, math.nan]
X, Y = np.float32(list(product(NUMBERS, NUMBERS))).T.copy()
GPU = TARGETS["cuda-sm90"]


def wide(x):
    return x.astype("float64")


def bits(x, dtype="int32"):
    return x.bits_as(dtype) if isinstance(x, Vec) else x.view(dtype)


# Each is a formula on TIR, and then on NumPy unless it reads the same.
CASES = {
    "pow": (lambda x, y: x.intrinsic("pow", y), np.power),
    "wide pow": (lambda x, y: wide(x).intrinsic("pow", wide(y)), np.power),
    "floor": (lambda x, y: x.intrinsic("floor"), lambda x, y: np.floor(x)),
    "wide floor": (lambda x, y: wide(x).intrinsic("floor"), lambda x, y: np.floor(x)),
    "wide sum": (lambda x, y: (wide(x) + (1e9 + 0.25)) - (wide(y) + 1e9),),
    "product plus": (lambda x, y: x * (y + 1) + y,),
    "plus product": (lambda x, y: (x + 1) + x * y,),
    "product minus": (lambda x, y: x * -3 - (y + 0.5),),
    "minus product": (lambda x, y: y * 8 - (x + y) * x,),
    "integer order": (lambda x, y: bits(x) < bits(y),),
    "equal integers": (lambda x, y: bits(x).equals(bits(y)), lambda x, y: bits(x) == bits(y)),
    "equal to itself": (lambda x, y: bits(x).equals(bits(x)), lambda x, y: bits(x) == bits(x)),
    "truth values": (lambda x, y: ((x < y) | (x > 2)) & (y <= 7.5),),
    "is NaN": (lambda x, y: x.is_nan(), lambda x, y: np.isnan(x)),
    "is not zero": (lambda x, y: x.astype("bool"),),
    "shifts": (lambda x, y: ((bits(x) ^ bits(y)) << 3) >> 20,),
    "unsigned": (lambda x, y: (bits(x, "uint32") * 0x9E3779B9) >> 9,),
    "sign bit": (lambda x, y: bits(bits(x) ^ -(2**31), "float32"),),
    "infinities": (
        lambda x, y: (x < y).select(math.inf, -math.inf),
        lambda x, y: np.where(x < y, np.inf, -np.inf),
    ),
    "NaN": (lambda x, y: (x < y).select(math.nan, x), lambda x, y: np.where(x < y, np.nan, x)),
    "wide infinity": (lambda x, y: wide(x) - -math.inf,),
    "log": (lambda x, y: x.log(), lambda x, y: np.log(x)),
}


def kernel():
    with Function() as function:
        x, y, results = (Pointer.to(function.address(name, "float32"), "float32") for name in "xyz")
        for index in loop(len(X)):
            for number, (formula, *_) in enumerate(CASES.values()):
                value = formula((x + index).load(), (y + index).load())
                (results + (number * len(X) + index)).store(value)
    return function.finish()


def assert_numpys(results):
    for (name, formulas), actual in zip(CASES.items(), results, strict=True):
        with np.errstate(all="ignore"):
            expected = np.float32(formulas[-1](X, Y))
        np.testing.assert_allclose(actual, expected, rtol=1e-6, err_msg=name)


@needs("gcc")
@pytest.mark.parametrize("is_fused", [0, 1])
def test_c(is_fused, tmp_path):
    (header,) = render("kernels.h", "m", entries=[]).values()
    main = f"""
        #include <stdio.h>
        static word x[{len(X)}], y[{len(X)}], z[{len(CASES) * len(X)}];
        int main(void) {{
            if (!fread(x, sizeof x, 1, stdin) || !fread(y, sizeof y, 1, stdin)) return 1;
            formulas(x, y, z);
            for (size_t i = 0; i < sizeof z / sizeof *z; i++) printf("%.9g ", (double)z[i].f32);
            return 0;
        }}\n"""
    source = header.decode() + print_function("formulas", kernel()) + main
    checked = ["-fsanitize=undefined", "-fno-sanitize-recover=all", f"-DTVMNET_FUSED={is_fused}"]
    run("gcc", *STRICT, *checked, "-xc", "-", "-lm", "-o", tmp_path / "program", input=source)
    np.stack([X, Y]).tofile(tmp_path / "data")
    with (tmp_path / "data").open("rb") as data:
        printed = run(tmp_path / "program", stdin=data)
    assert_numpys(np.float32(printed.split()).reshape(len(CASES), -1))


def test_opencl():
    backend, device = OpenClBackend(GPU), OpenClDevice()
    device.load(backend.compile(backend.source({"formulas": kernel()})), ["formulas"])
    results = np.zeros((len(CASES), len(X)), np.float32)
    addresses = [ctypes.c_uint64(array.ctypes.data) for array in (X, Y, results)]
    device.run([Launch("formulas", 1, 1, addresses, [])])
    assert_numpys(results)


@needs("nvcc")
def test_cuda_compiles_with_no_approximate_power():
    source = Cuda(GPU).source({"formulas": kernel()})
    assert "__powf" not in source
    assert Cuda(GPU).compile(source)
