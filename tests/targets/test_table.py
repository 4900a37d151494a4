"""Choosing a target, and moving a run from one to another."""

import json
import platform
import re
import shlex
import signal

import pytest
import tvm

import compiler
import runtime
from compiler.cli import build_main
from compiler.cli import main as tvmnet_main
from compiler.targets import TARGETS, resolve
from compiler.targets.llvm import llvm_target
from runtime.artifact import read_learned, read_meta
from runtime.cli import main
from runtime.errors import UserError
from runtime.executors.host import cpu_features
from runtime.training import Progress
from tests.runtime.support import SPECS, clusters, saved_state, write_npz

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86-64 code")
X86, ARM = "x86_64-linux-gnu", "aarch64-linux-gnu"


def llvm(mcpu, mtriple=X86, **options):
    return json.dumps({"kind": "llvm", "mtriple": mtriple, "mcpu": mcpu, **options})


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "spec.tvmnet").write_text(SPECS["classifier"])
    return tmp_path / "spec.tvmnet"


@pytest.mark.parametrize("name", ["x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64"])
def test_each_row_lists_the_features_that_llvm_gives_its_cpu(name):
    row = TARGETS[name]
    derived = resolve(llvm(row.cpu, row.triple))
    assert (set(derived.features), derived.lanes) == (set(row.features), row.lanes)


@pytest.mark.parametrize(
    ("text", "lanes", "needed", "unneeded"),
    [
        (llvm("znver4"), 16, {"avx512f", "avx512_vbmi2", "sse4a"}, {"aes", "avx512_bf16"}),
        (llvm("haswell"), 8, {"avx2", "fma", "bmi1", "abm"}, {"avx512f"}),
        (llvm("skylake-avx512", mattr=["-avx512f"]), 8, {"avx2"}, {"avx512f", "avx512vl"}),
        (llvm("nehalem", mattr=["+avx2"]), 4, {"avx", "avx2"}, {"fma"}),
        (llvm("cortex-a76", ARM), 4, {"asimddp", "atomics"}, {"aes", "sve"}),
        (llvm("neoverse-v2", "aarch64-unknown-linux-gnu"), 4, {"sve", "sve2"}, {"sme"}),
    ],
)
def test_features_and_vector_width_follow_from_the_cpu(text, lanes, needed, unneeded):
    target = resolve(text)
    assert (target.lanes, set(target.features) & (needed | unneeded)) == (lanes, needed)


def test_only_a_spec_that_asks_for_bfloat16_gets_it():
    assert not resolve(llvm("znver4")).bfloat16
    assert resolve(llvm("znver4")).with_bfloat16().bfloat16
    assert resolve(llvm("skylake-avx512")).with_bfloat16() is None


def test_extensions_that_the_runtime_cannot_check_are_switched_off():
    enabled = tvm.target.codegen.llvm_get_cpu_features(llvm_target(resolve(llvm("diamondrapids"))))
    assert "avx512f" in enabled
    assert not {"egpr", "ndd", "avx10.2"} & set(enabled)


def test_a_target_that_tvm_printed_is_read():
    board = resolve(str(tvm.target.Target("raspberry-pi/4b-aarch64")))
    assert (board.architecture, board.cpu, board.threads) == ("aarch64", "cortex-a72", 4)
    gpu = tvm.target.Target({"kind": "cuda", "arch": "sm_90"}, host={"kind": "llvm"})
    assert resolve(str(gpu)) == TARGETS["cuda-sm90"]
    assert resolve('{"kind": "c"}') == TARGETS["c"]


