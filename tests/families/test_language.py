"""Each language model from `new` to its exports: compiled logits and gradients beside PEFT's."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import peft
import pytest
import torch
import transformers
from torch.nn import functional

import tvmnet
from compiler.cli import main
from tests.families import tiny
from tests.families.tiny import assert_close
from tests.parity.random_check import build_less

SETTINGS = {
    "llama": {
        "head_dim": 8,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0},
    },
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0},
    "qwen3": {"tie_word_embeddings": True},
    "gpt2": {},
}


def logits(model, samples):
    return torch.cat([model(torch.tensor(one)[None].long()).logits[0] for one in samples])


@pytest.mark.parametrize("kind", tiny.LANGUAGE_FAMILIES)
def test_a_family(kind, monkeypatch):
    build_less(monkeypatch)
    base, random = tiny.publish(kind, **SETTINGS[kind]), np.random.default_rng(0)
    samples = [random.integers(3, 300, length, np.int32) for length in (11, 3, 18)]
    targets = [np.where(np.arange(len(one)) < 2, -100, np.roll(one, -1)) for one in samples]
    spec = tvmnet.new("m.tvmnet", source="source")
    artifact = tvmnet.build(spec, overrides={"dropout": 0, "rank": 3, "rate": 0.1})
    with tvmnet.load(artifact, threads=1) as model:
        untrained = np.concatenate(model.predict(samples))
        assert_close(untrained, logits(base, samples))
        trained = [name for name in model.get_params() if "lora_B" in name]
        model.set_params({n: random.normal(0, 0.1, model.get_params()[n].shape) for n in trained})
        model.save()
        written = model.generate(samples[1].tolist(), 8, temperature=0, end_tokens=[])
        ours, gradients = np.concatenate(model.predict(samples)), model.gradients(samples, targets)
        assert model.meta["generation"]["most_tokens"]
        generated = model.generate(samples[0], length=9, temperature=0)
    assert not np.allclose(ours, untrained, atol=1e-2)

    assert main(["export", "build/m", "--format", "peft"]) == 0
    reference = peft.PeftModel.from_pretrained(base, "m-adapter", is_trainable=True).eval()
    assert_close(ours, theirs := logits(reference, samples))
    greedy = reference.generate(torch.tensor(samples[0])[None].long(), max_new_tokens=9)
    assert generated == greedy[0, len(samples[0]) :].tolist()
    functional.cross_entropy(theirs, torch.tensor(np.concatenate(targets)).long()).backward()
    expected = {
        name.removeprefix("base_model.model.").replace(".default", ""): one.grad
        for name, one in reference.named_parameters()
        if one.requires_grad
    }
    assert gradients.keys() == expected.keys() and len(expected) >= 8
    for name, gradient in expected.items():
        assert_close(gradients[name], gradient, name)

    assert main(["export", "build/m", "--format", "transformers"]) == 0
    merged, report = type(base).from_pretrained("m-model", output_loading_info=True)
    assert_close(ours, logits(merged, samples))
    assert not any(report.values())
    sequence = [*samples[1], *written]
    assert logits(merged, [sequence[:-1]]).argmax(-1)[-8:].tolist() == written
    before, after = map(transformers.AutoTokenizer.from_pretrained, ("source", "m-model"))
    assert after(tiny.TEXTS) == before(tiny.TEXTS) and after.chat_template == before.chat_template
    assert json.loads(Path("m-model/generation_config.json").read_text())["eos_token_id"] in (0, 2)

    assert main(["export", "build/m"]) == 0
    (scores,) = onnxruntime.InferenceSession("m.onnx").run(None, {"input_ids": samples[0][None]})
    assert_close(ours[: len(samples[0])], scores[0])
