"""Each family from `new` to `pipeline`: compiled outputs and gradients beside Transformers'."""

import re

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.nn import functional

import tvmnet
from compiler.cli import main
from tests.families import tiny
from tests.families.tiny import CLASSES, OTHERS, TEXTS, assert_close


def built(source="source", **options):
    spec = tvmnet.new("m.tvmnet", source=source, **options)
    return tvmnet.load(tvmnet.build(spec, overrides={"dropout": 0, "batch": 6}), threads=1)


def assert_gradients(ours, reference, loss):
    loss.backward()
    theirs = {name: one.grad for name, one in reference.named_parameters() if one.grad is not None}
    assert ours.keys() == theirs.keys()
    # Some are 0 but for rounding, such as that of a key's bias.
    floor = 1e-2 * max(float(one.abs().max()) for one in theirs.values())
    for name, gradient in theirs.items():
        assert_close(ours[name], gradient, name, floor)


def encoded(*columns, folder="source"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer(*columns, padding=True, return_tensors="pt")


def train_and_export(data):
    assert main(["train", "build/m", "--data", data, "--steps", "3", "--threads", "1"]) == 0
    assert main(["export", "build/m", "--format", "transformers", "-o", "out"]) == 0
    return tvmnet.load("build/m", threads=1)


def by_class(answers):
    scores = ({one["label"]: one["score"] for one in answer} for answer in answers)
    return [[one[name] for name in CLASSES] for one in scores]


def test_bert_classifies_pairs():
    reference = tiny.publish("bert")
    data = tiny.labelled_texts(second=OTHERS * 4)
    model, labels = built(data=data, columns="text,second"), [0, 2, 1, 1, 0]
    # The padding token's row gets no gradient, even where a text holds it.
    texts = [*TEXTS[:4], "a [PAD] b"]
    pairs, scores = (
        list(zip(texts, OTHERS, strict=True)),
        reference(**encoded(texts, OTHERS)).logits,
    )
    assert_close(model.predict(pairs), scores)
    loss = functional.cross_entropy(scores, torch.tensor(labels))
    assert_gradients(model.gradients(pairs, np.array(labels)), reference, loss)

    ours = torch.tensor(train_and_export(data).predict(pairs)).softmax(-1)
    classify = transformers.pipeline("text-classification", "out", top_k=None)
    assert_close(ours, by_class(classify([{"text": a, "text_pair": b} for a, b in pairs])))
    assert not np.allclose(ours, scores.detach().softmax(-1), atol=1e-4)


def test_distilbert_regresses_in_the_targets_units():
    tiny.publish("distilbert", classes=None)
    data = tiny.labelled_texts([1000.5, 2500.25, 4000, 1800, 3100])
    model = built(data=data)
    reference = tiny.auto_class("distilbert", True).from_pretrained("source", num_labels=1)
    reference.load_state_dict({name: torch.tensor(one) for name, one in model.get_params().items()})
    targets, numbers = np.float32([[1], [0], [2], [-1], [3]]), reference(**encoded(TEXTS)).logits
    assert_close(model.predict(TEXTS), numbers)
    loss = functional.mse_loss(numbers, torch.tensor(targets))
    assert_gradients(model.gradients(TEXTS, targets), reference, loss)

    ours = train_and_export(data).predict(TEXTS)
    assert 2000 < ours.mean() < 3000
    answers = transformers.pipeline("text-classification", "out")(TEXTS)
    assert_close(ours, [[answer["score"]] for answer in answers])


def test_roberta_embeds():
    reference = tiny.publish("roberta", classes=None)
    tiny.add_modules("source", "mean_tokens", "Normalize")
    data = tiny.write_table({"question": TEXTS * 4, "answer": OTHERS * 4})
    model = built(data=data, task="embed")

    def vectors(model, texts):
        tokens = encoded(texts)
        states = model(**tokens).last_hidden_state * tokens.attention_mask[..., None]
        return functional.normalize(states.sum(1))

    first, second = vectors(reference, TEXTS), vectors(reference, OTHERS)
    assert_close(model.predict(TEXTS), first)
    loss = functional.cross_entropy(20 * first @ second.T, torch.arange(len(TEXTS)))
    assert_gradients(model.gradients(TEXTS, OTHERS), reference, loss)

    ours = train_and_export(data).predict(TEXTS)
    exported, report = transformers.AutoModel.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    assert_close(ours, vectors(exported, TEXTS))


@pytest.mark.parametrize("kind", tiny.IMAGE_FAMILIES)
def test_images_are_classified(kind):
    reference, paths = tiny.publish(kind), tiny.write_pictures()
    model, labels = built(data="pictures"), torch.arange(6) // 2
    processor, images = tiny.preparer(kind, reference.config), list(map(Image.open, paths))
    pixels = processor(images, do_normalize=False, return_tensors="np").pixel_values
    normalised = processor(images, return_tensors="pt").pixel_values
    assert_close(model.predict(pixels), reference(normalised).logits)
    loss = reference.train()(normalised, labels=labels).loss
    assert_gradients(model.gradients(pixels, labels.numpy()), reference, loss)

    ours = torch.tensor(train_and_export("pictures").predict(pixels)).softmax(-1)
    answers = transformers.pipeline("image-classification", "out")(images)
    assert_close(ours, by_class(answers))
    assert main(["predict", "build/m", "--data", "pictures", "-o", "from_files.npy"]) == 0
    assert_close(ours, torch.tensor(np.load("from_files.npy")).softmax(-1))


def test_minilm_from_the_hub():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        reference = transformers.AutoModel.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    spec = tvmnet.new("m.tvmnet", source=name).read_text()
    assert re.search('revision = "[0-9a-f]{40}"', spec) and "context = 256" in spec
    model = tvmnet.load(tvmnet.build(spec.partition("\ntrain {")[0]), threads=1)
    tokens = encoded(TEXTS, folder=name)
    states = reference(**tokens).last_hidden_state * tokens.attention_mask[..., None]
    assert_close(model.predict(TEXTS), functional.normalize(states.sum(1)))