def test_a_gpu_outside_the_table_can_be_named():
    host = json.loads(llvm("cortex-a78ae", ARM))
    target = resolve(json.dumps({"kind": "cuda", "arch": "sm_87", "host": host}))
    assert (target.name, target.cpu, target.backend) == ("cuda-sm87", "sm_87", "cuda")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("avx2", "unknown target 'avx2'; the choices are native, x86-64-v4, .*aarch64, c, cuda"),
        ("cortex-m4", "for a microcontroller, use --target c"),
        ("llvm -mcpu=skylake", "or a TVM target as JSON"),
        ("{kind: llvm}", "not valid JSON"),
        ("{}", "no target kind is given; the choices are llvm, cuda, c"),
        ('{"kind": "metal"}', "unknown target kind 'metal'"),
        ('{"kind": "llvm"}', "mcpu is given; the choices are"),
        (llvm("skylak"), r"'skylak' \(did you mean skylake\?\); the choices are .*znver4"),
        (llvm("native"), "unknown x86_64 mcpu 'native'"),
        (llvm("cortex-a72"), "unknown x86_64 mcpu 'cortex-a72'"),
        (llvm(["haswell"]), "unknown x86_64 mcpu"),
        (llvm("x86-64"), "the kernels need popcnt, sse4.2, ssse3"),
        (llvm("generic", ARM, mattr=["-neon"]), "the kernels need neon"),
        (llvm("haswell", mattr=["+avx521f"]), r"feature 'avx521f' \(did you mean avx512f\?\)"),
        (llvm("haswell", mattr="+avx2"), "mattr must be a list"),
        (llvm("haswell", **{"fast-math": True}), "unknown llvm option 'fast-math'"),
        (llvm("haswell", **{"num-cores": 0}), "num-cores must be a whole number"),
        (llvm("generic", "arm64-apple-darwin"), "unknown mtriple .* x86_64-linux-gnu, aarch64"),
        ('{"kind": "cuda"}', "no arch is given; the choices are sm_75"),
        ('{"kind": "cuda", "arch": "sm_80", "host": "cuda"}', "a host must be a CPU"),
        (f'{{"kind": "cuda", "arch": "sm_80", "host": {llvm("skylak")}}}', "mcpu 'skylak'"),
    ],
)
def test_nothing_unknown_becomes_a_generic_build(text, message):
    with pytest.raises(UserError, match=message):
        resolve(text)


@on_x86
def test_an_unfinished_run_goes_on_on_another_target(spec, tmp_path, monkeypatch, capsys):
    options = ["--data", write_npz(tmp_path / "data.npz", clusters(60)), "--epochs", "4"]
    begun, moved = compiler.build(spec, tmp_path / "begun"), tmp_path / "moved"
    with monkeypatch.context() as patch:
        patch.setattr(Progress, "epoch_ended", lambda *_: signal.raise_signal(signal.SIGINT))
        assert main(["train", str(begun), *options]) == 130
    assert build_main([str(begun), "--target", llvm("nehalem"), "-o", str(moved)]) == 0
    assert read_meta(moved)["target"]["lanes"] == 4
    assert saved_state(moved) == saved_state(begun)

    for directory in (begun, moved):
        assert main(["train", str(directory), *options]) == 0
        # The clock decides how many batches the interrupted call had.
        assert 8 < int(re.search(r"resuming at batch (\d+) of 32", capsys.readouterr().err)[1]) < 32
    curves = [[epoch["loss"] for epoch in read_learned(one).history] for one in (begun, moved)]
    assert curves[1] == pytest.approx(curves[0], rel=1e-4)


@on_x86
def test_a_cpu_that_lacks_features_is_told_a_command_that_works(spec, tmp_path):
    # No CPU has both of these.
    target = llvm("x86-64-v3", mattr=["+xop", "+gfni"])
    directory = compiler.build(spec, tmp_path / "my model", target=target)
    lacking = ", ".join(sorted({"fma4", "gfni", "sse4a", "xop"} - cpu_features()))
    with pytest.raises(UserError, match=f"features that this machine lacks: {lacking}\n") as error:
        runtime.load(directory)
    assert build_main(shlex.split(str(error.value).partition("python -m compiler")[2])) == 0
    assert runtime.load(directory).predict(clusters(2)[0]).shape == (2, 3)


@pytest.mark.parametrize(
    ("target", "precision", "instruction"),
    [(llvm("znver4"), "bf16", "vdpbf16ps"), ("aarch64", "f32", "fmla")],
    ids=["bfloat16", "aarch64"],
)
def test_ragged_kernels_compile_for_other_cpus(target, precision, instruction, spec, capsys):
    layers = "conv1d(16, 3, bias=false); conv1d(16, 2, stride=2, bias=false)"
    settings = f"batch = 5; loss = mse; optimizer = sgd; precision = {precision}"
    spec.write_text(f"model m {{ input x: f32[16, ..9]; {layers} }}\ntrain {{ {settings} }}")
    assert build_main([str(spec), "--target", target, "--emit", "asm"]) == 0
    assert instruction in capsys.readouterr().out


@pytest.mark.parametrize(
    ("cpu", "precision", "said"),
    [("znver4", "bf16", ["bf16"]), ("znver3", "bf16", ["f32"]), ("znver4", "f32", [])],
)
def test_inspect_says_whether_bfloat16_took_effect(cpu, precision, said, spec, capsys):
    spec.write_text(
        f"model m {{ input x: f32[16]; dense(16) }}\ntrain {{ precision = {precision} }}"
    )
    assert tvmnet_main(["inspect", str(spec), "--target", llvm(cpu)]) == 0
    assert re.findall(r"(?m)^precision (\w+):", capsys.readouterr().out) == said
