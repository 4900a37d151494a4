"""Building for CUDA, which needs nvcc and no GPU."""

from pathlib import Path

import numpy as np
import pytest

import compiler
import runtime
from compiler.codegen.cuda.graph import Access, predecessors
from compiler.elaborate import read_network
from compiler.pipeline import emit
from compiler.targets import TARGETS
from runtime.artifact import read_meta
from runtime.errors import UserError
from tests.gpu.cases import QUICK, thorough
from tests.parity.harness import built, spec

SPECS = Path(__file__).parents[2] / "specs"
TINY = spec("x: f32[2]", "dense(1)")
ELF_MACHINE_CUDA = 190
OTHER_GPUS = {name for name in TARGETS if name.startswith("cuda")} - {"cuda-sm75"}


@pytest.mark.parametrize("target", ["cuda-sm90", *thorough(["cuda-sm80", "cuda-sm89"])])
@pytest.mark.parametrize(
    "name", ["digits", *thorough({path.stem for path in SPECS.glob("*.tvmnet")} - {"digits"})]
)
def test_a_spec_builds_to_cubins_that_hold_every_kernel(nvcc, name, target, tmp_path):
    artifact = compiler.build(SPECS / f"{name}.tvmnet", tmp_path / name, target=target)
    program = read_meta(artifact)["program"]
    launched = {node.get("kernel") for graph in program["graphs"].values() for node in graph}
    for module, kernels in program["modules"].items():
        cubin = (artifact / module).read_bytes()
        assert cubin.startswith(b"\x7fELF") and cubin[18] == ELF_MACHINE_CUDA
        assert all(f".text.{kernel}\0".encode() in cubin for kernel in kernels)
        launched -= set(kernels)
    assert launched == {None}  # the transfers


@pytest.mark.parametrize("target", ["cuda-sm75", *thorough(OTHER_GPUS)])
def test_each_target_builds(nvcc, target):
    with built(TINY, target=target) as artifact:
        assert read_meta(artifact)["target"]["cpu"] == target.replace("cuda-sm", "sm_")


def test_no_pointer_is_restricted_so_that_no_load_moves_across_a_barrier():
    source = emit(read_network(QUICK["sequences"]), TARGETS["cuda-sm90"], "llvm")
    signatures = [line for line in source.splitlines() if "__global__" in line]
    assert any("float* scores" in line for line in signatures)
    assert not any("__restrict__" in line for line in signatures)


def test_a_batch_norms_statistics_are_finished_by_the_launch_that_sums_them(on_pocl):
    text = spec("x: f32[1, 30, 30]", "conv2d(8, 3); batch_norm; relu; conv2d(2, 3)", batch=16)
    with built(text, target="cuda") as artifact:
        nodes = read_meta(artifact)["program"]["graphs"]["step"]
    names = [node["kernel"].rpartition("_")[0] for node in nodes if "kernel" in node]
    first = names.index("convolve_moments")
    assert names[first + 1] == "moments_moving_variance"
    assert names[first + 2].startswith("convolve")


def test_without_nvcc_the_build_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(UserError, match="needs nvcc"), built(TINY, target="cuda-sm80"):
        pass


def test_without_a_driver_loading_says_how_to_go_on(nvcc, monkeypatch):
    monkeypatch.setattr("runtime.executors.cuda_driver._LIBRARY", "libabsent.so")
    with (
        built(TINY, target="cuda-sm80") as artifact,
        pytest.raises(UserError, match=r"(?s)needs a GPU.*--target native"),
    ):
        runtime.load(artifact)


def test_a_graph_orders_exactly_the_launches_that_conflict():
    rng = np.random.default_rng(0)
    nodes = [
        [Access(start, start + rng.integers(1, 9), rng.random() < 0.4) for start in starts]
        for starts in rng.integers(200, size=(80, 3))
    ]

    def conflict(one, other):
        pairs = ((a, b) for a in one for b in other)
        return any(a.start < b.end and b.start < a.end and (a[2] or b[2]) for a, b in pairs)

    ancestors = []
    for number, after in enumerate(predecessors(nodes)):
        inherited = set().union(*(ancestors[earlier] for earlier in after))
        ancestors.append(inherited | set(after))
        rivals = {earlier for earlier in range(number) if conflict(nodes[earlier], nodes[number])}
        assert set(after) == rivals - inherited
