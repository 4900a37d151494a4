"""Writes a fine-tuned model as the folder that Transformers' `from_pretrained` loads."""

from __future__ import annotations

import logging
from pathlib import Path

from compiler.export.folder import write_folder
from compiler.export.tuned import Tuned
from compiler.families.design import Design
from compiler.families.family import Family
from compiler.families.files import CONFIG, WEIGHTS, Files, Json, encode_json
from compiler.families.heads import LOSSES, PAIR_KEYS, read_head
from compiler.families.language import GENERATION
from compiler.families.pooling import PROMPTS
from compiler.families.recognising import Unlike
from compiler.families.tokenizer import TOKENIZER, TOKENIZER_SETTINGS
from compiler.network import Network
from compiler.package.source import Location
from runtime.artifact import Meta
from runtime.data import Reading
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
    tuned = Tuned(artifact, "Transformers")
    source, network, family = tuned.source, tuned.network, tuned.family
    config = family.with_constants(source.json(CONFIG), network.constants)
    try:
        design = tuned.design(config)
    except Unlike as difference:
        raise tuned.refused(
            f"it is no longer a {family.title}: {difference}",
            "undo that edit, or use --format onnx, which takes any model",
        ) from None

    tensors = {**({} if design.outputs else tuned.spare), **tuned.counters(), **tuned.merged()}
    config = _with_task(config, design, tuned.meta, tuned.data, source)
    files = {CONFIG: encode_json(config), **_companions(design, source, network)}
    path = Path(f"{network.name}-model" if out is None else out)
    weights = {family.saved_name(name): one for name, one in tensors.items()}
    note = " with its adapters merged" * bool(network.settings.adapter)
    note += "; it replaced an earlier export" * write_folder(path, files, WEIGHTS, weights)
    _log.info("exported %s to %s, as a %s%s", network.name, path, config["architectures"][0], note)
    tuned.warn_of_rounding()
    return path


def _with_task(config: Json, design: Design, meta: Meta, data: Reading, source: Files) -> Json:
    family, dropped = design.family, (*_DROPPED, *(() if design.reads_pairs else PAIR_KEYS))
    config = {key: value for key, value in config.items() if key not in dropped}
    own = family.head_class if family.generates or design.outputs else family.body_class
    config |= {"dtype": "float32", "architectures": [own]}
    if not design.outputs:
        return config
    names = _output_names(design.outputs, meta, data)
    return config | {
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
    if design.family.generates:
        names = TOKENIZER, TOKENIZER_SETTINGS, GENERATION
        return {name: source.read(name) for name in names if name in source.names}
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
