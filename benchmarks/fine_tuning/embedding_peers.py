"""Embeds texts by Transformers or ONNX Runtime, in batches of like length, with mean pooling.

It imports only what the one needs, since its start is part of the time.
"""

from __future__ import annotations

import csv
import os
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

Encoder = Callable[[dict[str, Any]], Any]  # from padded ids and their mask to hidden states

_BATCH = 32


def _with_onnxruntime(model: Path, threads: int) -> Encoder:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options)
    zeros = {one.name for one in session.get_inputs()} & {"token_type_ids"}

    def encode(fed: dict[str, Any]) -> Any:
        return session.run(None, fed | dict.fromkeys(zeros, np.zeros_like(fed["input_ids"])))[0]

    return encode


def _with_transformers(folder: Path, threads: int, is_bf16: bool) -> Encoder:
    import torch
    from transformers import AutoModel

    torch.set_num_threads(threads)
    model = AutoModel.from_pretrained(folder, dtype=torch.bfloat16 if is_bf16 else torch.float32)

    def encode(fed: dict[str, Any]) -> Any:
        with torch.inference_mode():
            outputs = model(**{name: torch.from_numpy(one) for name, one in fed.items()})
        return outputs.last_hidden_state.float().numpy()

    return encode


def _embed(ids: list[list[int]], encode: Encoder) -> Any:
    order, pooled = np.argsort([*map(len, ids)], kind="stable"), []
    for first in range(0, len(order), _BATCH):
        own = [ids[sample] for sample in order[first : first + _BATCH]]
        mask = np.arange(len(own[-1])) < np.array([*map(len, own)])[:, None]
        padded = np.zeros(mask.shape, np.int64)
        padded[mask] = np.concatenate(own)
        states = encode({"input_ids": padded, "attention_mask": mask.astype(np.int64)})
        pooled.append((mask[:, None].astype(np.float32) @ states)[:, 0])
    sums = np.concatenate(pooled)[np.argsort(order)]
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a CSV file of one column, with a header")
    parser.add_argument("tokenizer", type=Path, help="the folder of tokenizer.json")
    parser.add_argument("context", type=int)
    parser.add_argument("model", type=Path, help="an .onnx file, or Transformers' folder")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("-o", dest="output", type=Path, required=True)
    options, threads = parser.parse_args(), len(os.sched_getaffinity(0))

    tokenizer = Tokenizer.from_file(str(options.tokenizer / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(options.context)
    with options.data.open(encoding="utf-8", newline="") as file:
        _header, *texts = (text for (text,) in csv.reader(file))
    ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
    if options.model.is_dir():
        encode = _with_transformers(options.model, threads, options.bf16)
    else:
        encode = _with_onnxruntime(options.model, threads)
    np.save(options.output, _embed(ids, encode))


if __name__ == "__main__":
    main()
