"""Tiny random models of each family, made and run by Transformers, and data for them."""

import csv
import json
import re
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import pre_tokenizers

TEXTS = ["A cat sat.", "dogs bark at the red van", "no", "Is it far? Not very!", "caf\u00e9 time"]
OTHERS = ["on a mat", "yes", "maybe so and maybe not", "go", "tea"]
CLASSES = ["bird", "cat", "dog"]

_ENCODER = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 12,
}
_TEXT = {"vocab_size": 300, "max_position_embeddings": 66}
_DECODER = _ENCODER | _TEXT | {"num_key_value_heads": 1, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {
    "llama": _DECODER | {"tie_word_embeddings": True},
    "qwen2": _DECODER,
    "qwen3": _DECODER | {"head_dim": 6},
    "gpt2": _TEXT | {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0},
    "bert": _ENCODER | _TEXT,
    "roberta": _ENCODER | _TEXT | {"type_vocab_size": 1, "layer_norm_eps": 1e-5},
    "xlm-roberta": _ENCODER | _TEXT | {"type_vocab_size": 1},
    "distilbert": _TEXT | {"dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 12},
    "vit": _ENCODER | {"image_size": 12, "patch_size": 4},
    "resnet": {"embedding_size": 4, "hidden_sizes": [8], "depths": [2]},
}
IMAGE_FAMILIES = ("vit", "resnet")
LANGUAGE_FAMILIES = ("llama", "qwen2", "qwen3", "gpt2")
CHAT_TEMPLATE = (
    "{% for one in messages %}<|start|>{{ one.role }}\n{{ one.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def preparer(kind, config):
    """Its tokenizer or its image processor."""
    letters = [*ascii_lowercase, *".?!"]
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    if kind == "vit":
        sides = np.broadcast_to(config.image_size, 2).tolist()
        size = dict(zip(("height", "width"), sides, strict=True))
        return transformers.ViTImageProcessorPil(size=size, image_mean=[0.4, 0.5, 0.6])
    if kind == "resnet":
        return transformers.ConvNextImageProcessorPil(size={"shortest_edge": 20}, crop_pct=0.8)
    if kind in LANGUAGE_FAMILIES:
        return _language_tokenizer(kind)
    if kind == "xlm-roberta":
        pieces = [(one, -1.0) for one in (*special, "\u2581", "\u2581a", "at", *letters)]
        return transformers.XLMRobertaTokenizer(vocab=pieces)
    if kind == "roberta":
        pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), "at"]
        return transformers.RobertaTokenizer(_numbered(pieces), [("a", "t")])
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces = [*special, *letters, *(f"##{one}" for one in letters), "cat", "the"]
    made = transformers.BertTokenizer if kind == "bert" else transformers.DistilBertTokenizer
    return made(_numbered(pieces))


def _language_tokenizer(kind):
    """GPT-2's has no chat template."""
    special = ["<|endoftext|>", "<|start|>", "<|end|>"]
    pieces = _numbered([*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), "at", "12"])
    made = transformers.Qwen2Tokenizer if "qwen" in kind else transformers.GPT2Tokenizer
    chat = {"eos_token": "<|end|>", "chat_template": CHAT_TEMPLATE} if kind != "gpt2" else {}
    return made(pieces, [("a", "t"), ("1", "2")], extra_special_tokens=special[1:], **chat)


def _numbered(pieces):
    return {piece: number for number, piece in enumerate(pieces)}


def auto_class(kind, has_head):
    if kind in LANGUAGE_FAMILIES:
        return transformers.AutoModelForCausalLM
    if not has_head:
        return transformers.AutoModel
    if kind in IMAGE_FAMILIES:
        return transformers.AutoModelForImageClassification
    return transformers.AutoModelForSequenceClassification


def publish(kind, folder="source", classes=CLASSES, seed=0, auto=None, **settings):
    """Save a model, with a head unless `classes` is None, and return it."""
    labels = (
        {"id2label": dict(enumerate(classes))} if classes and kind not in LANGUAGE_FAMILIES else {}
    )
    config = transformers.AutoConfig.for_model(kind, **_SIZES[kind] | labels | settings)
    torch.manual_seed(seed)
    model = (auto or auto_class(kind, classes)).from_config(config).eval()
    # Fresh biases, norms and statistics are all alike, which would hide a mix-up.
    for name, tensor in model.state_dict().items():
        if "running_var" in name or re.search("(?i)(norm|ln_).*weight$", name):
            tensor.uniform_(0.5, 1.5)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.3)
    model.save_pretrained(folder)
    preparer(kind, config).save_pretrained(folder)
    return model


def add_modules(folder, mode, *later, context=40):
    """As sentence-transformers saves them."""
    kinds = ["Transformer", "Pooling", *later]
    modules = [
        {"path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    Path(folder, "modules.json").write_text(json.dumps(modules))
    edit(Path(folder, "1_Pooling/config.json"), **{f"pooling_mode_{mode}": True})
    edit(Path(folder, "sentence_bert_config.json"), max_seq_length=context)


def edit(path, **changes):
    path = Path(path)
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def write_table(columns, path="data.csv"):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return path


def labelled_texts(labels=CLASSES, **others):
    """Twenty rows."""
    return write_table({"text": TEXTS * 4, **others, "label": (list(labels) * 20)[:20]})


def write_pictures(folder="pictures"):
    """Of odd sizes, in a folder for each class. Returns their paths in order."""
    random, paths = np.random.default_rng(0), []
    for number in range(6):
        paths.append(Path(folder, CLASSES[number // 2], f"{number}.png"))
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        shape = (*random.integers(15, 50, 2), 3)
        Image.fromarray(random.integers(0, 256, shape, np.uint8)).save(paths[-1])
    return paths


def assert_close(ours, theirs, what="outputs", scale=0):
    """Within 1e-4 of the largest."""
    theirs = theirs.detach().numpy() if isinstance(theirs, torch.Tensor) else np.asarray(theirs)
    ours = ours.detach().numpy() if isinstance(ours, torch.Tensor) else np.asarray(ours)
    assert ours.shape == theirs.shape, what
    assert np.abs(ours - theirs).max() <= 1e-4 * max(np.abs(theirs).max(), scale), what
