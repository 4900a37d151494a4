import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from compiler.cli import main
from compiler.package.memory_chart import chart_text
from compiler.units import show_bytes
from runtime.artifact import read_learned, read_meta
from tests.driver.support import ROOT, SPEC, contents, samples, tvmnet_without

COMPILER_LIBRARIES = ["lark", "onnx", "torch", "tvm"]


@pytest.fixture
def data():
    x, y = samples()
    np.savez("data.npz", x=x, y=y)
    return "data.npz"


def test_check_lists_the_layers_without_tvm_or_numpy(spec):
    settings = ["--set", "classes=1000", "--set", 'update=["head.*"]']
    result = tvmnet_without(["tvm", "numpy"], "check", spec, *settings)
    assert result.stderr == ""
    assert result.stdout.splitlines() == [
        "name  layer  shape   parameters",
        "x     input  [4]",
        "body  dense  [5]             25",
        "1     relu   [5]",
        "head  dense  [1000]       6,000",
        "",
        "model tiny: 3 layers, 6,025 parameters, 6,000 trained",
    ]


def test_an_unchanged_spec_does_not_load_tvm(spec, trained):
    result = tvmnet_without(["tvm"], "build", spec, "-o", trained)
    assert result.returncode == 0
    assert result.stderr == f"{trained} is up to date, and keeps its trained weights\n"


def test_the_runtime_commands_and_inspect_need_no_compiler(trained, data):
    result = tvmnet_without(COMPILER_LIBRARIES, "train", trained, "--data", data, "--json")
    assert json.loads(result.stdout)["samples"] == 64
    assert "head" in tvmnet_without(COMPILER_LIBRARIES, "inspect", trained).stdout


def test_build_says_that_the_compiler_is_missing(spec):
    result = tvmnet_without(COMPILER_LIBRARIES, "build", spec)
    assert result.returncode == 2
    assert re.match("error: .*lark", result.stderr)


def test_python_m_compiler_points_at_a_mistake(spec):
    spec.write_text(SPEC.replace("relu", "rleu"))
    command = [sys.executable, "-m", "compiler", spec]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 2
    assert f"{spec}:6:3" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(("stage", "sign"), [("ast", "dense"), ("relax", "R.function")])
def test_emit_prints_and_writes_nothing(spec, capsys, stage, sign):
    assert main(["build", str(spec), "--emit", stage]) == 0
    assert sign in capsys.readouterr().out
    assert not Path("build").exists()


def test_a_model_that_only_predicts_has_no_gradients_and_no_arena(spec, capsys):
    spec.write_text("model m { input x: f32[4]; dense(2) }")
    assert main(["build", str(spec), "--emit", "grad"]) == 2
    assert main(["inspect", str(spec)]) == 0
    shown = capsys.readouterr()
    assert "no `train` section" in shown.err
    assert shown.out.endswith("nothing is held in the arena\n")


def test_train_builds_a_spec_once_and_then_trains_on(spec, trained, data, compilations, capsys):
    start = ["--params", str(trained / "params.safetensors"), "--reinit", "head.*"]
    for epochs in (1, 2):
        assert main(["train", str(spec), "--data", data, "--json", *start]) == 0
        assert json.loads(capsys.readouterr().out)["samples"] == 64
        assert len(read_learned("build/tiny").history) == epochs
    assert len(compilations) == 1


def test_inspect_shows_the_plan(trained, capsys):
    assert main(["inspect", str(trained), "--plot", "memory.png"]) == 0
    shown = capsys.readouterr().out
    assert re.search(r"^body +dense +\[5\] +25 +[\d.]+ k?FLOP", shown, re.MULTILINE)
    assert f"memory {show_bytes(read_meta(trained)['memory']['total'])}: params" in shown
    assert "# forward" in shown
    with Image.open("memory.png") as image:
        assert len(image.getcolors(2**16)) > 3


def test_inspect_with_options_compiles_and_writes_nothing(trained, capsys):
    before = contents(".")
    assert main(["inspect", str(trained), "--set", "classes=2"]) == 0
    assert re.search(r"^head +dense +\[2\]", capsys.readouterr().out, re.MULTILINE)
    assert contents(".") == before


def test_the_text_chart_never_hides_a_peak():
    timeline = [{"kernel": "k", "layer": None, "phase": "forward", "bytes": 1}] * 1000
    timeline[777] = {"kernel": "k", "layer": 0, "phase": "backward", "bytes": 2048}
    meta = {"report": {"timeline": timeline}, "layers": [{"layer": "dense", "path": "head"}]}
    title, top, *_ = chart_text(meta).splitlines()
    assert title.endswith("the peak is in dense head (backward)")
    assert top == f"   2.0 KiB |{' ' * 51}="


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("build absent.tvmnet", "cannot read absent.tvmnet"),
        ("build .", "not an artifact"),
        ("build tiny.tvmnet -o tiny.tvmnet", "not an artifact"),
        ("build tiny.tvmnet --set clases=2", "classes"),
        ("build tiny.tvmnet --memory plenty", "plenty"),
        ("check trained/params.safetensors", "params.safetensors:1"),
        ("inspect trained --plot memory.doc", ".png"),
        ("inspect trained --plot trained/meta.json/memory.png", "cannot write"),
        ("export tiny.tvmnet", "not an artifact"),
        ("export trained -o trained/params.safetensors", ".onnx"),
        ("train trained --data data.npz --set batch=2", "only to a spec"),
        ("train absent --data data.npz", "absent"),
    ],
)
def test_a_mistake_gets_a_message_and_changes_nothing(spec, trained, capsys, command, message):
    before = contents(".")
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err
    assert contents(".") == before


def test_building_leaves_pytorch_unloaded(spec):
    program = (
        f"import sys; sys.path.insert(0, {str(ROOT)!r}); from compiler.cli import main\n"
        f"main(['build', {str(spec)!r}])\n"
        "assert 'tvm' in sys.modules and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
