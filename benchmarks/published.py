"""Holds the outputs of published models against Transformers', on texts of mixed length."""

from __future__ import annotations

import sys
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import peft
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer
from torch.nn import functional

import tvmnet
from benchmarks.command import print_table
from compiler.cli import main
from compiler.elaborate import read_network
from compiler.export import export
from compiler.families.family import family_of
from compiler.families.pooling import Pooling, read_pooling
from compiler.families.repository import open_repository
from runtime.data.tokens import TOKENIZER

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "FacebookAI/roberta-base",
    "google/vit-base-patch16-224",
    "microsoft/resnet-50",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
)
TOLERANCE = 1e-4  # of the largest output

_TEXTS = (
    "No.",
    "My card hasn't arrived, and it has been two weeks. Where is it?",
    "Caf\u00e9s in Z\u00fcrich charge CHF 5.50 for  a coffee \u2615, \u4f60\u597d!",
    "The film starts slowly, but its last half hour is as good as any that I have seen. " * 4,
)
_PICTURE_SIZES = ((333, 250), (240, 427))


def error_of(name: str, folder: Path) -> tuple[str, float]:
    """What the model gives, and its largest error over its largest output."""
    text = tvmnet.new(folder / "model.tvmnet", source=name).read_text(encoding="utf-8")
    if family_of(open_repository(name)).generates:
        return "scores and adapter gradients", _language_error(name, folder)
    predicting = text.partition("\ntrain {")[0]
    network = read_network(predicting)
    artifact = tvmnet.build(predicting, folder / "built", overrides={"batch": len(_TEXTS)})
    has_head = any(one.startswith("classifier.") for one in network.parameters)
    if network.inputs[0].dtype == "float32":
        ours, theirs = _on_pictures(name, artifact, folder, has_head)
    else:
        ours, theirs = _on_texts(name, artifact, has_head, len(network.inputs) > 1)
    return f"{ours.shape[1]} {'scores' if has_head else 'features'}", _error(ours, theirs)


def _error(ours: Any, theirs: torch.Tensor) -> float:
    return float(
        (torch.as_tensor(ours) - theirs.detach()).abs().max() / theirs.detach().abs().max()
    )


@torch.enable_grad()
def _language_error(name: str, folder: Path) -> float:
    """With random adapters, which reach PEFT by an export. Each side makes its own tokens."""
    overrides = {"dropout": 0, "context": 128}
    artifact = tvmnet.build(folder / "model.tvmnet", folder / "built", overrides=overrides)
    encode, random = Tokenizer.from_file(str(artifact / TOKENIZER)).encode, np.random.default_rng(0)
    tokens = [np.array(encode(text).ids) for text in _TEXTS]
    inputs, targets = [one[:-1] for one in tokens], [one[1:] for one in tokens]
    with tvmnet.load(artifact) as model:
        ups = {name: one for name, one in model.gradients(inputs, targets).items() if "_B." in name}
        model.set_params({name: random.normal(0, 0.01, one.shape) for name, one in ups.items()})
        model.save()
        scores, gradients = np.concatenate(model.predict(inputs)), model.gradients(inputs, targets)

    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    adapter = export(artifact, folder / "adapter", "peft")
    # In float32, PyTorch's own gradients for GPT-2 are off by a hundredth.
    reference = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True).eval().double()
    theirs = transformers.AutoTokenizer.from_pretrained(name)(list(_TEXTS)).input_ids
    logits = torch.cat([reference(torch.tensor([one[:-1]])).logits[0] for one in theirs])
    following = torch.tensor([token for one in theirs for token in one[1:]])
    functional.cross_entropy(logits, following).backward()
    errors = [
        _error(gradients[name.removeprefix("base_model.model.").replace(".default", "")], one.grad)
        for name, one in reference.named_parameters()
        if one.grad is not None
    ]
    return max(_error(scores, logits), *errors)


def _on_texts(name: str, artifact: Path, has_head: bool, reads_pairs: bool) -> tuple[Any, Any]:
    columns = [list(_TEXTS), list(reversed(_TEXTS))][: 1 + reads_pairs]
    with tvmnet.load(artifact) as model:
        ours = model.predict(list(zip(*columns, strict=True)) if reads_pairs else columns[0])
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(*columns, padding=True, return_tensors="pt")
    if has_head:
        scorer = transformers.AutoModelForSequenceClassification.from_pretrained(name)
        return ours, scorer(**tokens).logits
    states = transformers.AutoModel.from_pretrained(name)(**tokens).last_hidden_state
    pooling = read_pooling(open_repository(name)) or Pooling()
    pool = {"mean": lambda x: x.mean(0), "cls": lambda x: x[0], "max": lambda x: x.amax(0)}
    real = (one[mask.bool()] for one, mask in zip(states, tokens.attention_mask, strict=True))
    vectors = torch.stack(list(map(pool[pooling.mode], real)))
    return ours, functional.normalize(vectors) if pooling.normalises else vectors


def _on_pictures(name: str, artifact: Path, folder: Path, has_head: bool) -> tuple[Any, Any]:
    """From files, so that resizing and cropping count too."""
    (pictures := folder / "pictures").mkdir()
    random, images = np.random.default_rng(0), []
    for number, size in enumerate(_PICTURE_SIZES):
        coarse = Image.fromarray(random.integers(0, 256, (9, 9, 3), np.uint8))
        images.append(coarse.resize(size, Image.Resampling.BICUBIC))
        images[-1].save(pictures / f"{number}.png")
    predictions = folder / "predictions.npy"
    if main(["predict", str(artifact), "--data", str(pictures), "-o", str(predictions)]):
        raise SystemExit(1)
    task = "image-classification" if has_head else "image-feature-extraction"
    pipeline = transformers.pipeline(task, name)
    given = pipeline.model(**pipeline.image_processor(images, return_tensors="pt"))
    if has_head:
        return np.load(predictions), given.logits
    states = given.last_hidden_state
    return np.load(predictions), states[:, 0] if states.ndim == 3 else states.mean((2, 3))


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="names on the Hub, or folders")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    found = {}
    for model_name in parser.parse_args().models:
        with TemporaryDirectory() as scratch, torch.no_grad():
            found[model_name] = error_of(model_name, Path(scratch))
    print_table(
        [
            {"model": name, "gives": gives, "error over the largest output": f"{error:.1e}"}
            for name, (gives, error) in found.items()
        ]
    )
    sys.exit(not all(error <= TOLERANCE for _, error in found.values()))
