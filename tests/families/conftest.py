import logging
from types import SimpleNamespace

import pytest
import transformers

import compiler.pipeline

transformers.logging.disable_progress_bar()


@pytest.fixture(autouse=True)
def in_temporary_directory(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "compiler")


@pytest.fixture
def uncompiled(monkeypatch):
    """Builds give artifacts with everything but code, which takes no time."""
    memory = dict.fromkeys(["params", "optimizer", "arena", "total"], 0)
    nothing = SimpleNamespace(
        optimizer_state={}, memory=memory, report={}, program={}, files={}, generation=None
    )
    monkeypatch.setattr(compiler.pipeline, "compile_network", lambda *_: nothing)
