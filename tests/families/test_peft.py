"""What an export for PEFT carries besides the adapters, and what it refuses."""

import json
import shutil
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

import tvmnet
from benchmarks.twins.torch_model import TorchTwin
from compiler.export import export
from compiler.package.source import read_source
from runtime.artifact import ArtifactWriter, read_artifact
from tests.families import tiny
from tests.families.tiny import assert_close

pytestmark = pytest.mark.usefixtures("uncompiled")

IDS = torch.randint(5, 300, (2, 9), generator=torch.Generator().manual_seed(0))


def as_if_trained(*patterns, data=None, **overrides):
    """Changes the adapters and what matches, and returns the model's twin."""
    spec = tvmnet.new("m.tvmnet", source="source", data=data)
    saved = read_artifact(artifact := tvmnet.build(spec, overrides=overrides))
    random, parameters = np.random.default_rng(0), dict(saved.learned.parameters)
    for name, one in parameters.items():
        if any(fnmatchcase(name, pattern) for pattern in ("*.lora_B.*", *patterns)):
            parameters[name] = one + np.float32(random.normal(0, 0.1, one.shape))
    with ArtifactWriter(artifact) as writer:
        writer.write(saved.meta, saved.files, replace(saved.learned, parameters=parameters))
    model = TorchTwin(read_source(artifact).elaborate()).eval()
    model.load(parameters)
    return model


def exported_settings():
    return json.loads((export("build/m", "out", "peft") / "adapter_config.json").read_text())


def test_it_names_its_base_and_needs_no_source():
    base = tiny.publish("llama")
    twin = as_if_trained(adapter='lora(2, 5, 0.25, ["*.q_proj", "*.up_proj"])')
    shutil.rmtree("source")
    settings = exported_settings()
    assert settings["base_model_name_or_path"] == str(Path("source").resolve())
    assert (settings["target_modules"], settings["lora_dropout"]) == (["q_proj", "up_proj"], 0.25)
    assert_close(twin(IDS), peft.PeftModel.from_pretrained(base, "out")(IDS).logits)


@pytest.mark.parametrize(
    ("kind", "changed", "overrides"),
    [
        ("qwen2", ["*norm.weight", "lm_head.*", "*.embed_tokens.*", "*.v_proj.weight"], {}),
        ("gpt2", ["*.bias", "*.wpe.*"], {}),
        ("llama", [], {"adapter": 'lora(2, on="*.1.mlp.*")'}),
        ("qwen3", [], {"adapter": "lora(2)"}),
    ],
)
def test_whatever_else_has_changed_is_carried(kind, changed, overrides):
    base = tiny.publish(kind, num_hidden_layers=2)
    twin = as_if_trained(*changed, **overrides)
    exported_settings()
    assert_close(twin(IDS), peft.PeftModel.from_pretrained(base, "out")(IDS).logits)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta"])
def test_a_classifier_takes_its_new_head_along(kind):
    tiny.publish(kind, classes=None)
    twin = as_if_trained(data=tiny.labelled_texts(), adapter="lora(2)", update='"classifier.*"')
    base = tiny.auto_class(kind, True).from_pretrained("source", num_labels=3)
    assert exported_settings()["task_type"] == "SEQ_CLS"
    assert_close(twin(IDS), peft.PeftModel.from_pretrained(base, "out")(IDS).logits)
    merged = type(base).from_pretrained(export("build/m", format="transformers"))
    assert_close(twin(IDS), merged(IDS).logits)


@pytest.mark.parametrize(
    ("kind", "changed", "overrides", "why"),
    [
        ("bert", [], {}, "no `adapter`"),
        ("llama", [], {"layers": 1}, "no longer the model that ./source is"),
        ("llama", ["*.embed_tokens.*"], {}, "untie it from the head"),
        ("llama", ["*_proj.weight"], {}, "has changed its own weight too"),
    ],
)
def test_refusals(kind, changed, overrides, why):
    tiny.publish(kind, num_hidden_layers=2)
    as_if_trained(*changed, **overrides)
    with pytest.raises(tvmnet.UserError, match=f"(?s){why}.*--format transformers"):
        export("build/m", "out", "peft")
    assert not Path("out").exists()


def test_weights_of_unknown_origin_are_refused():
    tiny.publish("llama")
    tvmnet.build(tvmnet.new("m.tvmnet", source="source"), params="source/model.safetensors")
    with pytest.raises(tvmnet.UserError, match="came from --params"):
        export("build/m", "out", "peft")


def test_a_model_of_qwens_vocabulary_and_context_is_recognised(caplog):
    tiny.publish("qwen2", vocab_size=151_936, max_position_embeddings=32_768)
    tvmnet.build(tvmnet.new("m.tvmnet", source="source"), overrides={"context": 2048})
    assert exported_settings()["task_type"] == "CAUSAL_LM" and "note:" not in caplog.text


def test_quantised_weights_are_exported_in_full_and_it_is_said(caplog):
    tiny.publish("gpt2")
    twin = as_if_trained(frozen="int4")
    for format in ("peft", "transformers"):
        caplog.clear()
        folder = export("build/m", format=format)
        assert "full-precision weights" in caplog.text and "int4" in caplog.text
    assert_close(twin(IDS), transformers.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits)


def test_fewer_layers_still_make_a_model_for_transformers():
    sliding = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
    tiny.publish("qwen3", num_hidden_layers=3, **sliding)
    twin, folder = as_if_trained(layers=2, window=4), export("build/m", format="transformers")
    assert_close(twin(IDS), transformers.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits)
