import shutil

import pytest

import compiler
from compiler.package.recipe import Recipe
from tests.driver.support import SPEC, train_a_little

_COMPILED = {}


@pytest.fixture(autouse=True)
def in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def compilations(monkeypatch):
    """The recipes that a test compiles. The session really compiles each only once."""
    asked, compile_recipe = [], Recipe.compile

    def compile_once(recipe):
        asked.append(recipe)
        key = recipe.fingerprint, *recipe.network.storage
        if key not in _COMPILED:
            _COMPILED[key] = compile_recipe(recipe)
        return _COMPILED[key]

    monkeypatch.setattr(Recipe, "compile", compile_once)
    return asked


@pytest.fixture
def spec(tmp_path, compilations):
    path = tmp_path / "tiny.tvmnet"
    path.write_text(SPEC)
    return path


@pytest.fixture(scope="session")
def trained_once(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    (directory / "tiny.tvmnet").write_text(SPEC)
    artifact = compiler.build(directory / "tiny.tvmnet", directory / "artifact")
    train_a_little(artifact)
    return artifact


@pytest.fixture
def trained(trained_once, tmp_path, compilations):
    return shutil.copytree(trained_once, tmp_path / "trained")
