"""Hosts unlike the one that runs the tests."""

import importlib.metadata
import os
import re
import shlex
import subprocess
import sys
from math import inf
from types import SimpleNamespace

import numpy as np
import pytest

import compiler
import runtime
from compiler.cli import build_main
from compiler.package.stored_ir import load_ir
from compiler.pipeline import emit
from compiler.targets import resolve
from runtime.errors import UserError
from runtime.executors.cgroups import cpu_quota
from runtime.executors.host import usable_cores
from runtime.parallel import launched_ranks
from tests.backend.support import pipeline
from tests.parity.harness import built, spec

V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw"


def v1(group, quota):
    return {f"{group}/cpu.cfs_quota_us": quota, f"{group}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("kind", "membership", "root", "files", "cores"),
    [
        (V2, "0::/", "/", {"cpu.max": "150000 100000"}, 1.5),
        (V2, "0::/a/b", "/", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2),
        (V2, "0::/a/b", "/", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "50000 50000"}, 1),
        (V2, "0::/a", "/", {"b/cpu.max": "100000 100000"}, inf),
        (V1, "4:cpuset:/x\n3:cpu,cpuacct:/a/b\n0::/", "/", v1("a", 300000) | v1("a/b", -1), 3),
        (V1, "3:cpu,cpuacct:/docker/f00", "/docker/f00", v1(".", 200000), 2),
        (V1, "3:cpu,cpuacct:/docker/f00/a", "/docker/f00", v1(".", -1) | v1("a", 50000), 0.5),
    ],
)
def test_cpu_quotas(kind, membership, root, files, cores, tmp_path):
    mounted = tmp_path / "groups"
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    (tmp_path / "mountinfo").write_text(
        "21 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"37 21 0:33 {root} {mounted} rw,relatime shared:9 - {kind}\n"
    )
    for name, content in files.items():
        (mounted / name).parent.mkdir(parents=True, exist_ok=True)
        (mounted / name).write_text(f"{content}\n")
    assert cpu_quota(tmp_path) == cores


@pytest.mark.parametrize(("quota", "threads"), [(0.5, 1), (2.5, 3), (inf, 64)])
def test_threads_follow_the_quota(quota, threads, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr("runtime.executors.host.cpu_quota", lambda: quota)
    assert usable_cores() == threads


@pytest.mark.parametrize(
    ("triple", "cpu", "unlisted", "attribute"),
    [
        ("x86_64", "arrowlake", "avx_ifma", "-avxifma"),
        ("x86_64", "sierraforest", "avx_ifma", "-avxifma"),
        ("aarch64", "apple-m4", "sme", "-sme"),
    ],
)
def test_features_that_linux_may_not_list_are_not_used(triple, cpu, unlisted, attribute):
    target = resolve(f'{{"kind": "llvm", "mtriple": "{triple}-linux-gnu", "mcpu": "{cpu}"}}')
    assert unlisted not in target.features
    assert attribute in target.attributes


@pytest.fixture
def launch(monkeypatch):
    """Calls `launched_ranks` with some variables set, where MPI would join `joined` processes."""

    def ranks(joined, **variables):
        world = SimpleNamespace(rank=joined - 1, size=joined)
        with monkeypatch.context() as patch:
            library = SimpleNamespace(MPI=SimpleNamespace(COMM_WORLD=world))
            patch.setitem(sys.modules, "mpi4py", library)
            patch.setitem(sys.modules, "mpi4py.run", SimpleNamespace(set_abort_status=None))
            patch.delitem(sys.modules, "runtime.parallel.mpi", raising=False)
            patch.setattr(os, "environ", {name: str(it) for name, it in variables.items()})
            try:
                return launched_ranks.__wrapped__()
            finally:
                sys.modules.pop("runtime.parallel.mpi", None)

    return ranks


def test_ranks_launched_through_pmix_train_together(launch):
    assert launch(3, PMIX_RANK=2).size == 3
    assert launch(3, PMIX_RANK=2, SLURM_STEP_NUM_TASKS=3).size == 3
    assert launch(3, SLURM_STEP_NUM_TASKS=3).size == 1
    with pytest.raises(UserError, match="3 processes were launched, but MPI has joined 1"):
        launch(1, PMIX_RANK=0, SLURM_STEP_NUM_TASKS=3)
    with pytest.raises(UserError, match="2 or more processes were launched"):
        launch(1, PMIX_RANK=1)


@pytest.mark.parametrize("system", ["darwin", "win32"])
@pytest.mark.parametrize(
    "program",
    [
        "from compiler.cli import main; main(['check', 'model.tvmnet'])",
        "runpy.run_module('compiler', run_name='__main__')",
        "runpy.run_module('runtime', run_name='__main__')",
        "import compiler; compiler.build('model.tvmnet')",
        "import runtime; runtime.load('model')",
    ],
)
def test_other_systems_are_told_so(system, program):
    pretence = f"import runpy, sys; sys.platform = {system!r}; sys.modules['fcntl'] = None"
    command = [sys.executable, "-c", f"{pretence}; {program}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith(f"error: only Linux is supported, and this is {system}\nhelp: ")
    assert "Traceback" not in done.stderr


def test_another_tvm_is_refused_with_the_command_that_mends_it(tmp_path, monkeypatch):
    (tmp_path / "m.tvmnet").write_text(spec("x: f32[2]", "dense(1)"))
    with monkeypatch.context() as patch:
        older = {"apache-tvm": "0.1", "apache-tvm-ffi": "0.1", "tvmnet": runtime.__version__}
        patch.setattr("compiler.package.recipe._versions", lambda: older)
        artifact = compiler.build(tmp_path / "m.tvmnet", tmp_path / "m", executor="vm")
    installed = re.escape(importlib.metadata.version("apache-tvm"))
    for load in (load_ir, runtime.load):
        with pytest.raises(UserError, match=f"apache-tvm 0.1, but {installed} is") as refusal:
            load(artifact)
    assert build_main(shlex.split(str(refusal.value).partition("-m compiler")[2])) == 0
    assert runtime.load(artifact).predict(np.ones((1, 2))).shape == (1, 1)
    assert list(artifact.glob("vm-*.so"))
    assert "step" in [name.name_hint for name in load_ir(artifact, "training").functions]


def test_arm_code_flushes_denormals_and_restores_the_mode():
    compiled = pipeline("model m { input x: f32[4]; relu }", "aarch64")
    assembly = emit(compiled.network, compiled.target, "asm")
    assert re.search(r"(?s)mrs\s+x\d+, FPCR.*#0x1000000.*msr\s+FPCR.*msr\s+FPCR", assembly)


def test_denormals_are_flushed_only_during_a_call():
    tiny = np.float32([[1e-30]])
    with built("model m { input x: f32[1]; normalize(std=1e10) }") as artifact:
        assert runtime.load(artifact).predict(tiny) == 0
    assert tiny / np.float32(1e10) > 0
