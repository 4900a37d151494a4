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


def test_an_adapter_starts_from_the_loss_that_peft_has():
    publish("llama")
    data, source, figures = (Path(name).resolve() for name in ("a.jsonl", "source", "a.json"))
    data.write_text((json.dumps({"question": "how many", "answer": "a few of them"}) + "\n") * 8)
    options = ["--label=answer", "--steps=1", "--rounds=1", "--generate=f32", "--tokens=4"]
    command = ["-m", "benchmarks.language_model", source, data, *options, "--json", figures]
    subprocess.run([sys.executable, *command], cwd=ROOT, check=True)
    found = json.loads(figures.read_text())
    ours, theirs = (found["training"][name]["first_result"] for name in ("tvmnet", "peft"))
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert found["f32"].keys() >= {"tvmnet", "llama.cpp"}
