"""Which target a GPU gets, and what it is told when an artifact is for another."""

import pytest

import runtime
from compiler.targets import TARGETS, resolve
from runtime.errors import UserError
from runtime.executors.cuda_architectures import can_run
from tests.gpu.opencl import OpenClDevice
from tests.parity.harness import built, spec

FITTING = {75: 75, 80: 80, 86: 86, 87: 87, 89: 89, 100: 100, 120: 120, 121: 121, 107: 103}


@pytest.mark.parametrize(
    ("capability", "architecture", "runs"),
    [
        (86, 80, True),
        (89, 86, True),
        (121, 120, True),
        (87, 87, True),
        (80, 86, False),
        (90, 80, False),
        (87, 80, False),
        (89, 87, False),
    ],
)
def test_a_cubin_runs_on_later_gpus_of_its_generation_except_tegra(capability, architecture, runs):
    assert can_run(capability, architecture) == runs


def test_a_gpu_that_cannot_run_an_artifact_is_told_the_target_that_fits(on_pocl, monkeypatch):
    with built(spec("x: f32[2]", "dense(1)"), target="cuda-sm90") as artifact:
        remedies = {own: f"cuda-sm{fitting}" for own, fitting in FITTING.items()}
        assert TARGETS.keys() >= set(remedies.values())
        for capability, remedy in (remedies | {61: "native"}).items():
            monkeypatch.setattr(OpenClDevice, "capability", capability)
            advice = rf"(?s)for sm_90, but this GPU is sm_{capability}.*--target {remedy} "
            with pytest.raises(UserError, match=advice):
                runtime.load(artifact)


@pytest.mark.parametrize(("capability", "fitting"), FITTING.items())
def test_the_target_cuda_is_this_machines_gpu(on_pocl, monkeypatch, capability, fitting):
    monkeypatch.setattr(OpenClDevice, "capability", capability)
    monkeypatch.setattr(OpenClDevice, "processors", 46)
    target = resolve("cuda")
    assert (target.name, target.cpu, target.processors) == ("cuda", f"sm_{fitting}", 46)


def test_the_target_cuda_refuses_a_gpu_that_is_too_old(on_pocl, monkeypatch):
    monkeypatch.setattr(OpenClDevice, "capability", 61)
    with pytest.raises(UserError, match="no target suits this sm_61 GPU"):
        resolve("cuda")


def test_the_target_cuda_without_a_driver_says_how_to_name_a_gpu(monkeypatch):
    monkeypatch.setattr("runtime.executors.cuda_driver._LIBRARY", "libabsent.so")
    with pytest.raises(UserError, match=r"(?s)driver is not installed.*--target cuda-sm90"):
        resolve("cuda")
