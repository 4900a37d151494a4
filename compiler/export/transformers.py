"""Writes a fine-tuned model as the folder that Transformers' `from_pretrained` loads."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from compiler.export.folder import write_folder
from compiler.families.design import Design
from compiler.families.family import Family, family_of
from compiler.families.files import CONFIG, WEIGHTS, Files, Held, Json, encode_json
from compiler.families.heads import LOSSES, PAIR_KEYS, read_head
from compiler.families.pooling import PROMPTS
from compiler.families.recognising import Unlike, recognise
from compiler.families.tokenizer import TOKENIZER, TOKENIZER_SETTINGS
from compiler.network import Network
from compiler.package.pretrained import FOLDER, SPARE
from compiler.package.source import Location, read_source
from compiler.package.weight_files import read_safetensors
from runtime.artifact import Meta
from runtime.artifact.reader import open_learned, read_file, reading
from runtime.artifact.streams import Stream, Streamed, streams_of
from runtime.data import Reading
from runtime.data.scaling import Scale
from runtime.errors import UserError
from runtime.executors.base import TARGET

_log = logging.getLogger(__name__)

# Of the source's config: what is no longer true, or is written anew.
_DROPPED = (
    *("_name_or_path", "_num_labels", "num_labels", "id2label", "label2id", "problem_type"),
    *("finetuning_task", "torch_dtype", "tokenizer_class"),
)
_PROBLEMS = {loss: problem for problem, loss in LOSSES.items()} | {
    "nll": "single_label_classification"
}


def export_transformers(artifact: Location, out: Location | None) -> Path:
    with reading(artifact) as meta:
        learned = open_learned(artifact, meta)
        kept = [name for name in meta["checksums"] if name.startswith(FOLDER)]
        contents = {name.removeprefix(FOLDER): read_file(artifact, meta, name) for name in kept}
        spare = read_safetensors(Path(artifact, FOLDER, SPARE)).streams if SPARE in contents else {}
    refusal = f"cannot export {artifact} for Transformers"
    if CONFIG not in contents:
        raise UserError(
            f"{refusal}: its spec has no `pretrained` section, so it is of no family\n"
            "help: --format onnx takes any model"
        )
    source, network = Held(meta["source"]["name"], contents), read_source(artifact).elaborate()
    family, data = family_of(source), Reading.of_learned(learned, meta)
    config = family.with_constants(source.json(CONFIG), network.constants)
    try:
        design = recognise(network, family, family.read_constants(source, config))
        if scaled := sorted(data.scales.keys() - {TARGET}):
            raise Unlike(f"training has scaled its input `{scaled[0]}`")
    except Unlike as difference:
        raise UserError(
            f"{refusal}, since it is no longer a {family.title}: {difference}\n"
            "help: undo that edit, or use --format onnx, which takes any model"
        ) from None

    tensors = streams_of(learned.for_prediction)
    if TARGET in data.scales:
        tensors |= _unscaled_head(tensors, family, data.scales[TARGET])
    tensors = {**({} if design.outputs else spare), **_counters(network), **tensors}
    config = _with_task(config, design, meta, data, source)
    files = {CONFIG: encode_json(config), **_companions(design, source, network)}
    path = Path(f"{network.name}-model" if out is None else out)
    weights = {family.saved_name(name): one for name, one in tensors.items()}
    note = "; it replaced an earlier export" if write_folder(path, files, WEIGHTS, weights) else ""
    _log.info("exported %s to %s, as a %s%s", network.name, path, config["architectures"][0], note)
    return path


def _counters(network: Network) -> dict[str, Stream]:
    """PyTorch's batch norm never reads its own, but would report it as missing."""
    paths = (node.path for node in network.nodes if node.layer.name == "batch_norm")
    return {f"{path}.num_batches_tracked": Stream.of(np.zeros(())) for path in paths}


def _unscaled_head(
    tensors: Mapping[str, Stream], family: Family, scale: Scale
) -> dict[str, Stream]:
    """So that it gives numbers in the target's own units."""
    weight, bias = (f"{family.last_layer}.{own}" for own in ("weight", "bias"))
    mean, std, arrays = np.array(scale.mean), np.array(scale.std), Streamed(tensors)
    return {
        weight: Stream.of(arrays[weight] * std[:, None]),
        bias: Stream.of(arrays[bias] * std + mean),
    }


def _with_task(config: Json, design: Design, meta: Meta, data: Reading, source: Files) -> Json:
    family, dropped = design.family, (*_DROPPED, *(() if design.reads_pairs else PAIR_KEYS))
    config = {key: value for key, value in config.items() if key not in dropped}
    config |= {"dtype": "float32", "architectures": [family.body_class]}
    if not design.outputs:
        return config
    names = _output_names(design.outputs, meta, data)
    return config | {
        "architectures": [family.head_class],
        "problem_type": _problem(meta, data, source, family),
        "id2label": dict(enumerate(names)),
        "label2id": {name: number for number, name in enumerate(names)},
    }


def _output_names(count: int, meta: Meta, data: Reading) -> list[str]:
    columns, classes = data.names_of(TARGET)
    names = classes or meta["data"].get("classes") or (columns if len(columns) == count else ())
    # A lone score is for the second of two classes, and those with no names go by their numbers.
    return [*names[-count:], *map(str, range(len(names), count))]


def _problem(meta: Meta, data: Reading, source: Files, family: Family) -> str:
    """It decides what `pipeline` applies to the scores."""
    terms = meta["training"]["terms"] if meta["training"] else ()
    if terms:
        return _PROBLEMS.get(terms[0]["name"], "regression")
    if data.classes or TARGET in data.scales:
        return _PROBLEMS["cross_entropy" if data.classes else "mse"]
    head = read_head(source, family)
    return _PROBLEMS[head.loss if head else "mse" if meta["outputs"][0]["shape"] == [1] else "nll"]


def _companions(design: Design, source: Files, network: Network) -> dict[str, bytes]:
    """The files that say how a text or a picture reaches the model, and how it is pooled."""
    if design.pictures:
        return design.pictures.files(design.constants["channels"])
    assert design.context
    files = {}
    if TOKENIZER in source.names:
        settings = source.json(TOKENIZER_SETTINGS) | {"model_max_length": design.context}
        has_types = len(network.inputs) > 1
        settings["model_input_names"] = [
            "input_ids",
            *["token_type_ids"] * has_types,
            "attention_mask",
        ]
        files = {TOKENIZER: source.read(TOKENIZER), TOKENIZER_SETTINGS: encode_json(settings)}
    if not design.outputs:
        files |= design.pooling.files(design.constants["width"], design.context)
        files |= {PROMPTS: source.read(PROMPTS)} if PROMPTS in source.names else {}
    return files
