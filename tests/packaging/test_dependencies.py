"""The two distributions declare what their code imports. .ci/check-wheel installs them for real."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import compiler
from tests.runtime.support import SPECS, line, write_npz

ROOT = Path(compiler.__file__).parent.parent
DISTRIBUTIONS = {
    "PIL": "pillow",
    "huggingface_hub": "huggingface-hub",
    "python_calamine": "python-calamine",
    "tvm": "apache-tvm",
    "tvm_ffi": "apache-tvm-ffi",
}
OPTIONAL = [
    "PIL",
    "duckdb",
    "matplotlib",
    "mpi4py",
    "python_calamine",
    "soundfile",
    "soxr",
    "tensorboardX",
    "tokenizers",
]


def requirements(folder, extras):
    project = tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
    chosen = [one for extra in extras for one in project["optional-dependencies"][extra]]
    return {Requirement(text).name: text for text in project["dependencies"] + chosen}


def imported(*packages):
    names = set()
    for path in (path for package in packages for path in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names.add(node.module)
    outside = {name.partition(".")[0] for name in names} - {*sys.stdlib_module_names, *packages}
    return {DISTRIBUTIONS.get(name, name) for name in outside}


def test_the_whole_declares_every_import():
    assert (
        imported("compiler", "grammar", "runtime", "tvmnet")
        <= requirements(".", ["mpi", "tensorboard"]).keys()
    )


def test_the_runtime_declares_every_import_at_the_versions_of_the_whole():
    own = requirements(
        "runtime", ["tables", "workbooks", "images", "sounds", "text", "plot", "tensorboard", "mpi"]
    )
    # Only the vm executor needs TVM.
    assert imported("runtime") - {"apache-tvm-ffi"} == own.keys()
    assert own.items() <= requirements(".", ["mpi", "tensorboard"]).items()


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thin")
    (folder / "spec.tvmnet").write_text(SPECS["linear"])
    return compiler.build(folder / "spec.tvmnet", folder / "linear")


def run_thin(*words):
    absent = dict.fromkeys([*OPTIONAL, "compiler", "lark", "torch", "tvm", "tvm_ffi"])
    code = f"import sys; sys.modules.update({absent}); import runtime.__main__"
    command = [sys.executable, "-c", code, *words]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_without_its_extras_the_runtime_trains_and_names_what_is_missing(artifact, tmp_path):
    trained = run_thin("train", artifact, "--data", write_npz(tmp_path / "data.npz", line(9)))
    assert trained.returncode == 0, trained.stderr
    (tmp_path / "data.csv").write_text("a,b,c,d,y,z\n1,2,3,4,5,6\n")
    for words, package in (
        (["eval", artifact, "--data", tmp_path / "data.csv"], "duckdb"),
        (["plot", artifact], "matplotlib"),
        (["train", artifact, "--data", "any", "--tensorboard", tmp_path], "tensorboardX"),
    ):
        refused = run_thin(*words)
        assert refused.returncode == 2
        assert refused.stderr.endswith(f"help: pip install {package}\n")
