"""What a language model's files say is honoured or refused. Its spec's twin computes it here."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, normalizers, pre_tokenizers, processors

import tvmnet
from runtime.artifact import read_learned
from tests.families import tiny
from tests.families.test_configs import twin
from tests.families.tiny import assert_close

pytestmark = pytest.mark.usefixtures("uncompiled")

IDS = torch.randint(3, 300, (2, 40), generator=torch.Generator().manual_seed(0))
WIDE_HEADS = {"head_dim": 16, "num_hidden_layers": 2}
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 48,
}
SLIDING = {"use_sliding_window": True, "sliding_window": 5, "num_hidden_layers": 3}


def loaded(folder="source"):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", WIDE_HEADS | {"rope_parameters": LLAMA_3 | {"rope_theta": 500.0}}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
        ("qwen2", SLIDING | {"max_window_layers": 1, "tie_word_embeddings": True}),
        ("qwen3", SLIDING | {"layer_types": ["full_attention"] * 2 + ["sliding_attention"]}),
        ("qwen3", {"attention_bias": True, "rms_norm_eps": 0.1, "pad_token_id": 7}),
        ("gpt2", {"n_layer": 2}),
        ("gpt2", {"n_inner": 10, "scale_attn_weights": False, "tie_word_embeddings": False}),
    ],
)
def test_a_spec_is_the_sources_model(kind, settings, caplog):
    reference = tiny.publish(kind, **settings)
    assert_close(twin()(IDS), reference(IDS).logits)
    own = {name for name in read_learned("build/m").parameters if ".lora_" not in name}
    assert own == dict(reference.named_parameters()).keys()
    assert not [one.message for one in caplog.records if one.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("kind", "settings", "old"),
    [
        ("llama", WIDE_HEADS, {"rope_theta": 50, "rope_scaling": LLAMA_3}),
        ("llama", WIDE_HEADS, {"rope_scaling": {"type": "linear", "factor": 2.5}}),
        ("llama", {}, {"rope_theta": 30, "rope_scaling": None, "head_dim": None}),
        ("qwen2", SLIDING, {"layer_types": None, "max_window_layers": 2}),
        ("qwen2", {}, {"layer_types": None, "max_window_layers": 0, "sliding_window": 3}),
    ],
)
def test_a_config_in_its_older_form(kind, settings, old):
    tiny.publish(kind, **settings)
    tiny.edit("source/config.json", rope_parameters=None, **old)
    assert_close(twin()(IDS), loaded()(IDS).logits)


@pytest.mark.parametrize(
    ("kind", "changes", "named"),
    [
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 4}}, 'rope_type = "yarn"'),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": "linear"}, "rope_scaling"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("qwen3", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_is_not_honoured_is_named(kind, changes, named):
    tiny.publish(kind)
    tiny.edit("source/config.json", **changes)
    with pytest.raises(tvmnet.UserError, match=f"(?s)config.json.*{named}"):
        tvmnet.new("m.tvmnet", source="source")


def test_checkpoints_as_other_releases_saved_them(caplog):
    expected, path = tiny.publish("gpt2")(IDS).logits, "source/model.safetensors"
    bare = {name.removeprefix("transformer."): one for name, one in load_file(path).items()}
    table = bare.pop("wte.weight")
    for number, others in enumerate(
        [
            {"wte.weight": table, "h.0.attn.bias": torch.ones(1, 1, 66, 66).tril()},
            {"wte.weight": table, "lm_head.weight": table.clone()},
            {"lm_head.weight": table},
        ]
    ):
        save_file(bare | others, path)
        assert_close(twin()(IDS), expected, number)
    assert "not used" not in caplog.text
    save_file(bare | {"wte.weight": table, "lm_head.weight": table + 1}, path)
    with pytest.raises(tvmnet.UserError, match="not tied: lm_head"):
        twin()


def sentence_pieces():
    """As Llama 2's file has it."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"\u2581at"]
    numbered = {piece: number for number, piece in enumerate([*pieces, "at", "\u2581a"])}
    made = transformers.LlamaTokenizer(numbered, [("a", "t"), ("\u2581", "a")], add_bos_token=True)
    made.backend_tokenizer.pre_tokenizer = None
    made.backend_tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
    )
    made.save_pretrained("source")


def with_own_steps():
    """Some classes keep them, and some do not."""
    tokenizer = Tokenizer.from_file("source/tokenizer.json")
    bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), bytes_])
    start = [("<|start|>", 1)]
    tokenizer.post_processor = processors.TemplateProcessing("<|start|> $A", special_tokens=start)
    tokenizer.save("source/tokenizer.json")


def vocabulary_only():
    Tokenizer.from_file("source/tokenizer.json").model.save("source")
    Path("source/tokenizer.json").unlink()


@pytest.mark.parametrize(
    ("kind", "prepare", "changes"),
    [
        ("llama", with_own_steps, {}),
        ("llama", with_own_steps, {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("llama", with_own_steps, {"tokenizer_class": "LlamaTokenizerFast"}),
        ("llama", sentence_pieces, {"legacy": True}),
        ("llama", sentence_pieces, {"add_bos_token": False, "truncation_side": "left"}),
        ("llama", sentence_pieces, {"add_prefix_space": False}),
        ("qwen2", with_own_steps, {"tokenizer_class": "LlamaTokenizerFast"}),
        ("qwen3", vocabulary_only, {"image_token": "<|image|>"}),
        ("gpt2", vocabulary_only, {"add_bos_token": True, "add_prefix_space": True}),
        ("gpt2", dict, {"add_bos_token": True}),
    ],
)
def test_tokens_are_those_of_transformers(kind, prepare, changes):
    tiny.publish(kind)
    prepare()
    tiny.edit("source/tokenizer_config.json", **changes)
    twin()
    ours = Tokenizer.from_file("build/m/source/tokenizer.json")
    theirs = transformers.AutoTokenizer.from_pretrained("source")
    for text in (*tiny.TEXTS, " at  12 e\u0301\n\n\u4e2d", "a<|end|>at</s>a <|image|>"):
        ids = theirs(text).input_ids
        assert ours.encode(text).ids == ids and ours.decode(ids, False) == theirs.decode(ids)
    described = json.loads(Path("build/m/source/text.json").read_text())
    assert described["special_tokens"] == theirs.special_tokens_map
    assert described["chat_template"] == theirs.chat_template


def test_where_the_template_and_the_end_tokens_come_from():
    tiny.publish("llama", eos_token_id=[9, 2])
    Path("source/chat_template.jinja").unlink()
    templates = [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]
    tiny.edit("source/tokenizer_config.json", chat_template=templates)
    tiny.edit("source/generation_config.json", eos_token_id=5)
    twin()
    described = json.loads(Path("build/m/source/text.json").read_text())
    assert (described["chat_template"], described["end_tokens"]) == ("b", [2, 5, 9])
