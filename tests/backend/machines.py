"""Checks one spec on each kind of machine that kernels are generated for."""

import shutil
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

import compiler
import runtime
from benchmarks.workload import draw_batch
from compiler import targets
from compiler.elaborate import read_network
from tests.backend import bfloat16
from tests.gpu.cases import thorough
from tests.gpu.opencl import OpenClDevice, emulated_gpu
from tests.parity.harness import assert_model_matches, built, loaded
from tests.targets.c_program import Library, build_library

# Their tiles and blocks, in this machine's instructions and with guard zones.
_CPUS = {
    "native": {},
    "avx512": {"lanes": 16, "registers": 32},
    "avx2": {"lanes": 8, "registers": 16, "l1": 2048, "l2": 8192},
    "neon": {"lanes": 4, "registers": 32},
    "scalar": {"lanes": 1, "registers": 32, "l1": 4096, "l2": 16384},
}
# With few registers, since the emulated instructions take long to compile.
_BFLOAT16 = {"lanes": 16, "registers": 8, "l1": 4096, "l2": 32768}
_GPUS = {"tensor_cores": 90, "ordinary_cores": 89}


def pairings(cases, quick, *more_machines):
    """Every case on every machine. Those not listed as `quick` are for thorough runs."""
    every = {
        f"{case} on {machine}" for case in cases for machine in (*_CPUS, *_GPUS, *more_machines)
    }
    assert every.issuperset(quick)
    return [*quick, *thorough(every - set(quick))]


@contextmanager
def running_on(machine, text):
    with pytest.MonkeyPatch.context() as patch:
        if machine in _GPUS:
            patch.setattr(OpenClDevice, "capability", _GPUS[machine])
            with emulated_gpu(), built(text, target="cuda") as artifact, loaded(artifact) as model:
                yield model
            return
        if machine == "unchanged":  # only `native` itself may have this CPU's bfloat16
            with built(text, executor="debug") as artifact, loaded(artifact) as model:
                yield model
            return
        if machine == "bfloat16":
            bfloat16.emulate(patch)
        shape = _BFLOAT16 if machine == "bfloat16" else _CPUS[machine]
        target = replace(targets.resolve("native"), name="shaped", **shape)
        patch.setitem(targets.TARGETS, "shaped", target)
        threads = 3 if machine in ("avx2", "neon", "bfloat16") else 1
        with (
            built(text, target="shaped", executor="debug") as artifact,
            loaded(artifact, threads) as model,
        ):
            yield model


def assert_pairing_matches_pytorch(cases, pairing):
    case, machine = pairing.split(" on ")
    text = cases[case]
    if machine == "bfloat16":
        text = text.replace("train {", "train { precision = bf16;")
    with running_on(machine, text) as model:
        assert_model_matches(model, read_network(text))


def assert_c_steps_as_native_does(text, folder):
    """On two samples, for a spec whose lengths are fixed."""
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    batch = draw_batch(read_network(text), np.random.default_rng(0), 2, {})
    with built(text) as native, runtime.load(native) as model:
        source = compiler.build(native, folder / "c", target="c")
        library = Library(source, build_library(source, folder / "model.so"))
        library["init"]()
        assert library.loss("step", batch) == pytest.approx(model.step(*batch), rel=1e-5)
        state = library.state()
        for name, expected in model.get_params().items():
            np.testing.assert_allclose(state[name], expected.ravel(), 1e-5, 1e-7, err_msg=name)
