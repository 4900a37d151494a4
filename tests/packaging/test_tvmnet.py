"""`import tvmnet` is the compiler's `build` and the runtime's `load`, and weighs no more."""

import subprocess
import sys
from pathlib import Path

import compiler
import runtime
import tvmnet

ROOT = Path(tvmnet.__file__).parent.parent
WITHOUT_COMPILER = "import sys; sys.modules['compiler'] = None\n"
RUN_AS_COMMAND = "import runpy; runpy.run_module('tvmnet', run_name='__main__')"


def python(*words):
    return subprocess.run([sys.executable, *words], cwd=ROOT, capture_output=True, text=True)


def test_its_names_are_the_compilers_and_the_runtimes_own():
    assert tvmnet.build is compiler.build and tvmnet.load is runtime.load
    assert tvmnet.export is compiler.export.export
    assert tvmnet.UserError is runtime.errors.UserError
    assert all(hasattr(tvmnet, name) for name in tvmnet.__all__)
    assert not hasattr(tvmnet, "biuld")
    assert python("-m", "tvmnet", "--version").stdout == f"tvmnet {tvmnet.__version__}\n"


def test_loading_imports_only_what_the_runtime_does(tmp_path):
    (tmp_path / "m.tvmnet").write_text("model m { input x: f32[3]; dense(2) }")
    artifact = tvmnet.build(tmp_path / "m.tvmnet", tmp_path / "m")

    def modules(package):
        code = f"import sys, {package}; {package}.load(sys.argv[1]); print(*sys.modules)"
        return set(python("-c", code, artifact).stdout.split())

    assert modules("tvmnet") ^ modules("runtime") == {"tvmnet"}


def test_without_the_compiler_building_says_what_to_install():
    called = python("-c", WITHOUT_COMPILER + "from tvmnet import build; build('m.tvmnet')")
    command = python("-c", WITHOUT_COMPILER + RUN_AS_COMMAND, "build", "m.tvmnet")
    assert "UserError" in called.stderr and command.returncode == 2
    assert "pip install" in called.stderr and "pip install" in command.stderr
    assert "predict" in python("-c", WITHOUT_COMPILER + RUN_AS_COMMAND, "--help").stdout
