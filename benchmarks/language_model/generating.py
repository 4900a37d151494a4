"""Greedy generation from one token, with the adapter merged away as llama.cpp would have it."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.command import Report
from benchmarks.contest import OURS, Entry
from benchmarks.fine_tuning.subject import Subject
from benchmarks.rates import Entrant, Work, compare_rates

_GGUF_TYPES = {"f32": "F32", "bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}


def measure_generating(subject: Subject, entry: Entry, storage: str, tokens: int) -> Report:
    conditions, batches = subject.conditions, [([1], tokens)]
    plain = entry.spec.with_name("plain.tvmnet")
    plain.write_text(entry.spec.read_text().partition("\ntrain {")[0])
    entrants = {}
    for title, spec in (OURS, plain), (f"{OURS} with its adapter", entry.spec):
        own = replace(entry, spec=spec, overrides={**entry.overrides, "frozen": storage})
        entrants[title] = Entrant(
            OURS, batches, {}, own.artifact(conditions), own.build(conditions)
        )
    config = json.loads((subject.folder / "config.json").read_text())
    if config["model_type"] == "llama":
        _write_gguf(path := conditions.cache / f"{storage}.gguf", config, storage)
        entrants["llama.cpp"] = Entrant("llama.cpp", batches, {"model": str(path)})
    work = Work(f"generating, {storage}", tokens, "tokens", "generate")
    return compare_rates(work, entrants, conditions)


def _write_gguf(path: Path, config: dict[str, Any], storage: str) -> None:
    """Random weights of the same shapes, every matrix in the one type."""
    import gguf

    width, inner, words = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(words)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    keys = width // heads * kv_heads
    layer = {"attn_norm": (width,), "attn_q": (width, width), "attn_output": (width, width)}
    layer |= {"attn_k": (keys, width), "attn_v": (keys, width), "ffn_norm": (width,)}
    layer |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    shapes = {"token_embd": (words, width), "output_norm": (width,)}
    shapes |= {} if config.get("tie_word_embeddings") else {"output": (words, width)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"blk.{number}.{name}": shape for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType[_GGUF_TYPES[storage if len(shape) > 1 else "f32"]]
        weights = rng.standard_normal(shape, np.float32) * np.float32(0.02)
        writer.add_tensor(f"{name}.weight", gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
