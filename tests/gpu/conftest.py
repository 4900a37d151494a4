import pytest

from compiler.codegen.cuda.nvcc import find_nvcc
from runtime.errors import UserError
from runtime.executors.cuda_driver import Device
from tests.gpu.opencl import emulated_gpu


@pytest.fixture
def nvcc():
    try:
        find_nvcc()
    except UserError:
        pytest.skip("needs nvcc, from the CUDA toolkit")


@pytest.fixture
def on_device(nvcc):
    try:
        Device().close()
    except UserError as error:
        pytest.skip(f"needs a GPU: {error}")


@pytest.fixture
def on_pocl():
    with emulated_gpu():
        yield


@pytest.fixture(params=["on_pocl", "on_device"])
def on_either(request):
    """The target `cuda` is an emulated GPU, and then the real one."""
    request.getfixturevalue(request.param)
