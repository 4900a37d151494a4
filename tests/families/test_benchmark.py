"""The benchmark of fine-tuning runs, and its contenders do the same work."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.contest import ROOT
from tests.families.tiny import labelled_texts, publish

pytestmark = pytest.mark.skipif(
    not os.environ.get("TVMNET_THOROUGH"), reason="set TVMNET_THOROUGH=1"
)


def figures_of(kind, *data):
    publish(kind)
    source, figures = Path("source").resolve(), Path("figures.json").resolve()
    options = ["--steps=2", "--rounds=1", "--texts=40", "--json", figures]
    command = [sys.executable, "-m", "benchmarks.fine_tuning", source, *data, *options]
    subprocess.run(command, cwd=ROOT, check=True)
    return json.loads(figures.read_text())


def test_texts_are_trained_on_and_embedded_alike():
    figures = figures_of("bert", Path(labelled_texts()).resolve())
    assert figures["training"]["unit"] == "real tokens"
    assert figures["embedding"]["transformers"]["least_cosine"] == pytest.approx(1, abs=1e-5)


def test_an_image_model_needs_no_data():
    figures = figures_of("resnet")
    assert figures["training"]["unit"] == "images"
    assert figures["training"].keys() >= {"tvmnet", "transformers"}
    assert "embedding" not in figures
